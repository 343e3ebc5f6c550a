"""QuantizedTensor: packed codes, their scales and their outliers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Union

from paddle_fp4.config.errors import check_choice
from paddle_fp4.core.protocols import FLOAT_DTYPES, ITEM_BYTES, Array, Ops

# The `expand` op's inputs, in its order. include/kernels.h gives their layout. "records" holds, row by
# row, all those that have an entry for each row.
BUFFERS = (
    "codes",
    "scales",
    "tensor_scale",
    "outlier_index",
    "outlier_value",
    "bounds",
    "folded_scales",
    "records",
)
# The operands that a quantizer made, by whether they are transposed, each as the outputs of `expand`.
Expansions = Mapping[bool, Mapping[str, Array]]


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
    capacity: int = 0  # outlier slots in each group
    # Stands for the values in the framework's graph, so that their gradient can reach what they came from.
    link: Array | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is outside the graph."""
        return {name: value for name, value in vars(self).items() if name != "link"}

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
        values = self.expand("values", dtype=name)
        return values if len(self.shape) == 2 else values.reshape(self.shape)

    @property
    def layout(self) -> dict[str, Any]:
        """The options by which an op reads the buffers."""
        cols = self.shape[0 if self.transposed else -1]
        outliers = (
            {"capacity": self.capacity, "outlier_dtype": self.dtype} if "records" in self.buffers else {}
        )
        return {"format": self.format, "granularity": self.granularity, "cols": cols, **outliers}

    def expand(self, expansion: str, transpose: bool = False, dtype: str | None = None) -> Array:
        return self.run_expand(expansion=expansion, transpose=transpose != self.transposed, dtype=dtype)[
            "out"
        ]

    def run_expand(self, **options: object) -> dict[str, Array]:
        return self.ops.run("expand", self.buffers, **self.layout, **options)

    @property
    def message_name(self) -> str:
        """Name the one buffer that a gather moves."""
        if "records" not in self.buffers and self.granularity != "tensor":
            raise ValueError("A matrix whose rows have scales of their own must be joined to be gathered.")
        return "records" if "records" in self.buffers else "codes"


Matrix = Union[Array, QuantizedTensor]  # noqa: UP007  (`Any | X` fails on Python 3.10)


@cache
def dtype_name(dtype: Any) -> str:
    """Name a dtype given as a string, or as Paddle's, NumPy's or another framework's object."""
    return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].lower()


def nbytes(ops: Ops, x: Matrix) -> int:
    return x.nbytes if isinstance(x, QuantizedTensor) else math.prod(x.shape) * ITEM_BYTES[ops.dtype(x)]


def message_of(x: Matrix) -> Array:
    """Return the array whose rows are those of `x`."""
    return x.buffers[x.message_name] if isinstance(x, QuantizedTensor) else x


def with_message(x: Matrix, message: Array) -> Matrix:
    """Return the matrix made of other rows of the same kind."""
    if not isinstance(x, QuantizedTensor):
        return message
    buffers = {**x.buffers, x.message_name: message}
    return replace(x, shape=[message.shape[0], x.shape[-1]], buffers=buffers, link=None)


def as_matrix(x: Matrix) -> Matrix:
    """Fold the leading axes into rows."""
    if len(x.shape) == 2:
        return x
    shape = [math.prod(x.shape[:-1]), x.shape[-1]]
    return replace(x, shape=shape) if isinstance(x, QuantizedTensor) else x.reshape(shape)
