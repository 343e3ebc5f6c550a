"""The native ops on torch's buffers, for hosts that have a GPU and no Paddle."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from harness.buffer_ops import BufferOps
from paddle_fp4.core.devices import load_cpu, load_cuda
from paddle_fp4.core.protocols import Array


class TorchOps(BufferOps):
    def __init__(self, device: str = "cuda") -> None:
        super().__init__(device)
        self.description = load_cuda() if device == "cuda" else load_cpu()

    def dtype(self, array: Array) -> str:
        return str(array.dtype).removeprefix("torch.")

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def address(self, array: Array) -> int:
        return array.data_ptr()

    def stream(self) -> int:
        return torch.cuda.current_stream().cuda_stream if self.device == "cuda" else 0
