"""Trains in a Jupyter kernel, thinks, and trains again. Prints its steps and how long it thought."""

import json
import time

from jupyter_client import KernelManager

STEPS = 15
SET_UP = """
import time, torch
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.01)
"""
TRAIN = f"""
for _ in range({STEPS}):
    time.sleep(0.04)
    weight.sum().backward()
    optimizer.step()
"""

kernel = KernelManager(transport="ipc")
kernel.start_kernel()
client = kernel.client()
client.start_channels()
client.wait_for_ready()
client.execute_interactive(SET_UP + TRAIN)
start = time.monotonic_ns()
time.sleep(3)
thinking = time.monotonic_ns() - start
client.execute_interactive(TRAIN)
kernel.shutdown_kernel(now=True)
print(json.dumps({"steps": 2 * STEPS, "thinking_ns": thinking}))
