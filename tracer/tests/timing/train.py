"""PyTorch's loader and optimizer, with each step's device work queued through cuda-bindings.

Arguments: the loader's stall in seconds, and "wait" or "ahead" for whether the host waits for each step.
"""

import ctypes
import sys
import time

import torch
from cuda.bindings import driver

STEPS = 12
MS = 1_000_000
BATCH_BYTES = 64 << 20
PTX = b""".version 6.0
.entry gemm(.param .u64 nanoseconds) {}
.entry ncclDevKernel_AllReduce_Sum_f32_RING_LL(.param .u64 nanoseconds) {}
"""


def checked(result):
    assert result[0] == driver.CUresult.CUDA_SUCCESS, result[0]
    return result[-1]


class Stalling(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        time.sleep(float(sys.argv[1]))
        return torch.ones(4)


def launch(function, stream, nanoseconds):
    arguments = ((nanoseconds,), (ctypes.c_uint64,))
    checked(driver.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0))


checked(driver.cuInit(0))
checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(0))))
module = checked(driver.cuModuleLoadData(PTX))
gemm = checked(driver.cuModuleGetFunction(module, b"gemm"))
all_reduce = checked(driver.cuModuleGetFunction(module, b"ncclDevKernel_AllReduce_Sum_f32_RING_LL"))
stream = checked(driver.cuStreamCreate(1))
on_host = checked(driver.cuMemAllocHost(BATCH_BYTES))
on_device = checked(driver.cuMemAlloc(BATCH_BYTES))

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(Stalling()):
    checked(driver.cuMemcpyHtoDAsync(on_device, on_host, BATCH_BYTES, stream))
    for _ in range(10):
        launch(gemm, stream, 15 * MS)
    launch(all_reduce, stream, 20 * MS)
    model(batch).sum().backward()
    if sys.argv[2] == "wait":
        checked(driver.cuStreamSynchronize(stream))
    optimizer.step()
checked(driver.cuStreamSynchronize(stream))
