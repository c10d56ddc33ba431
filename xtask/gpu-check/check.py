"""Checks stepscope on this machine's GPU, and writes verdict.json and evidence.tar.gz."""

from __future__ import annotations

import argparse
import json
import os
import platform
import signal
import sys
import tarfile
import tempfile
import time
import traceback
import zlib
from pathlib import Path

from checks import CHECKS, Check
from runner import Failed, Json, NotRun, Runner

# Leaves time to pack the evidence within eight minutes.
SECONDS = 440
ARCHIVE_BYTES = 15 << 20
TAR_ENTRY_BYTES = 2048


def judge(check: Check, runner: Runner) -> Json:
    figures: Json = {}
    began = time.monotonic()
    try:
        check(runner, figures)
        status, reason = "pass", ""
    except NotRun as error:
        status, reason = "not run", str(error)
    except Failed as error:
        status, reason = "fail", str(error)
    except Exception:
        status, reason = "fail", traceback.format_exc()
    return {
        "status": status,
        "reason": reason,
        "figures": figures,
        "seconds": round(time.monotonic() - began, 1),
    }


def overall(checks: dict[str, Json]) -> str:
    statuses = {check["status"] for check in checks.values()}
    if "fail" in statuses or "pass" not in statuses:
        return "fail"
    return "pass" if statuses == {"pass"} else "incomplete"


def pack(work: Path, archive: Path) -> list[str]:
    """Packs the smallest files first, for as long as they fit. Gives the names of those left out."""
    files = [path for path in work.rglob("*") if path.is_file() and path.suffix != ".usage"]
    room, left_out = ARCHIVE_BYTES, []
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for path in sorted(files, key=lambda path: path.stat().st_size):
            name = str(path.relative_to(work))
            hopeless = path.stat().st_size > 20 * room
            size = room + 1 if hopeless else len(zlib.compress(path.read_bytes(), 1)) + TAR_ENTRY_BYTES
            if size <= room:
                tar.add(path, name)
                room -= size
            else:
                left_out.append(name)
    return left_out


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-check-results"), help="the folder for both files"
    )
    parser.add_argument("--simulate", action="store_true", help="rehearse on the simulated GPU")
    parser.add_argument(
        "--only", action="append", choices=list(CHECKS), help="run this check; may be repeated"
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    # So that the jobs are stopped and the evidence so far is packed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    arguments.out.mkdir(parents=True, exist_ok=True)
    machine = {"system": platform.platform(), "python": platform.python_version(), "root": os.geteuid() == 0}
    checks: dict[str, Json] = {}
    verdict: Json = {
        "verdict": "unfinished",
        "simulated": arguments.simulate,
        "machine": machine,
        "checks": checks,
    }

    def save() -> None:
        (arguments.out / "verdict.json").write_text(json.dumps(verdict, indent=2) + "\n")

    with tempfile.TemporaryDirectory(prefix="stepscope-gpu-check-") as work:
        runner = Runner(Path(work), arguments.simulate, time.monotonic() + SECONDS)
        try:
            for name in arguments.only or CHECKS:
                check = checks[name] = judge(CHECKS[name], runner)
                print(f"{check['status']:8} {name:18} {check['reason']}".rstrip(), flush=True)
                machine.update(runner.machine)
                save()
            verdict["verdict"] = overall(checks)
        finally:
            runner.stop_all()
            verdict["left_out"] = pack(runner.evidence, arguments.out / "evidence.tar.gz")
            save()
    label = " on the simulated GPU" if arguments.simulate else ""
    print(f"verdict{label}: {verdict['verdict']}, in {arguments.out / 'verdict.json'}")
    return int(verdict["verdict"] == "fail")


if __name__ == "__main__":
    sys.exit(main())
