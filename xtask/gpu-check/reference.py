"""What ran on the device by a witness other than stepscope: torch.profiler, or the simulator's log."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from runner import Json, Run, read_json, require

Interval = tuple[float, float]

OWNERS = ("compute", "copy", "waiting")


@dataclass
class Reference:
    """All its times are in one unit."""

    kernels: list[Interval]
    copies: list[Interval]
    memsets: list[Interval]
    steps: list[Interval]

    def shares(self, last_steps: int) -> dict[str, float]:
        """Each owner's percentage of the last steps."""
        require(len(self.steps) >= last_steps, f"the reference has only {len(self.steps)} steps")
        start, end = self.steps[-last_steps][0], self.steps[-1][1]
        compute = covered(self.kernels, start, end)
        busy = covered(self.kernels + self.copies + self.memsets, start, end)
        times = (compute, busy - compute, end - start - busy)
        return {owner: round(100 * time / (end - start), 2) for owner, time in zip(OWNERS, times)}


def covered(intervals: list[Interval], start: float, end: float) -> float:
    """How much of the time from start to end lies in some interval."""
    total, reached = 0.0, start
    for first, last in sorted(intervals):
        first, last = max(first, reached), min(last, end)
        if last > first:
            total, reached = total + last - first, last
    return total


def from_profiler(trace: Path) -> Reference:
    events: list[Json] = [event for event in read_json(trace)["traceEvents"] if event.get("ph") == "X"]

    def intervals(category: str, name: str | None = None) -> list[Interval]:
        found = (event for event in events if event.get("cat") == category and name in (None, event["name"]))
        return sorted((float(event["ts"]), float(event["ts"]) + float(event["dur"])) for event in found)

    steps = intervals("user_annotation", "checked_step")
    return Reference(intervals("kernel"), intervals("gpu_memcpy"), intervals("gpu_memset"), steps)


def from_simulator(run: Run) -> Reference:
    logs = (run.folder / "simulator").glob("*.jsonl")
    lines = [json.loads(line) for log in logs for line in log.read_text().splitlines()]

    def intervals(kind: str) -> list[Interval]:
        return [(line["start_ns"], line["end_ns"]) for line in lines if line["kind"] == kind]

    steps = [(start, end) for start, end in run.output.get("steps", [])]
    return Reference(intervals("kernel"), intervals("copy"), intervals("memset"), steps)
