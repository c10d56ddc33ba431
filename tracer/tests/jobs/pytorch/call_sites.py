"""Two functions launch the same kernel equally often, for 3 ms and for 1 ms."""

import ctypes
from pathlib import Path

import torch
from cuda.bindings import driver


def checked(result):
    assert result[0] == driver.CUresult.CUDA_SUCCESS, result
    return result[-1]


checked(driver.cuInit(0))
checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(0))))
module = checked(driver.cuModuleLoadData(Path(__file__).with_name("spin.ptx").read_bytes() + b"\0"))
kernel = checked(driver.cuModuleGetFunction(module, b"spin"))


def launch(nanoseconds):
    checked(driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, ((nanoseconds,), (ctypes.c_uint64,)), 0))


def attention():
    launch(3_000_000)


def projection():
    launch(1_000_000)


optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
for _ in range(20):
    for _ in range(5):
        attention()
        projection()
    checked(driver.cuCtxSynchronize())
    optimizer.step()
