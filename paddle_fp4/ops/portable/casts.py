"""The ops amax, evaluate, balance and cast_transpose."""

from __future__ import annotations

from functools import reduce

import paddle
from paddle import Tensor

from paddle_fp4.ops.portable import numbers, operands, scales
from paddle_fp4.ops.portable.constants import f32, i32
from paddle_fp4.ops.portable.pieces import Span, concat_pieces, rows_of
from paddle_fp4.ops.portable.source import LazyMatrix


def amax(source: LazyMatrix, finite_only: bool = False) -> dict[str, Tensor]:
    if finite_only:
        source = source.mapped(lambda x, *_: paddle.where(numbers.is_finite(x.abs()), x, f32(0)))
    # A NaN loses its sign here, so that it wins an integer maximum.
    return {"amax": numbers.to_bits(source.amax(None).abs().reshape([1]))}


def evaluate(
    source: LazyMatrix,
    values: bool = True,
    transpose: bool = False,
    dtype: str | None = None,
    sums: bool = False,
    amaxes: bool = False,
) -> dict[str, Tensor]:
    """Return the transformed input, and as asked its columns' sums and its rows' amaxes."""
    out = {}
    dtype = dtype or source.dtype
    if sums:
        sums_of_pieces = (source.read(rows, None).sum(0) for rows in source.row_spans())
        out["column_sums"] = reduce(paddle.add, sums_of_pieces)
    if amaxes:
        out["row_amaxes"] = concat_pieces(
            lambda rows: numbers.amax_bits(source.read(rows, None), 1), source.row_spans()
        )
    if values and transpose:
        out["out"] = concat_pieces(
            lambda cols: numbers.narrow(source.read_in_dtype(None, cols).T, dtype), source.column_spans()
        )
    elif values:
        # On a device this is one of Paddle's ops, in the tensor's own dtype.
        parts = source.row_spans() if source.on_cpu else [None]
        out["out"] = concat_pieces(
            lambda rows: numbers.narrow(source.read_in_dtype(rows, None), dtype), parts
        )
    return out


def balance(input_amaxes: Tensor, gradient_amaxes: Tensor) -> dict[str, Tensor]:
    """Return factors that even out each token's input and gradient, as `token_factors` does in scales.h.

    The amaxes are floats' int32 bits.
    """
    # The mask makes the division exact, so that it does not matter how a device rounds a negative one.
    half = ((gradient_amaxes - input_amaxes + i32(1 << 23)) & i32(-1 << 24)) // i32(1 << 24)
    exponent = numbers.clamp(half, i32(-126), i32(126))
    is_finite = paddle.maximum(input_amaxes, gradient_amaxes) < i32(0x7F800000)
    is_nonzero = paddle.minimum(input_amaxes, gradient_amaxes) > i32(0)

    def factors(power: Tensor) -> Tensor:
        return paddle.where(is_finite, paddle.where(is_nonzero, numbers.power_of_two(power), f32(0)), f32(1))

    return {"input_factors": factors(exponent), "gradient_factors": factors(i32(0) - exponent)}


def cast_transpose(
    source: LazyMatrix,
    format: str,
    scaling: str = "exact",
    column_factors: Tensor | None = None,
    row_factors: Tensor | None = None,
    amax: Tensor | None = None,
    history: Tensor | None = None,
    margin: int = 0,
    corrects: bool = False,
    untransposed: bool = False,
    transposed: bool = False,
    sums: bool = False,
    pad: bool = True,
) -> dict[str, Tensor]:
    """Cast to FP8 as it is, transposed, or both. The copies are GEMM operands, or with `pad=False` codes."""
    out = evaluate(source, values=False, sums=sums)

    def cast(values: LazyMatrix) -> tuple[LazyMatrix, Tensor]:
        if scaling == "sampled":
            chosen_amax = scales.sampled_amax(values)
        else:
            chosen_amax, next_history = scales.amax_with_history(
                values, None, amax, history, margin, corrects
            )
            chosen_amax = chosen_amax.flatten()
            out.update(next_history)
        multiplier, scale = scales.group_scale(chosen_amax, format, scaling)

        def rounded(x: Tensor, *_: Span) -> Tensor:
            if not pad:
                return numbers.encode(format, scales.scaled(x, multiplier, chosen_amax))
            x = x * multiplier
            if amax is not None or history is not None:  # the scale did not come from these values
                x = numbers.saturate(format, x)
            return numbers.round_to(format, x)

        return values.mapped(rounded), scale

    def lay_out(x: Tensor) -> Tensor:
        return operands.lay_out(x) if pad else x.astype("uint8")

    if untransposed:
        copy, scale = cast(_times(source, column_factors, axis=1))
        out["untransposed_scale"] = scale
        out["untransposed"] = concat_pieces(lambda rows: lay_out(copy.read(rows, None)), source.row_spans())
    if transposed:
        shares_the_cast = untransposed and column_factors is None and row_factors is None
        if not shares_the_cast:
            copy, scale = cast(_times(source, row_factors, axis=0))
        out["transposed_scale"] = scale
        out["transposed"] = concat_pieces(
            lambda cols: lay_out(copy.read(None, cols).T.contiguous()), source.column_spans()
        )
    return out


def _times(source: LazyMatrix, factors: Tensor | None, axis: int) -> LazyMatrix:
    """Multiply by a factor for each index of the axis, or by one for all."""
    if factors is None:
        return source

    def multiply(x: Tensor, rows: Span, cols: Span) -> Tensor:
        of_piece = factors if factors.shape[0] == 1 else rows_of(factors, cols if axis else rows)
        return x * (of_piece if axis else of_piece.unsqueeze(1))

    return source.mapped(multiply)
