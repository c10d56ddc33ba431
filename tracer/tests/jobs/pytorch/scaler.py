"""A GradScaler that finds infinite gradients in some steps and skips the optimizer."""

import json

import torch
from torch.utils.data import DataLoader

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu")
steps = 0
for batch in DataLoader(torch.randn(20, 4), batch_size=2):
    optimizer.zero_grad()
    scaler.scale(model(batch).sum() * (float("inf") if steps in (0, 4, 5, 9) else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    steps += 1
assert scaler.get_scale() == 2**16 / 2**4
print(json.dumps({"steps": steps, "evaluations": 0}))
