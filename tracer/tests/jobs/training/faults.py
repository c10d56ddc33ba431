"""One training loop that has each named fault in turn, for a dozen steps or so: `faults.py DEVICE FAULT...`.

For each it writes FAULT.json. Its spans named `delay` are the time that the device lost, of which `others_ns`
was not the fault's doing. The first step of each fault sets it up, and does not count.
"""

import contextlib
import ctypes
import gc
import mmap
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import torch
from stopwatch import Stopwatch
from torch.utils.data import DataLoader, Dataset, IterableDataset

STEPS, BRIEF_STEPS = 12, 30
MEGABYTE = 1 << 20
# What a product of two matrices of this side takes in FP32 on the simulated GPU.
SIDE, PRODUCT_MS = 4096, 2.75


def burn(milliseconds):
    until = time.thread_time_ns() + milliseconds * 1_000_000
    while time.thread_time_ns() < until:
        sum(range(200))


def nap(milliseconds):
    time.sleep(milliseconds / 1e3)


def ask_the_test(request):
    with socket.create_connection(("127.0.0.1", int(os.environ["PORT"])), timeout=60) as server:
        server.sendall(f"{request}\n".encode())
        server.recv(1)


def download(milliseconds):
    ask_the_test(f"wait {milliseconds}")


def make_shard(megabytes):
    with open("shard.bin", "wb") as shard:
        for _ in range(megabytes):
            shard.write(os.urandom(MEGABYTE))
        os.fsync(shard.fileno())


def read_shard():
    descriptor = os.open("shard.bin", os.O_RDONLY | os.O_DIRECT)
    with mmap.mmap(-1, 4 * MEGABYTE) as buffer:
        for _ in range(100):
            os.preadv(descriptor, [buffer], 0)
    os.close(descriptor)


def touch_mapped_shard():
    with open("shard.bin", "rb") as shard:
        os.posix_fadvise(shard.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with mmap.mmap(shard.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            mapped.madvise(mmap.MADV_HUGEPAGE)
            sum(mapped[offset] for offset in range(0, len(mapped), 4 * MEGABYTE))


def nothing():
    pass


class Samples(Dataset):
    def __init__(self, load=nothing, length=STEPS, extra=None):
        self.load, self.length, self.extra = load, length, extra

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.load()
        return self.extra or index


def runnable_ns():
    queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1])
    return time.thread_time_ns() + queued


class FromDisk(Samples):
    """A sample is how long its reader had or awaited a CPU. That part of the wait is not the disk's."""

    def __getitem__(self, index):
        start = runnable_ns()
        self.load()
        return runnable_ns() - start


class Stamped(Samples):
    """A sample is when it was ready. The rest of the wait is for handing it over."""

    def __getitem__(self, index):
        self.load()
        return time.monotonic_ns()


class Stream(IterableDataset):
    def __iter__(self):
        for index in range(STEPS // 2):
            nap(150)
            yield index


class SlowToUnpickle:
    def __reduce__(self):
        return burn, (150,)


class Loop:
    def __init__(self, device):
        self.device = device
        with torch.device(device):
            self.model = torch.nn.Sequential(
                torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)
            )
            self.inputs = torch.randn(256, 256)
            self.matrix = torch.empty(SIDE, SIDE)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def plant(self, fault):
        self.stopwatch, self.others_ns = Stopwatch(self.device), 0
        fault(self)
        self.stopwatch.finish(f"{fault.__name__}.json", others_ns=self.others_ns)

    def delay(self):
        return self.stopwatch.span("delay")

    def excuse(self, nanoseconds):
        if self.stopwatch.step_ends:
            self.others_ns += nanoseconds

    def compute(self, milliseconds):
        if self.device == "cpu":
            return burn(milliseconds)
        for _ in range(round(milliseconds / PRODUCT_MS)):
            torch.mm(self.matrix, self.matrix)

    def step(self, milliseconds=5):
        self.compute(milliseconds)
        self.optimizer.zero_grad()
        self.model(self.inputs).sum().backward()
        self.optimizer.step()

    def train(self, loader=None, before=nothing, milliseconds=5):
        for _ in loader or DataLoader(Samples(length=BRIEF_STEPS)):
            before()
            self.step(milliseconds)
            self.stopwatch.end_step()

    def stall(self, action, steps=BRIEF_STEPS):
        def timed():
            with self.delay():
                action()

        self.train(DataLoader(Samples(length=steps)), timed)

    def timed_batches(self, loader, epochs=1):
        for _ in range(epochs):
            with self.delay():
                batches = iter(loader)
            while True:
                with self.delay():
                    batch = next(batches, None)
                if batch is None:
                    break
                yield batch

    def load(self, dataset, workers=1, epochs=1, **options):
        self.train(self.timed_batches(DataLoader(dataset, num_workers=workers, **options), epochs))

    def load_from_disk(self, read):
        batches = self.timed_batches(DataLoader(FromDisk(read), num_workers=1))
        self.train(self.excuse(int(runnable)) for runnable in batches)


