"""The native ops on NumPy arrays, with no Paddle."""

import ml_dtypes
import numpy as np

from paddle_fp4.core.devices import load_cpu
from paddle_fp4.core.library import BufferOps


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class NumpyOps(BufferOps):
    def __init__(self, device="cpu"):
        super().__init__(device)
        load_cpu()

    def dtype(self, array):
        return array.dtype.name

    def empty(self, shape, dtype):
        # Garbage, so that a kernel which leaves part of an output unwritten is caught.
        array = np.empty(shape, numpy_dtype(dtype))
        array.reshape(-1).view(np.uint8).fill(0xA5)
        return array

    def address(self, array):
        return array.ctypes.data
