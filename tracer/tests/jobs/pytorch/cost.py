"""Prints the microseconds of CPU time that marked calls take. Run it with and without stepscope."""

import time

import torch
from torch.utils.data import DataLoader

CALLS, ROUNDS = 100, 200


def fastest_round(action, depth):
    if depth:
        return fastest_round(action, depth - 1)
    rounds = []
    for _ in range(ROUNDS):
        start = time.thread_time_ns()
        for _ in range(CALLS):
            action()
        rounds.append(time.thread_time_ns() - start)
    return min(rounds) / CALLS / 1000


def inside(context, *arguments):
    with context(*arguments):
        pass


parameter = torch.zeros(1, requires_grad=True)
batches = iter(DataLoader(range(10**7), collate_fn=len))
for name, action, depth in [
    ("fetch and produce", lambda: next(batches), 0),
    ("optimizer", torch.optim.SGD([parameter], lr=0.1).step, 0),
    ("backward", parameter.backward, 0),
    ("range", lambda: inside(torch.profiler.record_function, "name"), 0),
    ("range, 200 frames deeper", lambda: inside(torch.profiler.record_function, "name"), 200),
    ("no_grad", lambda: inside(torch.no_grad), 0),
    ("train", torch.nn.ReLU().train, 0),
]:
    print(f"{name:26}{fastest_round(action, depth):6.1f}")
