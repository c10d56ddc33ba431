"""The jobs' GPU work through cuda-bindings, for the simulator, on which PyTorch sees no GPU."""

from __future__ import annotations

import ctypes
import importlib
from typing import Any, Callable

import torch
from backend import BATCH_SHAPE, digest

# It has no types that mypy can read.
cu: Any = importlib.import_module("cuda.bindings.driver")

PTX = b".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry spin(.param .u64 ns) { ret; }\n\0"


def checked(returned: tuple[Any, ...]) -> Any:
    if returned[0] != cu.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the driver failed with {returned[0]!r}")
    return returned[-1]


class SimulatedBackend:
    def __init__(self) -> None:
        checked(cu.cuInit(0))
        device = checked(cu.cuDeviceGet(0))
        checked(cu.cuCtxSetCurrent(checked(cu.cuDevicePrimaryCtxRetain(device))))
        self.name: str = checked(cu.cuDeviceGetName(64, device)).split(b"\0")[0].decode()
        self._stream = checked(cu.cuStreamCreate(0))
        self._kernel = checked(cu.cuModuleGetFunction(checked(cu.cuModuleLoadData(PTX)), b"spin"))
        self._memory = checked(cu.cuMemAlloc(torch.empty(BATCH_SHAPE).nbytes))
        self._pinned: list[torch.Tensor] = []

    def pinned(self, batch: torch.Tensor) -> torch.Tensor:
        checked(cu.cuMemHostRegister(batch.data_ptr(), batch.nbytes, 0))
        self._pinned.append(batch)
        return batch

    def launch(self, kernels: int, nanoseconds: int) -> None:
        arguments = ((nanoseconds,), (ctypes.c_uint64,))
        for _ in range(kernels):
            checked(cu.cuLaunchKernel(self._kernel, 132, 1, 1, 256, 1, 1, 0, self._stream, arguments, 0))

    def upload(self, batch: torch.Tensor) -> None:
        checked(cu.cuMemcpyHtoDAsync(self._memory, batch.data_ptr(), batch.nbytes, self._stream))

    def digest(self) -> str:
        """Of the last batch, read back from the device."""
        copy = torch.empty(BATCH_SHAPE)
        checked(cu.cuMemcpyDtoH(copy.data_ptr(), self._memory, copy.nbytes))
        return digest(copy)

    def model(self, compute_bound: bool) -> SimulatedModel:
        return SimulatedModel(self, *((20, 1_000_000) if compute_bound else (400, 1_000)))

    def capture(self, kernels: int) -> tuple[Callable[[], None], Callable[[], str]]:
        checked(cu.cuStreamBeginCapture(self._stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
        checked(cu.cuMemsetD8Async(self._memory, 7, 1024, self._stream))
        self.launch(kernels, 20_000)
        graph = checked(cu.cuGraphInstantiate(checked(cu.cuStreamEndCapture(self._stream)), 0))
        return lambda: checked(cu.cuGraphLaunch(graph, self._stream)), self.digest

    def synchronize(self) -> None:
        checked(cu.cuCtxSynchronize())

    def free_bytes(self) -> int:
        return int(cu.cuMemGetInfo()[1])


class SimulatedModel:
    def __init__(self, backend: SimulatedBackend, kernels: int, nanoseconds: int) -> None:
        self._backend, self._kernels, self._nanoseconds = backend, kernels, nanoseconds
        self.optimizer: torch.optim.Optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.01)

    def forward_and_backward(self, batch: torch.Tensor) -> None:
        self._backend.upload(batch)
        self._backend.launch(self._kernels, self._nanoseconds)

    def digest(self) -> str:
        return self._backend.digest()
