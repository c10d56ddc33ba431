"""Ways to evaluate and save, and things that only look like them. Prints an instant inside each true one."""

import copy
import gc
import io
import json
import pickle
import time

import safetensors.torch
import torch
import torch.distributed.checkpoint
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
teacher = copy.deepcopy(model).requires_grad_(False).eval()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(torch.randn(6, 4), batch_size=2)
truth = {"eval": [], "checkpoint": [], "gc": [], "range": [], "training": []}


def note(kind):
    truth[kind].append(time.monotonic_ns())


def train(inside=lambda batch: model(batch)):
    for batch in loader:
        inside(batch).sum().backward()
        optimizer.step()


def distil(batch):
    teacher.eval()
    with torch.no_grad():
        note("training")
        target = teacher(batch)
    return model(batch) - target


def label_itself(batch):
    model.eval()
    with torch.no_grad():
        note("training")
        target = model(batch)
    model.train()
    return model(batch) - target


def run_batches(evaluated, limit=None, mode=torch.no_grad):
    for number, batch in enumerate(loader):
        with mode():
            evaluated(batch)
            if number == 1:
                note("eval")
        if number == limit:
            break


def usual():
    model.eval()
    run_batches(model)
    model.train()


def cut_short_and_restored_by_assignment():
    model.train(False)
    run_batches(model, limit=1, mode=torch.inference_mode)
    for module in model.modules():
        module.training = True


@torch.no_grad()
def without_a_loader():
    model.eval()
    model(torch.randn(2, 4))
    note("eval")
    model.train()


def of_a_frozen_average():
    run_batches(teacher)


class Witness:
    def __reduce__(self):
        note("checkpoint")
        return (int, ())


class Weights(dict):
    def items(self):
        note("checkpoint")
        return super().items()

    def state_dict(self):
        note("checkpoint")
        return model.state_dict()

    def load_state_dict(self, state):
        raise NotImplementedError


class Garbage:
    def __del__(self):
        note("gc")


def save():
    torch.save([model.state_dict(), Witness()], "model.pt")
    torch.save([model.state_dict(), Witness()], io.BytesIO())
    safetensors.torch.save_file(Weights(model.state_dict()), "model.safetensors")
    torch.distributed.checkpoint.save({"model": Weights()}, checkpoint_id="sharded", no_dist=True)
    pickle.dumps(torch.ones(3))


for evaluate in (usual, cut_short_and_restored_by_assignment, without_a_loader, of_a_frozen_average):
    train(distil)
    evaluate()
    train(label_itself)
train(lambda batch: checkpoint(model, batch, use_reentrant=False))
save()
with torch.profiler.record_function("my range"):
    note("range")
cycle = Garbage()
cycle.itself = cycle
del cycle
gc.collect()
train()
model.eval()
run_batches(model, limit=1)
print(json.dumps(truth))
