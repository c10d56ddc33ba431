"""Runs the jobs in job.py, bare or under stepscope, within the time that is left."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

BUNDLE = Path(__file__).resolve().parent
BARE = "bare"
# So that one job that hangs leaves time for the rest.
JOB_SECONDS = 100
OUT_OF_TIME = "the time for all checks ran out"
# What `stepscope run` sets to get into a job.
HOOK_VARIABLES = ("LD_PRELOAD", "PYTHONPATH", "NVTX_INJECTION64_PATH")

WINDOW_STEPS = 10
STEPS_BEFORE_STOP = 20
FLAGS = {
    "windowed": ["--skip-steps", "120", "--max-steps", str(WINDOW_STEPS)],
    "stopped": ["--stop-after", str(STEPS_BEFORE_STOP)],
}


class Failed(Exception):
    """A check found something wrong."""


class NotRun(Exception):
    """A check could not tell, and says why."""


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def optional(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise NotRun(f"{package} cannot be imported: {error}") from error


@dataclass
class Run:
    """One job in one mode, which is BARE or a value of --gpu-timing."""

    mode: str
    folder: Path
    process: subprocess.Popen[bytes]
    deadline: float
    # Whether that is the deadline of all checks, and so no sign of a hang.
    cut_short: bool
    # How it ends if all is well.
    status: int
    timed_out: bool = False

    @property
    def output(self) -> Json:
        """What the job says of itself."""
        return read_json(self.folder / "output.json")

    @property
    def report(self) -> Json:
        return read_json(self.folder / "report.json")

    @property
    def rank(self) -> Json:
        ranks: list[Json] = self.report["ranks"]
        devices = [rank["device"] for rank in ranks]
        require(devices == ["cuda:0"], f"{self.folder.name} has the ranks {devices}, not just cuda:0")
        return ranks[0]

    def require_method(self) -> None:
        source = self.report["sources"]["gpu"]
        timed_so = source["state"] == "on" and source.get("method") == self.mode
        require(timed_so or self.mode == "off", f"{self.folder.name} was timed otherwise: {source}")

    def stop(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)

    def finish(self) -> Run:
        """Waits for it. A job that fails without stepscope says nothing of stepscope."""
        try:
            self.process.wait(max(0, self.deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            self.timed_out = True
            self.stop()
        if self.timed_out and self.cut_short:
            raise NotRun(OUT_OF_TIME)
        if (self.folder / "output.json").exists() and "unavailable" in self.output:
            raise NotRun(self.output["unavailable"])
        if self.process.returncode != self.status or self.timed_out:
            ending = "ran out of time" if self.timed_out else f"ended with status {self.process.returncode}"
            printed = (self.folder / "printed.txt").read_text(errors="replace").strip()
            message = f"{self.folder.name} {ending}: {printed[-1500:]}"
            raise NotRun(f"without stepscope, {message}") if self.mode == BARE else Failed(message)
        return self


def read_json(path: Path) -> Json:
    require(path.exists(), f"{path.parent.name} wrote no {path.name}")
    document: Json = json.loads(path.read_text(errors="replace"), strict=False)
    return document


class Runner:
    def __init__(self, work: Path, simulate: bool, deadline: float) -> None:
        self.simulate = simulate
        self.evidence = work / "evidence"
        self.machine: Json = {}
        self._caches = work / "caches"
        self._deadline = deadline
        self._runs: dict[str, Run] = {}

    def run(self, job: str, mode: str, label: str = "") -> Run:
        """The finished run. Each happens once, however many checks ask for it."""
        run = self.start(job, mode, label).finish()
        self.machine.update(run.output["machine"])
        return run

    def start(self, job: str, mode: str, label: str = "") -> Run:
        name = "-".join(filter(None, (job, mode, label)))
        if name not in self._runs:
            if self._deadline - time.monotonic() < 20:
                raise NotRun(OUT_OF_TIME)
            self._runs[name] = self._spawn(job, mode, self.evidence / name)
        return self._runs[name]

    def stop_all(self) -> None:
        for run in self._runs.values():
            run.stop()

    def _spawn(self, job: str, mode: str, folder: Path) -> Run:
        folder.mkdir(parents=True)
        environment = {
            **os.environ,
            # cuBLAS repeats its results only with a fixed workspace.
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
            # XLA would pick among kernels by timing them, and so vary from run to run.
            "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "TRITON_CACHE_DIR": str(self._caches / "triton"),
            # Each run compiles for itself, or the second would have nothing to be disturbed in.
            "TORCHINDUCTOR_CACHE_DIR": str(self._caches / folder.name),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        if job == "train":
            environment["STEPSCOPE_CUPTI_DUMP"] = str(folder)
        if job == "tenant" and self.simulate:
            shared = self._caches / "simulator"
            shared.mkdir(parents=True, exist_ok=True)
            environment.update(STEPSCOPE_SIM_DIR=str(shared), STEPSCOPE_SIM_SLICE_US="2000")
        command = [
            *self._wrapper(job, mode, folder),
            sys.executable,
            str(BUNDLE / "job.py"),
            job,
            str(folder),
        ]
        with (folder / "printed.txt").open("wb") as printed:
            process = subprocess.Popen(
                [*command, "simulated" if self.simulate else "cuda"],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=printed,
                start_new_session=True,
            )
        deadline = time.monotonic() + JOB_SECONDS
        status = -signal.SIGKILL if job == "killed" else 0
        return Run(mode, folder, process, min(self._deadline, deadline), self._deadline < deadline, status)

    def _wrapper(self, job: str, mode: str, folder: Path) -> list[str]:
        run = [str(BUNDLE / "stepscope"), "run", "-o", str(folder), *(["--simulate-gpu"] * self.simulate)]
        if mode != BARE:
            return [*run, "--gpu-timing", mode, *FLAGS.get(job, []), "--"]
        if not self.simulate:
            return []
        # Only stepscope can provide the simulator, so a bare job drops its hooks instead.
        unset = [f"--unset={name}" for name in HOOK_VARIABLES]
        kept = [f"{name}={os.environ[name]}" for name in HOOK_VARIABLES if name in os.environ]
        return [*run, "--host", "off", "--no-stacks", "--", "env", *unset, *kept]
