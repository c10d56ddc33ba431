"""The jobs that use PyTorch."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import signal
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Callable

import nvml_samples
import torch
from backend import BATCH_SHAPE, Backend, Model, digest
from runner import Json, optional
from torch_backend import TorchBackend

TRAINING_STEPS = 30
STALL_SECONDS = 0.01
GRAPH_KERNELS = 100


class SlowBatches(torch.utils.data.Dataset[torch.Tensor]):
    """Whole batches, each of which takes its time."""

    def __init__(self, count: int, seconds: float, batch: torch.Tensor) -> None:
        self._count, self._seconds, self._batch = count, seconds, batch

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self._seconds)
        return self._batch


class Job:
    def __init__(self, folder: Path, kind: str) -> None:
        self.folder, self.kind = folder, kind
        self.loader_ns = 0
        torch.manual_seed(0)
        # Idle threads that spin would disturb the timings.
        torch.set_num_threads(1)
        self.backend: Backend
        if kind == "simulated":
            from simulated_backend import SimulatedBackend

            self.backend = SimulatedBackend()
        else:
            self.backend = TorchBackend(kind)

    def loader(self, steps: int, seconds: float, workers: int) -> Iterable[torch.Tensor]:
        # A forked worker cannot touch pinned memory, so there the loader pins what it receives.
        batch = torch.rand(BATCH_SHAPE)
        return torch.utils.data.DataLoader(
            SlowBatches(steps, seconds, batch if workers else self.backend.pinned(batch)),
            batch_size=None,
            num_workers=workers,
            pin_memory=self.kind == "cuda" and workers > 0,
            multiprocessing_context="fork" if workers else None,
        )

    def train(self, model: Model, count: int, stall: float = 0, workers: int = 0) -> list[tuple[int, int]]:
        """Trains, and gives each step's start and end. Each ends with the GPU idle, so all clocks agree."""
        loader, batches, times = self.loader(count, stall, workers), None, []
        for _ in range(count):
            start = time.monotonic_ns()
            with torch.profiler.record_function("checked_step"):
                batches = iter(loader) if batches is None else batches
                batch = next(batches)
                self.loader_ns += time.monotonic_ns() - start
                model.optimizer.zero_grad()
                model.forward_and_backward(batch)
                model.optimizer.step()
                self.backend.synchronize()
            times.append((start, time.monotonic_ns()))
        return times

    @contextlib.contextmanager
    def profiler(self) -> Iterator[None]:
        with torch.profiler.profile() as profile:
            yield
            self.backend.synchronize()
        profile.export_chrome_trace(str(self.folder / "trace.json"))


def train(job: Job) -> Json:
    model = job.backend.model(compute_bound=True)
    return {"steps": job.train(model, TRAINING_STEPS, STALL_SECONDS), "results": model.digest()}


def profiled(work: Callable[[Job], Json]) -> Callable[[Job], Json]:
    def under_profiler(job: Job) -> Json:
        with job.profiler():
            return work(job)

    return under_profiler


def interrupted(job: Job) -> Json:
    model = job.backend.model(compute_bound=True)
    steps = job.train(model, 10)
    with job.profiler():
        steps += job.train(model, 5)
    return {"steps": steps + job.train(model, 10)}


def workers(job: Job) -> Json:
    """Each epoch forks two workers from a process that is using the GPU."""
    model = job.backend.model(compute_bound=True)
    steps = job.train(model, 2)
    for _ in range(3):
        steps += job.train(model, 8, stall=0.1, workers=2)
    return {"steps": steps, "loader_ns": job.loader_ns, "results": model.digest()}


