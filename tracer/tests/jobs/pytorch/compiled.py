"""Trains under torch.compile in several ways. Prints what dynamo did, which the hook must not change."""

import json
import os
import sys
import warnings

import torch
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader

STEPS = 4
BACKEND = sys.argv[1]


class Plain(torch.optim.Optimizer):
    """Its step has no graph break, so dynamo can trace right through it."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad, alpha=0.01)


def compiled(function, **options):
    return torch.compile(function, backend=BACKEND, **options)


def of_the_model(model, optimizer):
    def forward(batch):
        with torch.profiler.record_function("forward"), torch.no_grad():
            model.train()
            batch = batch * 2
        return model(batch).sum()

    forward = compiled(forward, fullgraph=True)
    return lambda batch: (forward(batch).backward(), optimizer.step())


def of_the_bound_step(model, optimizer):
    step = compiled(optimizer.step)
    return lambda batch: (model(batch).sum().backward(), step())


def of_a_function_that_steps(model, optimizer):
    step = compiled(lambda: optimizer.step())
    return lambda batch: (model(batch).sum().backward(), step())


def of_the_whole_step(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", enabled=False)

    def step(batch):
        optimizer.zero_grad()
        scaler.scale(model(batch).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    return compiled(step)


def of_a_collective(model, optimizer):
    def forward(batch):
        batch = batch + 1
        torch.distributed.all_reduce(batch)
        return model(batch).sum()

    forward = compiled(forward, fullgraph=True)
    return lambda batch: (forward(batch).backward(), optimizer.step())


def of_a_ddp_model(model, optimizer):
    forward = compiled(torch.nn.parallel.DistributedDataParallel(model))
    return lambda batch: (forward(batch).sum().backward(), optimizer.step())


def observe(way, kind):
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    step = way(model, kind(model.parameters()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in DataLoader(torch.randn(2 * STEPS, 4), batch_size=2):
            step(batch)
    return {
        "way": f"{way.__name__} {kind.__name__}",
        "frames": counters["frames"]["total"],
        "graphs": counters["stats"].copy(),
        "breaks": sum(counters["graph_break"].values()),
        "warnings": [str(warning.message) for warning in caught],
        "weights": model.weight.sum().item(),
    }


ways = (of_the_model, of_the_bound_step, of_a_function_that_steps, of_the_whole_step)
observed = [observe(way, kind) for way in ways for kind in (torch.optim.Adam, Plain)]
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
observed += [observe(way, Plain) for way in (of_a_collective, of_a_ddp_model)]
torch.distributed.destroy_process_group()
print(json.dumps({"steps": STEPS * len(observed), "observed": observed}))
