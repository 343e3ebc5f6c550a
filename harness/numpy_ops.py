"""The native ops on NumPy arrays, with no Paddle."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from harness.buffer_ops import BufferOps
from paddle_fp4.core.devices import load_cpu
from paddle_fp4.core.protocols import Array


def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class NumpyOps(BufferOps):
    def __init__(self, device: str = "cpu") -> None:
        super().__init__(device)
        load_cpu()

    def dtype(self, array: Array) -> str:
        return array.dtype.name

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        # Garbage, so that a kernel which leaves part of an output unwritten is caught.
        array = np.empty(shape, numpy_dtype(dtype))
        array.reshape(-1).view(np.uint8).fill(0xA5)
        return array

    def address(self, array: Array) -> int:
        return array.ctypes.data
