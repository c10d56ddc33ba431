"""A loop with no optimizer, loader or range, as JAX's is. Step n sets n + 1 kB, which names it."""

import ctypes
import sys
from pathlib import Path

from cuda.bindings import driver

driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
module = driver.cuModuleLoadData(Path("spin.ptx").read_bytes() + b"\0")[1]
kernel = driver.cuModuleGetFunction(module, b"spin")[1]
memory = driver.cuMemAlloc(1 << 24)[1]

for step in range(int(sys.argv[1])):
    driver.cuMemsetD8Async(memory, 0, 1000 * (step + 1), 0)
    for _ in range(4):
        driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, ((5_000_000,), (ctypes.c_uint64,)), 0)
    driver.cuCtxSynchronize()
Path("finished").touch()