def speed(job: Job) -> Json:
    """The first fifth of the steps warm up."""
    models = (("launch_bound", False, 200), ("compute_bound", True, 50))
    timed = {name: job.train(job.backend.model(busy), count)[count // 5 :] for name, busy, count in models}
    return {"models": {**timed, "graph": replays(job, 250)[50:]}}


def replays(job: Job, count: int) -> list[tuple[int, int]]:
    """The start and end of each."""
    replay, _ = job.backend.capture(GRAPH_KERNELS)
    times = []
    for _ in range(count):
        start = time.monotonic_ns()
        replay()
        job.backend.synchronize()
        times.append((start, time.monotonic_ns()))
    return times


def long_graph(job: Job) -> Json:
    """The first replays load all that the others need."""
    count = 200 if job.kind == "simulated" else 10_000
    replay, _ = job.backend.capture(GRAPH_KERNELS)
    free = []
    for number in range(count):
        replay()
        if number % 10 == 9:
            job.backend.synchronize()
            free.append(job.backend.free_bytes())
    return {"replayed_kernels": count * GRAPH_KERNELS, "memory_growth_bytes": free[0] - min(free)}


def windowed(job: Job) -> Json:
    return {"steps": job.train(job.backend.model(compute_bound=True), 160, STALL_SECONDS)}


def running_ahead(job: Job, steps: int) -> None:
    """It never waits for the device, and does not expect to return."""
    (job.folder / "output.json").write_text(json.dumps({"machine": {}}))
    model = job.backend.model(compute_bound=True)
    for batch in job.loader(steps, 0, 0):
        model.optimizer.zero_grad()
        model.forward_and_backward(batch)
        model.optimizer.step()


def stopped(job: Job) -> Json:
    running_ahead(job, 100_000)
    raise RuntimeError("--stop-after did not end the job")


def killed(job: Job) -> Json:
    running_ahead(job, 150)
    os.kill(os.getpid(), signal.SIGKILL)
    raise RuntimeError("it outlived SIGKILL")


def graph(job: Job) -> Json:
    replay, output_digest = job.backend.capture(kernels=20)
    for _ in range(50):
        replay()
    job.backend.synchronize()
    return {"results": output_digest()}


def compiled(job: Job) -> Json:
    model = TorchBackend(job.kind).model(compute_bound=True)
    model.forward = torch.compile(model.forward)
    steps = job.train(model, 10)
    counters = importlib.import_module("torch._dynamo.utils").counters
    graphs, breaks = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    return {"steps": steps, "results": {"weights": model.digest(), "graphs": graphs, "graph_breaks": breaks}}


def solo(job: Job, wait_for_others: Callable[[], None] = lambda: None) -> Json:
    model = job.backend.model(compute_bound=True)
    steps = job.train(model, 2)
    wait_for_others()
    with nvml_samples.saved_to(job.folder / "nvml.jsonl"):
        return {"steps": steps + job.train(model, 80)}


def tenant(job: Job) -> Json:
    def wait_for_the_other() -> None:
        (job.folder / "ready").touch()
        deadline = time.monotonic() + 60
        while len(list(job.folder.parent.glob("tenant-*/ready"))) < 2:
            if time.monotonic() > deadline:
                raise RuntimeError("the other job never became ready")
            time.sleep(0.005)

    return solo(job, wait_for_the_other)


def torch_results(job: Job) -> Json:
    left, right = (torch.rand(1024, 1024).to(job.kind) for _ in range(2))
    convolution = torch.nn.Conv2d(16, 32, 3).to(job.kind)
    features = convolution(torch.rand(8, 16, 64, 64).to(job.kind))
    (gradient,) = torch.autograd.grad(features.square().sum(), convolution.weight)
    products = [left @ right, *([left.half() @ right.half()] if job.kind == "cuda" else [])]
    return {"results": {"matmul": digest(*products), "convolution": digest(features, gradient)}}


def triton_results(job: Job) -> Json:
    optional("triton")
    from triton_kernel import scale_and_shift

    return {"results": digest(scale_and_shift(torch.rand(1 << 20).to(job.kind)))}


JOBS: dict[str, Callable[[Job], Json]] = {
    "train": train,
    "train_profiled": profiled(train),
    "graph": graph,
    "graph_profiled": profiled(graph),
    "long_graph": long_graph,
    "windowed": windowed,
    "stopped": stopped,
    "killed": killed,
    "interrupted": interrupted,
    "workers": workers,
    "speed": speed,
    "compiled": compiled,
    "solo": solo,
    "tenant": tenant,
    "torch": torch_results,
    "triton": triton_results,
}


def run(name: str, folder: Path, kind: str) -> Json:
    job = Job(folder, kind)
    machine = {"gpu": job.backend.name, "torch": str(torch.__version__), "cuda": torch.version.cuda}
    return {**JOBS[name](job), "machine": machine}
