"""DDP or FSDP under torchrun, with a fault planted in one rank. Each rank writes truth-RANK.json."""

import argparse
import contextlib
import os
import sys
import time

import torch
import torch.distributed as dist
from stopwatch import Stopwatch
from torch import nn
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--shard", action="store_true", help="FSDP in place of DDP")
parser.add_argument("--ahead", action="store_true", help="never reads the loss, so the host runs ahead")
parser.add_argument("--slow", choices=["gpu", "loader", "logging"])
parser.add_argument("--slow-rank", type=int, default=1)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--passes", type=int, default=1, help="backward passes for each update")
parser.add_argument("--no-sync", action="store_true")
parser.add_argument("--rows", type=int, default=96 << 10)
parser.add_argument("--link", default="100", help="its bandwidth in GB/s")
options = parser.parse_args()

rank = int(os.environ["RANK"])
fault = options.slow if rank == options.slow_rank else None
os.environ["STAND_IN_SLOWDOWN"] = "6" if fault == "gpu" else "4"
os.environ["STAND_IN_BUS_GBPS"] = options.link
if rank > 0:
    # One stopwatch tells the test when to watch the machine.
    sys.stdout = open(os.devnull, "w")


class Batches(torch.utils.data.Dataset):
    def __len__(self):
        return options.steps * options.passes

    def __getitem__(self, index):
        if fault == "loader":
            time.sleep(0.06)
        return torch.zeros(8)


def log(loss):
    if fault == "logging":
        time.sleep(0.06)


torch.cuda.set_device(rank)
torch.backends.cuda.matmul.allow_tf32 = True
dist.init_process_group("nccl", device_id=rank)
with torch.device("cuda"):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 2048), nn.Linear(2048, 1024)) for _ in range(4)))
    inputs = torch.empty(options.rows, 1024)
if options.shard:
    for module in [*model, model]:
        fully_shard(module)
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
batches = iter(torch.utils.data.DataLoader(Batches(), num_workers=options.workers))

dist.barrier()
stopwatch = Stopwatch()
for _ in range(options.steps):
    for later_passes in reversed(range(options.passes)):
        next(batches)
        with model.no_sync() if options.no_sync and later_passes else contextlib.nullcontext():
            loss = model(inputs).mean()
            loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    stopwatch.end_step()
    if not options.ahead:
        log(loss.item())
stopwatch.finish(f"truth-{rank}.json")
dist.destroy_process_group()