def worker_cpu(loop):
    loop.load(Samples(partial(burn, 150)), multiprocessing_context="spawn")


def in_process_cpu(loop):
    loop.load(Samples(partial(burn, 15), BRIEF_STEPS), workers=0)


def in_process_sleep(loop):
    loop.load(Samples(partial(nap, 10), BRIEF_STEPS), workers=0)


def storage_reads(loop):
    make_shard(4)
    loop.load_from_disk(read_shard)


def major_faults(loop):
    make_shard(64)
    loop.load_from_disk(lambda: [touch_mapped_shard() for _ in range(12)])


def slow_server(loop):
    loop.load(Samples(partial(download, 250)), workers=2, pin_memory=loop.device == "cuda")


def brisk_server(loop):
    batches = loop.timed_batches(DataLoader(Stamped(partial(download, 30), BRIEF_STEPS), num_workers=1))
    loop.train(loop.excuse(time.monotonic_ns() - int(ready)) for ready in batches)


def sleeping_stream(loop):
    loop.load(Stream(), epochs=2, persistent_workers=True)


def crowded_worker(loop):
    cpu = {max(os.sched_getaffinity(0))}

    def yield_to_the_hog(_):
        os.sched_setaffinity(0, cpu)
        os.nice(14)

    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as hog:
        os.sched_setaffinity(hog.pid, cpu)
        try:
            loop.load(Samples(partial(burn, 15), 10), worker_init_fn=yield_to_the_hog)
        finally:
            hog.kill()


def throttled_worker(loop):
    loop.load(
        Samples(partial(burn, 15), 10), worker_init_fn=lambda _: ask_the_test(f"throttle {os.getpid()}")
    )


def worker_startup(loop):
    loop.load(Samples(length=3), epochs=8, worker_init_fn=lambda _: burn(200))


def heavy_batches(loop):
    loop.load(Samples(extra=SlowToUnpickle()), collate_fn=list)


def own_loader(loop):
    batches = queue.Queue(1)

    def produce():
        for index in range(STEPS):
            download(250)
            batches.put(index)
        batches.put(None)

    threading.Thread(target=produce).start()
    loop.train(loop.timed_batches(iter(batches.get, None)))


def checkpoint(loop):
    state = [torch.ones(MEGABYTE, device=loop.device) for _ in range(8)]
    for _ in range(6):
        loop.train(DataLoader(Samples(length=3)))
        with loop.delay():
            torch.save(state, "checkpoint.pt")
    loop.train(DataLoader(Samples(length=3)))


def evaluation(loop):
    for _ in range(6):
        loop.train(DataLoader(Samples(length=4)))
        with loop.delay(), torch.no_grad():
            loop.model.eval()
            for _ in DataLoader(Samples(length=10)):
                loop.model(loop.inputs)
                loop.compute(3)
            loop.model.train()
    loop.train(DataLoader(Samples(length=4)))


def garbage_collection(loop):
    loop.stall(gc.collect, STEPS)


def synchronisation(loop):
    def read_a_value():
        loop.compute(30)
        loop.inputs[0, 0].item()
        with loop.delay():
            burn(15)

    loop.train(before=read_a_value)


def host_work(loop):
    loop.stall(partial(burn, 25))


def sleep(loop):
    loop.stall(partial(nap, 10))


def remote_logging(loop):
    loop.stall(partial(download, 20))


def slow_pipe(loop):
    echo = "import sys, time\nfor _ in sys.stdin: time.sleep(0.02); print(flush=True)"
    command = [sys.executable, "-I", "-S", "-c", echo]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as peer:
        loop.stall(lambda: (peer.stdin.write(b"\n"), peer.stdout.read(1)))


def gil_holder(loop):
    sleep_holding_the_gil, is_over = ctypes.PyDLL(None).usleep, threading.Event()

    def log_metrics():
        while not is_over.is_set():
            sleep_holding_the_gil(30_000)

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(is_over.set)
        threading.Thread(target=log_metrics).start()
        start = loop.stopwatch.mark()
        for _ in range(8):
            running = time.thread_time_ns()
            loop.step(2 * PRODUCT_MS)
            loop.stopwatch.add("delay", start)
            # Less the time in which the device computed.
            loop.excuse(time.thread_time_ns() - running if loop.device == "cpu" else round(2e6 * PRODUCT_MS))
            loop.stopwatch.end_step()
            start = loop.stopwatch.step_ends[-1]


def healthy_workers(loop):
    loader = DataLoader(Samples(partial(nap, 5)), num_workers=2, pin_memory=loop.device == "cuda")
    loop.train(loader, milliseconds=100)


def healthy_in_process(loop):
    loop.train(DataLoader(Samples()), milliseconds=100)


def healthy_hidden_loader(loop):
    loop.train(DataLoader(Samples(partial(nap, 20))), milliseconds=100)


if __name__ == "__main__":
    torch.set_num_threads(1)
    loop = Loop(sys.argv[1])
    for name in sys.argv[2:]:
        loop.plant(globals()[name])
