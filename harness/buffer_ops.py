"""The native ops on any framework's buffers."""

from __future__ import annotations

from collections.abc import Sequence

from paddle_fp4.core.library import NativeRunner
from paddle_fp4.core.protocols import Array


class BufferOps(NativeRunner):
    """A subclass supplies the methods through which native code allocates and reads its tensors."""

    def __init__(self, device: str) -> None:
        super().__init__(device, self)

    def dtype(self, array: Array) -> str:
        raise NotImplementedError

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        raise NotImplementedError

    def address(self, array: Array) -> int:
        raise NotImplementedError

    def is_dense(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous if hasattr(array, "flags") else array.is_contiguous())

    def stream(self) -> int:
        return 0
