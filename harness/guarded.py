"""Catches kernels that leave their buffers: each buffer starts as garbage, between two checked margins."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

import numpy as np

from harness.buffer_ops import BufferOps
from harness.numpy_ops import numpy_dtype
from paddle_fp4.core.protocols import Array

# Under AddressSanitizer or compute-sanitizer, margins and fills would hide what those look for.
SANITIZED = os.environ.get("SANITIZED") == "1"
MARGIN = 0 if SANITIZED else 256
# A huge value in each float type, so that a stray read shows too.
GARBAGE = 0x7B


class GuardedOps(BufferOps):
    misaligned = False  # start inputs and outputs one element past an aligned address
    has_fp8_sums = False  # FP8 products are added with less than fp32's precision

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.margins: list[Array] = []

    def new_bytes(self, count: int) -> Array:
        raise NotImplementedError

    def view(self, array: Array, dtype: str) -> Array:
        raise NotImplementedError

    def to_device(self, array: np.ndarray) -> Array:
        raise NotImplementedError

    def download(self, array: Array) -> np.ndarray:
        raise NotImplementedError

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        item = numpy_dtype(dtype).itemsize
        is_scratch = dtype == "uint8" and len(shape) == 1
        start = MARGIN + item * (self.misaligned and not is_scratch)
        end = start + item * math.prod(shape)
        allocation = self.new_bytes(end + MARGIN)
        if not SANITIZED:
            allocation[:] = GARBAGE
            self.margins += [allocation[:start], allocation[end:]]
        return self.view(allocation[start:end], dtype).reshape(shape)

    def upload(self, array: np.ndarray) -> Array:
        placed = self.empty(list(array.shape), array.dtype.name)
        if array.size:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            self.view(placed.reshape(-1), "uint8")[:] = self.to_device(data)
        return placed

    def check_margins(self) -> None:
        margins, self.margins = self.margins, []
        assert all(bool((margin == GARBAGE).all()) for margin in margins), "a kernel wrote outside a buffer"


def guarded_torch_ops(device: str) -> GuardedOps:
    import torch

    from harness.torch_ops import TorchOps

    class GuardedTorchOps(GuardedOps, TorchOps):
        def new_bytes(self, count: int) -> Array:
            return torch.empty(count, dtype=torch.uint8, device=device)

        def view(self, array: Array, dtype: str) -> Array:
            wanted = getattr(torch, dtype)
            return array.view(wanted) if array.numel() else array.to(wanted)

        def to_device(self, array: np.ndarray) -> Array:
            return torch.tensor(array, device=device)

        def download(self, array: Array) -> np.ndarray:
            data = self.view(array.reshape(-1), "uint8").cpu().numpy()
            return np.frombuffer(data.tobytes(), numpy_dtype(self.dtype(array))).reshape(array.shape)

    ops = GuardedTorchOps(device)
    ops.has_fp8_sums = "FP8 GEMM" in ops.description
    return ops
