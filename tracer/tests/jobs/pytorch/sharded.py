"""Two ranks on Gloo, of which rank 1 is late in every step. Prints how many steps each took."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

STEPS = 8
LATE_SECONDS = 0.1


def train(rank, way):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    if way == "zero":
        model = DistributedDataParallel(model)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.Adam(model.parameters())
    for batch in DataLoader(torch.randn(2 * STEPS, 8), batch_size=2):
        loss = model(batch).sum()
        time.sleep(rank * LATE_SECONDS)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.all_reduce(torch.ones(1000))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, args=(sys.argv[1],), nprocs=2)
    print(json.dumps({"steps": STEPS, "evaluations": 0, "late_ns": int(LATE_SECONDS * 1e9)}))
