"""Runs jobs under stepscope, on a real or simulated GPU, and judges each report by the job's own clock.

Each run leaves its truth, its recording and its output in a folder under --out.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import judge
from judge import Check

INTERLUDES = "--evaluate-every 15 --save-every 20"
BEHIND, AHEAD = f"{INTERLUDES} --load-ms 45 --log-every 1", INTERLUDES

FRAMEWORKS = {
    "trainer_behind": f"hugging_face.py {BEHIND}",
    "trainer_ahead": f"hugging_face.py {AHEAD} --nan-filter 0",
    "lightning_behind": f"lightning_fit.py {BEHIND}",
    "lightning_ahead": f"lightning_fit.py {AHEAD}",
    "nano_behind": f"nano.py {BEHIND} --accumulate 2",
    "nano_ahead": f"nano.py {AHEAD} --accumulate 2",
    "compiled_behind": f"nano.py {BEHIND} --compile",
    "compiled_ahead": f"nano.py {AHEAD} --compile",
    "graph_behind": f"graph.py {BEHIND}",
    "graph_ahead": f"graph.py {AHEAD}",
}


class Fault(NamedTuple):
    job: str
    finding: str
    # A pattern that the advice must hold, and the options that follow it. `\1` is the pattern's first group.
    advice: str
    fix: str
    # Of the usual work for the device.
    size: float = 1


WORKERS = r"num_workers=(\d+)", r"--workers \1"
SLOW_SOURCE = "--load-by sleeping --load-ms"

FAULTS = {
    "trainer_without_workers": Fault(
        f"hugging_face.py {SLOW_SOURCE} 60 --nan-filter 0", "dataloader", *WORKERS
    ),
    "trainer_nan_filter": Fault(
        "hugging_face.py --host-ms 15", "sync", "logging_nan_inf_filter", "--nan-filter 0"
    ),
    "lightning_one_worker": Fault(f"lightning_fit.py {SLOW_SOURCE} 70 --workers 1", "dataloader", *WORKERS),
    "graph_without_workers": Fault("graph.py --load-ms 45", "dataloader", *WORKERS),
    "reading_the_loss": Fault("nano.py --host-ms 15 --log-every 1", "sync", r"\.item\(\)", "--log-every 100"),
    "sleep": Fault("nano.py --sleep-ms 10 --log-every 1", "sleep", "Remove the sleep", "--sleep-ms 0"),
    "sleep_before_host_work": Fault(
        "nano.py --host-ms 100 --sleep-ms 30", "sleep", "Remove the sleep", "--sleep-ms 0"
    ),
    "garbage_collection": Fault(
        "nano.py --collect-every 8 --log-every 1", "gc", r"gc\.collect\(\) out", "--collect-every 0"
    ),
    "pageable_copies": Fault("nano.py --upload-mb 120", "copies", "stream of its own", "--prefetch"),
    "small_kernels": Fault(
        "graph.py --eager 1 --layers 16 --width 256 --batch 4",
        "launch_bound",
        "CUDA graph",
        "--eager 0",
        0.1,
    ),
    "checkpoints": Fault(
        "nano.py --save-every 20", "checkpoint", "in the background", "--save-in-background"
    ),
    "evaluation": Fault("nano.py --evaluate-every 10", "eval", "a job of their own", "--evaluate-every 0"),
}

# The simulator moves every byte that is copied or zeroed, so its jobs have small batches and slow kernels.
REAL_BATCH, SLOWDOWN = 256, 40


def profile(options, name, job, size=1):
    """Gives the job's truth and its report."""
    folder = options.out / name
    folder.mkdir(parents=True)
    script, *arguments = job.split()
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [options.stepscope, "run", "-o", "out", *options.flags.split()]
    if options.simulate:
        command.append("--simulate-gpu")
        environment["STAND_IN_SLOWDOWN"] = str(SLOWDOWN * size)
    else:
        arguments = ["--batch", str(round(options.batch * size)), *arguments]
    command += ["--", sys.executable, "-B", Path(__file__).resolve().with_name(script), *arguments]
    with open(folder / "stderr.txt", "w") as errors:
        status = subprocess.run(command, cwd=folder, env=environment, stderr=errors).returncode
    shutil.rmtree(folder / "checkpoints", ignore_errors=True)
    for path in [*folder.glob("*.pt"), *folder.glob("*.bin")]:
        path.unlink()
    if status:
        raise RuntimeError(
            f"{job} ended with status {status}:\n{(folder / 'stderr.txt').read_text()[-4000:]}"
        )
    return [json.loads((folder / file).read_text()) for file in ("truth.json", "out/report.json")]


def framework(options, name):
    truth, report = profile(options, name, FRAMEWORKS[name])
    return [*judge.clock(truth, report), judge.pace(truth, name.endswith("ahead"))]


def prediction(options, name):
    fault = FAULTS[name]
    job = f"{fault.job} --steps 65"
    truth, report = profile(options, name, job, fault.size)
    checks = judge.clock(truth, report)
    found = judge.finding(report, fault.finding)
    advice = found and found["predicted_step_ns"] and re.search(fault.advice, found["action"])
    shown = found["action"] if found else f"no {fault.finding} in {[it['id'] for it in report['findings']]}"
    checks.append(Check("advice with a prediction", bool(advice), shown))
    if advice:
        fixed = profile(options, f"{name}-fixed", f"{job} {advice.expand(fault.fix)}", fault.size)
        checks += [check._replace(name=f"once fixed, {check.name}") for check in judge.clock(*fixed)]
        checks += judge.prediction(found, truth, *fixed)
    return checks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of {', '.join([*FRAMEWORKS, *FAULTS])}")
    parser.add_argument(
        "--stepscope", type=lambda name: os.path.abspath(shutil.which(name) or name), default="stepscope"
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--flags", default="", help="more for `stepscope run`")
    parser.add_argument(
        "--batch", type=int, default=REAL_BATCH, help="on a real GPU; aim at steps of 30 to 40 ms"
    )
    parser.add_argument(
        "--simulate", action="store_true", help="needs the stand-ins for PyTorch's CUDA libraries"
    )
    parser.add_argument("--json", action="store_true", help="ends with the checks as JSON, and with status 0")
    options = parser.parse_args()
    everything = []
    for name in options.cases or [*FRAMEWORKS, *FAULTS]:
        print(f"== {name}", flush=True)
        try:
            checks = (framework if name in FRAMEWORKS else prediction)(options, name)
        except RuntimeError as error:
            checks = [Check("the job runs", False, str(error), is_timed=False)]
        print(*checks, sep="\n", flush=True)
        everything += checks
    if options.json:
        print(json.dumps([check._asdict() for check in everything]))
    return not (options.json or all(check.holds for check in everything))


if __name__ == "__main__":
    sys.exit(main())
