"""A whole step as a CUDA graph, replayed for ever. Each step computes for 20 ms."""

import itertools

import torch

weights = torch.zeros(8, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([weights], lr=0.1)


def train():
    optimizer.zero_grad()
    torch.cuda._sleep(20_000_000)
    weights.sum().backward()
    optimizer.step()


side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
with torch.cuda.stream(side):
    for _ in range(3):
        train()
with torch.cuda.graph(graph):
    train()
for step in itertools.count():
    graph.replay()
    if step % 30 == 29:
        torch.cuda.synchronize()
