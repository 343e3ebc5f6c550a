"""QuantizedTensor: packed codes, their scales and their outliers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Union

from paddle_fp4.core.formats import check_choice
from paddle_fp4.core.protocols import FLOAT_DTYPES, ITEM_BYTES, Array, Ops

# The `expand` op's inputs, in its order. include/kernels.h gives their layout.
BUFFERS = ("codes", "scales", "tensor_scale", "outlier_index", "outlier_value", "bounds", "folded_scales")


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """The result of `quantize`. Its buffers describe a matrix: all leading axes are folded into rows."""

    format: str
    granularity: str
    shape: list[int]
    dtype: str  # of the tensor that it came from
    buffers: Mapping[str, Array] = field(repr=False)
    ops: Ops = field(repr=False)
    transposed: bool = False  # the buffers hold the transpose of `shape`

    @property
    def codes(self) -> Array:
        codes = self.buffers["codes"]
        return codes if self.transposed else codes.reshape([*self.shape[:-1], codes.shape[-1]])

    @property
    def scales(self) -> Array:
        """One float32 for each group, or uint8 [rows, blocks] for the block formats."""
        return self.buffers["scales"]

    @property
    def tensor_scale(self) -> Array | None:
        return self.buffers.get("tensor_scale")

    @property
    def nbytes(self) -> int:
        return sum(nbytes(self.ops, buffer) for buffer in self.buffers.values())

    def dequantize(self, dtype: Any = None) -> Array:
        """Return the values, in `dtype` or else the dtype that they came from."""
        name = self.dtype if dtype is None else dtype_name(dtype)
        check_choice("dtype", name, FLOAT_DTYPES)
        return self.expand("values", dtype=name).reshape(self.shape)

    @property
    def stored_shape(self) -> tuple[int, int]:
        rows, cols = math.prod(self.shape[:-1]), self.shape[-1]
        return (cols, rows) if self.transposed else (rows, cols)

    def expand(self, expansion: str, transpose: bool = False, dtype: str | None = None) -> Array:
        return self.ops.run(
            "expand",
            self.buffers,
            format=self.format,
            granularity=self.granularity,
            cols=self.stored_shape[1],
            expansion=expansion,
            transpose=transpose != self.transposed,
            dtype=dtype,
        )["out"]

    def row_buffers(self) -> dict[str, Array]:
        """Return the buffers that have one entry for each row: what a gather moves."""
        if self.transposed or self.granularity in ("channel", "tile"):
            raise ValueError(
                f"A tensor quantized by {self.granularity} has scales that span its rows, so it can't be "
                "gathered packed. Quantize it by token, by tensor or in blocks."
            )
        if self.granularity == "tensor":
            if "bounds" in self.buffers:
                raise ValueError(
                    "A tensor whose outliers were chosen over all its rows can't be gathered packed. "
                    "Quantize it by token, or pass compensate=False."
                )
            return {"codes": self.buffers["codes"]}
        # A tensor scale is [1], or [rows, 1] where each row has its own.
        return {name: b for name, b in self.buffers.items() if name != "tensor_scale" or len(b.shape) == 2}

    def with_row_buffers(self, buffers: Mapping[str, Array]) -> QuantizedTensor:
        """Return the matrix made of other rows of the same kind."""
        shape = [buffers["codes"].shape[0], self.shape[-1]]
        return replace(self, shape=shape, buffers={**self.buffers, **buffers})


Matrix = Union[Array, QuantizedTensor]  # noqa: UP007  (`Any | X` fails on Python 3.10)


def dtype_name(dtype: Any) -> str:
    """Name a dtype given as a string, or as Paddle's, NumPy's or another framework's object."""
    return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].lower()


def nbytes(ops: Ops, x: Matrix) -> int:
    return x.nbytes if isinstance(x, QuantizedTensor) else math.prod(x.shape) * ITEM_BYTES[ops.dtype(x)]


def as_matrix(x: Matrix) -> Matrix:
    """Fold the leading axes into rows."""
    if len(x.shape) == 2:
        return x
    shape = [math.prod(x.shape[:-1]), x.shape[-1]]
    return replace(x, shape=shape) if isinstance(x, QuantizedTensor) else x.reshape(shape)
