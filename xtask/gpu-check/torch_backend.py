"""The jobs' GPU work in PyTorch, as on a real GPU."""

from __future__ import annotations

from typing import Callable

import torch
from backend import BATCH_SHAPE, digest
from runner import NotRun


class TorchModel:
    def __init__(self, device: torch.device, width: int, layers: int, repeats: int) -> None:
        self._device, self._width, self._repeats = device, width, repeats
        # Without biases no gradient is a reduction, whose order a compiler may choose by timing.
        pairs = [(torch.nn.Linear(width, width, bias=False), torch.nn.Tanh()) for _ in range(layers)]
        blocks = [block for pair in pairs for block in pair]
        self._network = torch.nn.Sequential(*blocks).to(device)
        self.forward: Callable[[torch.Tensor], torch.Tensor] = self._network
        self.optimizer: torch.optim.Optimizer = torch.optim.SGD(self._network.parameters(), lr=0.01)

    def forward_and_backward(self, batch: torch.Tensor) -> None:
        rows = batch.to(self._device, non_blocking=True).view(-1, self._width)[: self._width]
        torch.autograd.backward(self.forward(rows.repeat(self._repeats, 1)).square().mean())

    def digest(self) -> str:
        return digest(*self._network.parameters())


class TorchBackend:
    """On the CPU it serves only to test these jobs."""

    def __init__(self, kind: str) -> None:
        self._on_gpu = kind == "cuda"
        if self._on_gpu and not torch.cuda.is_available():
            raise NotRun(f"PyTorch {torch.__version__} finds no GPU")
        self.device = torch.device(kind)
        self.name: str = torch.cuda.get_device_name() if self._on_gpu else "CPU"
        torch.backends.cudnn.benchmark = False
        torch.backends.cudnn.deterministic = True

    def pinned(self, batch: torch.Tensor) -> torch.Tensor:
        return batch.pin_memory() if self._on_gpu else batch

    def model(self, compute_bound: bool) -> TorchModel:
        if not compute_bound:
            return TorchModel(self.device, width=32, layers=48, repeats=1)
        if not self._on_gpu:
            return TorchModel(self.device, width=64, layers=2, repeats=2)
        # About 1.1 TFLOP a step in FP32, in under 2 GB: some 25 ms on an H100.
        return TorchModel(self.device, width=BATCH_SHAPE[1], layers=6, repeats=32)

    def capture(self, kernels: int) -> tuple[Callable[[], None], Callable[[], str]]:
        counters = torch.zeros(1 << 22, device=self.device)
        # The first launch loads the kernel, which capture does not allow everywhere.
        counters.add_(1)
        self.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(kernels):
                counters.add_(1)
        return graph.replay, lambda: digest(counters)

    def synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0] if self._on_gpu else 0
