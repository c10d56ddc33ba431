"""A loop on the simulated GPU with one fault, or with that fault fixed: `job.py NAME [fixed [WORKERS]]`.

It writes stopwatch.json: its mean step after the first few, in nanoseconds.
"""

import ctypes
import io
import itertools
import sys
import threading
import time
from pathlib import Path

import nvtx
from cuda.bindings import driver

UNTIMED, STEPS = 8, 32
FIXED = len(sys.argv) > 2


def call(function, *arguments):
    error, *results = function(*arguments)
    assert not error, error
    return results[0] if results else None


call(driver.cuInit, 0)
call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, 0))
MODULE = call(driver.cuModuleLoadData, Path("spin.ptx").read_bytes() + b"\0")
KERNEL = call(driver.cuModuleGetFunction, MODULE, b"spin")
STREAM = call(driver.cuStreamCreate, 1)


def launch(milliseconds):
    duration = ((int(milliseconds * 1e6),), (ctypes.c_uint64,))
    call(driver.cuLaunchKernel, KERNEL, 1, 1, 1, 1, 1, 1, 0, STREAM, duration, 0)


def synchronize():
    call(driver.cuCtxSynchronize)


def burn(milliseconds):
    until = time.monotonic_ns() + milliseconds * 1e6
    while time.monotonic_ns() < until:
        pass


def run(step, batches=None, between=lambda index: None):
    batches = itertools.count() if batches is None else iter(batches)
    for index in range(STEPS):
        if index == UNTIMED:
            synchronize()
            start = time.monotonic_ns()
        with nvtx.annotate("step"):
            next(batches)
            step()
        between(index)
    synchronize()
    Path("stopwatch.json").write_text(str((time.monotonic_ns() - start) // (STEPS - UNTIMED)))


def in_lockstep(milliseconds):
    def step():
        launch(milliseconds)
        synchronize()

    return step


def loader(seconds, workers):
    from torch.utils.data import DataLoader

    def collate(_):
        time.sleep(seconds)
        return 0

    workers = int(sys.argv[3]) if len(sys.argv) > 3 else workers
    return DataLoader(range(1000), num_workers=workers, collate_fn=collate)


def too_few_workers():
    run(in_lockstep(40), loader(0.12, workers=1))


def no_workers():
    run(in_lockstep(40), loader(0.05, workers=0))


def reading_the_loss():
    launch(40)
    if not FIXED:
        synchronize()
    burn(30)


def synchronisation():
    run(reading_the_loss)


def synchronisation_before_a_loader():
    # The loader keeps up with 70 ms a step, and not with 40.
    run(reading_the_loss, loader(0.055, workers=1))


def pageable_copies():
    size = 100_000_000
    target, side = call(driver.cuMemAlloc, size), call(driver.cuStreamCreate, 1)
    pageable, pinned = ctypes.create_string_buffer(size), call(driver.cuMemAllocHost, size)
    ctypes.memset(pageable, 1, size)
    ctypes.memset(pinned, 1, size)
    call(driver.cuMemcpyHtoD, target, pinned, size)

    def step():
        if FIXED:
            launch(60)
            call(driver.cuMemcpyHtoDAsync, target, pinned, size, side)
        else:
            call(driver.cuMemcpyHtoDAsync, target, ctypes.addressof(pageable), size, STREAM)
            launch(60)

    run(step)


def tiny_kernels():
    def step():
        for _ in range(200):
            launch(0.15)
            burn(0.3)

    if not FIXED:
        return run(step)
    call(driver.cuStreamBeginCapture, STREAM, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    step()
    graph = call(driver.cuGraphInstantiate, call(driver.cuStreamEndCapture, STREAM), 0)
    return run(lambda: call(driver.cuGraphLaunch, graph, STREAM))


def sleep_before_host_work():
    # Without the sleep, the host's own 45 ms are the limit, and not the GPU's 30.
    def step():
        launch(30)
        burn(45)
        if not FIXED:
            time.sleep(0.03)

    run(step)


def checkpoints():
    import torch

    class SlowDisk(io.BytesIO):
        def write(self, data):
            time.sleep(0.1 * (self.tell() == 0))
            return super().write(data)

    def save():
        torch.save([1], SlowDisk())

    def between(index):
        if index % 4 == 3 and FIXED:
            threading.Thread(target=save).start()
        elif index % 4 == 3:
            save()

    run(in_lockstep(40), between=between)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
