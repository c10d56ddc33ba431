"""Two ranks on Gloo that load batches of 4 samples, in the way that the argument names."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader


def train(rank, way):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    torch.manual_seed(rank if way == "own_files" else 0)
    samples, model = torch.randn(80, 8), torch.nn.Linear(8, 8)
    if way == "tensor_parallel":
        parallelize_module(model, init_device_mesh("cpu", (2,)), ColwiseParallel())
    elif way == "benchmark":
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(samples, batch_size=4):
        loss = model(batch).sum()
        loss.backward()
        dist.all_reduce(loss.detach())
        optimizer.step()
    dist.destroy_process_group()


torch.multiprocessing.start_processes(train, args=(sys.argv[1],), nprocs=2, start_method="fork")
