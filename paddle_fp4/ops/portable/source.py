"""Reads an op's input through its transform: an activation, its derivative, or the Hadamard rotation."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import paddle
from paddle import Tensor
from paddle.nn.functional import gelu

from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.ops.portable.constants import cached_per_device
from paddle_fp4.ops.portable.numbers import largest_magnitude, narrow, pad
from paddle_fp4.ops.portable.pieces import Span, columns_of, rows_of, spans
from paddle_fp4.paddle_api.kernels import gelu_grad, swiglu, swiglu_grad

Reader = Callable[[Span, Span], Tensor]  # takes a piece's rows and its columns


class LazyMatrix(NamedTuple):
    """A matrix that is computed a piece at a time."""

    read: Reader  # gives float32
    read_in_dtype: Reader  # gives `dtype`, except that the Hadamard transform is not rounded
    shape: list[int]
    dtype: str
    on_cpu: bool

    def row_spans(self) -> list[Span]:
        rows, cols = self.shape
        return spans(rows, cols)

    def column_spans(self) -> list[Span]:
        rows, cols = self.shape
        return spans(cols, rows)

    def mapped(self, function: Callable[[Tensor, Span, Span], Tensor]) -> LazyMatrix:
        """Return the matrix whose pieces are `function(piece, rows, cols)`."""
        read = self.read
        return self._replace(read=lru_cache(1)(lambda rows, cols: function(read(rows, cols), rows, cols)))

    def amax(self, axis: int | None) -> Tensor:
        """Return the amax of the whole matrix, or with `axis=0` of each column, as a row."""
        parts = [largest_magnitude(self.read(rows, None), axis, keepdim=True) for rows in self.row_spans()]
        return parts[0] if len(parts) == 1 else largest_magnitude(paddle.concat(parts), 0, keepdim=True)


def read_source(
    x: Tensor,
    saved: Tensor | None = None,
    up: Tensor | None = None,
    factors: Tensor | None = None,
    transform: str = "none",
    signs: int = 0,
) -> LazyMatrix:
    """Return the transformed input. The activations are Paddle's own ops."""
    x = x.detach()
    dtype = dtype_name(x.dtype)
    on_cpu = x.place.is_cpu_place()

    def read_in_dtype(rows: Span, cols: Span) -> Tensor:
        if transform == "none":
            return columns_of(rows_of(x, rows), cols)
        if transform == "hadamard":
            piece = columns_of(rows_of(x, rows), cols).astype("float32").contiguous()
            if factors is not None:
                # The last span reaches into the transform's padding.
                unpadded = None if cols is None else range(cols.start, cols.start + piece.shape[1])
                piece = piece * rows_of(factors, unpadded)
            return _hadamard(piece, signs)
        # The CPU has no 16-bit arithmetic.
        compute_dtype = "float32" if on_cpu else dtype

        def take(matrix: Tensor | None, span: Span) -> Tensor | None:
            return None if matrix is None else columns_of(rows_of(matrix, rows), span).astype(compute_dtype)

        return narrow(_activation(transform, x, saved, up, cols, take), dtype)

    # A matrix of one piece is read once, however many passes an op makes over it.
    read = lru_cache(1)(lambda rows, cols: read_in_dtype(rows, cols).astype("float32").contiguous())
    return LazyMatrix(read, read_in_dtype, Source(x, transform, saved, up).shape, dtype, on_cpu)


def _activation(
    transform: str,
    x: Tensor,
    saved: Tensor | None,
    up: Tensor | None,
    cols: Span,
    take: Callable[[Tensor | None, Span], Tensor | None],
) -> Tensor:
    """Return some columns of an activation or of its gradient. `take` reads a matrix in the piece's rows."""

    def gate_and_up(hidden: Tensor, span: range) -> tuple[Tensor | None, Tensor | None]:
        half = hidden.shape[1] // 2
        return take(hidden, span), take(hidden, range(half + span.start, half + span.stop))

    if transform == "gelu":
        return gelu(take(x, cols), approximate=True)
    if transform == "gelu_backward":
        return gelu_grad(take(saved, cols), take(x, cols), True)
    if transform == "swiglu":
        if cols is not None and up is None:
            return swiglu(*gate_and_up(x, cols))
        return swiglu(take(x, cols), take(up, cols))
    if transform == "up_backward":
        return swiglu(take(saved, cols), take(x, cols))
    if transform == "gate_backward" or cols is None:
        gradient, _ = swiglu_grad(take(saved, cols), take(up, cols), take(x, cols))
        return gradient
    # Some columns of swiglu_backward, which may lie in the gate's half, in the up half, or in both.
    half = x.shape[1]
    parts = []
    if in_gate := range(cols.start, min(cols.stop, half)):
        gate_gradient, _ = swiglu_grad(*gate_and_up(saved, in_gate), take(x, in_gate))
        parts.append(gate_gradient)
    if in_up := range(max(cols.start - half, 0), min(cols.stop - half, half)):
        _, up_gradient = swiglu_grad(*gate_and_up(saved, in_up), take(x, in_up))
        parts.append(up_gradient)
    return paddle.concat(parts, 1)


@cached_per_device
def _hadamard_factors(signs: int) -> Tensor:
    return paddle.to_tensor([-0.25 if signs >> i & 1 else 0.25 for i in range(16)], "float32")


def _hadamard(values: Tensor, signs: int) -> Tensor:
    values = pad(values, 16)
    if 0 in values.shape:
        return values
    return butterflies(values.reshape([-1, 16]) * _hadamard_factors(signs)).reshape(values.shape)


def butterflies(values: Tensor) -> Tensor:
    """Return the unnormalised Hadamard transform of each 16 values, added in the kernels' order."""
    blocks = values
    for stride in (1, 2, 4, 8):
        pairs = blocks.reshape([-1, 2 * stride])
        first = columns_of(pairs, range(stride))
        second = columns_of(pairs, range(stride, 2 * stride))
        blocks = paddle.concat([first + second, first - second], 1)
    return blocks.reshape(values.shape)
