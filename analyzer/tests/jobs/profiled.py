"""One of two Gloo ranks under torch.profiler. Rank 1 has the slower loader; only it records Python frames."""

import json
import sys
import time
from pathlib import Path

import torch
from torch import distributed, nn, profiler
from torch.utils.data import DataLoader, Dataset

RANK = int(sys.argv[1])
STEPS = 5


class Slow(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0.2 if RANK else 0.02)
        return torch.ones(64)


def main():
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", store=distributed.FileStore("store", 2), rank=RANK, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batches = iter(DataLoader(Slow()))
    loading = []
    name = "rank1.json.gz" if RANK else "rank0.json"
    with profiler.profile(
        schedule=profiler.schedule(wait=1, warmup=1, active=STEPS, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(name),
        record_shapes=True,
        with_stack=RANK == 1,
    ) as profile:
        for _ in range(2 + STEPS):
            start = time.monotonic_ns()
            batch = next(batches)
            loading.append(time.monotonic_ns() - start)
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
            profile.step()
    Path(f"stopwatch{RANK}").write_text(json.dumps({"loading_ns": sum(loading[-STEPS:])}))
    distributed.destroy_process_group()


main()
