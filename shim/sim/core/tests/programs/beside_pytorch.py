"""Imports PyTorch, with NVIDIA's runtime and CUPTI, after the stand-ins are loaded and in use."""

import ctypes
import os

driver = ctypes.CDLL("libcuda.so.1")
cupti = ctypes.CDLL(os.path.join(os.environ["LD_LIBRARY_PATH"], "libcupti.so.13"))
assert driver.cuInit(0) == 0
assert cupti.cuptiActivityEnable(10) == 0

import torch  # noqa: E402

assert not torch.cuda.is_available()
weight = torch.ones(3, requires_grad=True)
with torch.profiler.profile():
    (weight * 2).sum().backward()
assert weight.grad.tolist() == [2, 2, 2]
assert driver.cuInit(0) == 0
