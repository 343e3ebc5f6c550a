"""QuantizedTensor: packed codes, their scales and their outliers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Union

from paddle_fp4.config.errors import check_choice
from paddle_fp4.core.protocols import FLOAT_DTYPES, ITEM_BYTES, Array, Ops

# The `expand` op's inputs, in its order. include/kernels.h gives their layout. A tensor may have
# "records" in place of the others: each of its rows holds that row's codes, scales and outliers.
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
# The GEMM operands that `quantize` wrote, each as the outputs of `expand`. The key is True for the transpose.
Expansions = Mapping[bool, Mapping[str, Array]]


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A tensor in 4 or 8 bits: packed codes, scales and any outliers. `quantize` makes one.

    Its buffers describe a matrix, with all leading axes folded into rows.

    Attributes:
        format: The format of the codes, such as "e2m1".
        granularity: What shares a scale: "token", "channel", "tensor", "block" or "tile".
        shape: The shape of the tensor that was quantized.
        dtype: The name of that tensor's dtype.
        buffers: The tensors that hold the data, by name. `codes` and `scales` give the usual two.
        ops: The kernels that read the buffers.
        transposed: Whether the buffers hold the transpose of `shape`.
        capacity: The number of outliers that are kept for each scale.
        link: Stands for the values in the autograd graph, so that a gradient can reach the original tensor.

    Example:
        >>> packed = fp4.quantize(paddle.ones([4, 64]))
        >>> packed.format, packed.shape, list(packed.codes.shape)
        ('e2m1', [4, 64], [4, 32])
    """

    format: str
    granularity: str
    shape: list[int]
    dtype: str
    buffers: Mapping[str, Array] = field(repr=False)
    ops: Ops = field(repr=False)
    transposed: bool = False
    capacity: int = 0
    link: Array | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out `link`: a copy is not part of the autograd graph."""
        return {name: value for name, value in vars(self).items() if name != "link"}

    @property
    def codes(self) -> Array:
        """The codes as uint8. A byte holds two 4-bit codes."""
        codes = self.buffers["codes"]
        return codes if self.transposed else codes.reshape([*self.shape[:-1], codes.shape[-1]])

    @property
    def scales(self) -> Array:
        """One float32 for each group, or uint8 [rows, blocks] for the block formats."""
        return self.buffers["scales"]

    @property
    def tensor_scale(self) -> Array | None:
        """nvfp4's float32 scale of the whole tensor, which multiplies its block scales."""
        return self.buffers.get("tensor_scale")

    @property
    def nbytes(self) -> int:
        """The size of all the buffers."""
        return sum(nbytes(self.ops, buffer) for buffer in self.buffers.values())

    def dequantize(self, dtype: Any = None) -> Array:
        """Unpack the values.

        Args:
            dtype: float32, bfloat16 or float16. None means the dtype of the tensor that was quantized.

        Returns:
            A tensor of `shape`.

        Example:
            >>> fp4.quantize(paddle.to_tensor([[6.0, 2.9, -1.0, 0.1]])).dequantize().tolist()
            [[6.0, 3.0, -1.0, 0.0]]
        """
        name = self.dtype if dtype is None else dtype_name(dtype)
        check_choice("dtype", name, FLOAT_DTYPES)
        values = self.expand("values", dtype=name)
        return values if len(self.shape) == 2 else values.reshape(self.shape)

    @property
    def layout(self) -> dict[str, Any]:
        """The options by which an op reads the buffers."""
        cols = self.shape[0 if self.transposed else -1]
        options = {"format": self.format, "granularity": self.granularity, "cols": cols}
        if "records" in self.buffers:
            options |= {"capacity": self.capacity, "outlier_dtype": self.dtype}
        return options

    def expand(self, expansion: str, transpose: bool = False, dtype: str | None = None) -> Array:
        out = self.run_expand(expansion=expansion, transpose=transpose != self.transposed, dtype=dtype)
        return out["out"]

    def run_expand(self, **options: object) -> dict[str, Array]:
        return self.ops.run("expand", self.buffers, **self.layout, **options)

    @property
    def message_name(self) -> str:
        """The name of the one buffer that an all-gather sends."""
        if "records" not in self.buffers and self.granularity != "tensor":
            raise ValueError("A matrix whose rows have scales of their own can be gathered only as records.")
        return "records" if "records" in self.buffers else "codes"


Matrix = Union[Array, QuantizedTensor]  # noqa: UP007  (`Any | X` fails on Python 3.10)


@cache
def dtype_name(dtype: Any) -> str:
    """Name a dtype given as a string, or as Paddle's, NumPy's or another framework's object."""
    return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].lower()


def nbytes(ops: Ops, x: Matrix) -> int:
    return x.nbytes if isinstance(x, QuantizedTensor) else math.prod(x.shape) * ITEM_BYTES[ops.dtype(x)]


def message_of(x: Matrix) -> Array:
    """Return the one tensor that an all-gather of `x` sends. It has a row for each row of `x`."""
    return x.buffers[x.message_name] if isinstance(x, QuantizedTensor) else x


def with_message(x: Matrix, message: Array) -> Matrix:
    """Return a matrix like `x`, with the rows in `message`, such as an all-gather's result."""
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
