"""What the jobs need of a GPU, so that a rehearsal runs the same jobs."""

from __future__ import annotations

import ctypes
import hashlib
from typing import Callable, Protocol

import torch

BATCH_SHAPE = (1024, 1024)


class Model(Protocol):
    optimizer: torch.optim.Optimizer

    def forward_and_backward(self, batch: torch.Tensor) -> None: ...

    def digest(self) -> str:
        """Of what it has learnt."""


class Backend(Protocol):
    name: str

    def pinned(self, batch: torch.Tensor) -> torch.Tensor: ...

    def model(self, compute_bound: bool) -> Model:
        """One that keeps the GPU busy with large kernels, or one of hundreds of tiny ones."""

    def capture(self, kernels: int) -> tuple[Callable[[], None], Callable[[], str]]:
        """Makes a graph. Gives a function that replays it, and one for a digest of its output."""

    def synchronize(self) -> None: ...

    def free_bytes(self) -> int: ...


def digest(*tensors: torch.Tensor) -> str:
    """It launches no kernel and needs no NumPy."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        raw = tensor.detach().cpu().contiguous()
        hashed.update(ctypes.string_at(raw.data_ptr(), raw.numel() * raw.element_size()))
    return hashed.hexdigest()[:16]
