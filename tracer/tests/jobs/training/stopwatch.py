"""A job's own account of its time, from CUDA events and the host's clock.

An event is stamped when the device gets to it: at once if the device is idle, and else when the work before
it has ended. So the time between two events is what the device spent there, however far ahead the host was.
"""

import contextlib
import json
import time
from collections import defaultdict
from pathlib import Path

import torch


class Stopwatch:
    def __init__(self, device="cuda"):
        self.on_gpu = device == "cuda"
        self.step_ends = []
        self.spans = defaultdict(list)
        self.restart()

    def restart(self):
        """The first step begins."""
        if self.on_gpu:
            torch.cuda.synchronize()
        self.origin = self.mark()

    def mark(self):
        event = None
        if self.on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        return event, time.monotonic_ns()

    def end_step(self):
        self.step_ends.append(self.mark())
        if len(self.step_ends) == 1:
            # Between this line and the last, the tests watch for other load on the machine.
            print("stopwatch: running", flush=True)

    def add(self, name, start):
        self.spans[name].append((start, self.mark()))

    @contextlib.contextmanager
    def span(self, name):
        start = self.mark()
        yield
        self.add(name, start)

    def on_device(self, mark):
        """When the device got to the mark, on the host's monotonic clock."""
        (origin, origin_ns), (event, host_ns) = self.origin, mark
        return origin_ns + round(origin.elapsed_time(event) * 1e6) if self.on_gpu else host_ns

    def finish(self, path="truth.json", **facts):
        """Writes the truth, and prints its gist."""
        if self.on_gpu:
            torch.cuda.synchronize()
        ends = [self.on_device(mark) for mark in self.step_ends]
        spans = {name: [list(map(self.on_device, span)) for span in all] for name, all in self.spans.items()}
        leads = [end - host_ns for end, (_, host_ns) in zip(ends, self.step_ends)]
        truth = {"start_ns": self.origin[1], "step_ends_ns": ends, "host_leads_ns": leads, "spans": spans}
        Path(path).write_text(json.dumps(truth | facts))
        totals = [f"{name} {sum(b - a for a, b in all) / 1e6:.1f} ms" for name, all in spans.items()]
        whole = f"{len(ends)} steps in {(ends[-1] - self.origin[1]) / 1e6:.1f} ms"
        print("stopwatch: stopped after", ", ".join([whole, *totals]), flush=True)
