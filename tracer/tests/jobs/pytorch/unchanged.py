"""Prints all that a job could notice of the hook. It must be the same with and without."""

import copy
import inspect
import os
import pickle
import signal
import sys
import traceback
import warnings

import torch
from torch.utils.data import DataLoader, IterableDataset


class Failing:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        raise KeyError(index)


class LongerThanItSays(IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        return iter(range(2))


class MyLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class MyOptimizer(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Alarm(Exception):
    pass


def show_failure(action):
    try:
        action()
    except Exception:
        print(traceback.format_exc())


def raise_alarm(*_):
    raise Alarm


def alarms_that_arrive(model):
    """Most of this loop's time is spent in and around a hook."""
    signal.signal(signal.SIGALRM, raise_alarm)
    arrived = 0
    for _ in range(200):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.0005)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                for _ in range(50):
                    model.train()
            for _ in range(100_000):
                model.train()
        except Alarm:
            arrived += 1
    return arrived


def scripted(value):
    with torch.autograd.profiler.record_function("scripted"):
        with torch.no_grad():
            return value + 1


# The profiler logs the time of day.
os.environ["KINETO_LOG_LEVEL"] = "6"
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = MyOptimizer(model.parameters(), lr=0.1)
show_failure(lambda: list(DataLoader(Failing())))
show_failure(lambda: list(DataLoader(Failing(), num_workers=1)))
show_failure(lambda: torch.ones(()).backward())
show_failure(lambda: optimizer.step(lambda: 1 / 0))
show_failure(lambda: torch.save(model, "no/such/folder"))
show_failure(lambda: torch.distributed.all_reduce(torch.ones(1)))
show_failure(lambda: model.train("yes"))
show_failure(lambda: model.train(1, 2, 3))

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    loader = DataLoader(LongerThanItSays())
    print(len(loader), [int(batch) for batch in loader])
    torch.optim.lr_scheduler.StepLR(optimizer, 1).step()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for batch in MyLoader(torch.randn(4, 2), batch_size=2, shuffle=True):
        model(batch).sum().backward()
        optimizer.step()
        scheduler.step()
print([(warning.filename, warning.lineno, str(warning.message)[:60]) for warning in caught])
print(model.weight.tolist(), scheduler.get_last_lr(), torch.rand(1).item())

for thing in (model, optimizer, DataLoader([1]), torch.save, torch.distributed.barrier, model.train):
    print(type(pickle.loads(pickle.dumps(copy.deepcopy(thing)))))
print(sorted(vars(model)), sorted(vars(optimizer)), sorted(vars(loader)))
for function in (torch.save, torch.distributed.all_reduce, DataLoader.__iter__, torch.nn.Module.train):
    print(function.__module__, function.__qualname__, list(inspect.signature(function).parameters))
if hasattr(torch.jit, "script"):
    print(torch.jit.script(scripted)(torch.ones(1)), type(torch.jit.script(model).eval()))
print(sys.path, "sitecustomize" in sys.modules, type(torch.serialization.__spec__) is type(sys.__spec__))
with torch.profiler.profile(with_stack=True, profile_memory=True) as profile:
    optimizer.step()
print([event.name for event in profile.events() if event.name.startswith("Optimizer")])
print(alarms_that_arrive(model))
