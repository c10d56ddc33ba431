"""job.py STEPS LAG: the GPU's work lags the host by that many steps.

Step n sets n + 1 kB, which names it in a recording.
"""

import ctypes
import sys
import time
from pathlib import Path

import torch
from cuda.bindings import driver

driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
module = driver.cuModuleLoadData(Path("spin.ptx").read_bytes() + b"\0")[1]
kernel = driver.cuModuleGetFunction(module, b"spin")[1]
memory = driver.cuMemAlloc(1 << 24)[1]
events = [driver.cuEventCreate(0)[1] for _ in range(int(sys.argv[2]) + 1)]
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)

for step in map(int, torch.utils.data.DataLoader(range(int(sys.argv[1])))):
    driver.cuMemsetD8Async(memory, 0, 1000 * (step + 1), 0)
    for _ in range(4):
        driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, ((20_000_000,), (ctypes.c_uint64,)), 0)
    driver.cuEventRecord(events[step % len(events)], 0)
    driver.cuEventSynchronize(events[(step + 1) % len(events)])
    time.sleep(0.001)
    optimizer.step()
driver.cuCtxSynchronize()
Path("finished").touch()
