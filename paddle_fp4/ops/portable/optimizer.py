"""The optimizer's ops in plain Paddle operations, with the bits of include/optimizer.h."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_fp4.ops.portable.constants import f32, i32
from paddle_fp4.ops.portable.numbers import (
    FLOAT_MAX,
    decode,
    from_bits,
    is_finite,
    largest_magnitude,
    narrow,
    pad,
    power_of_two,
    rounding_noise,
    to_bits,
)
from paddle_fp4.ops.portable.pieces import Span, concat_named_pieces, concat_pieces, rows_of, spans
from paddle_fp4.paddle_api import expect
from paddle_fp4.paddle_api.tensors import row_view

BLOCK = 128


class _Noise(NamedTuple):
    """Random bits for the stochastic rounding of each value."""

    weight: Tensor
    moment2: Tensor
    code: Tensor


def _read_blocks(values: Tensor, scales: Tensor | None = None) -> Tensor:
    """Return floats, or with `scales` the values of codes, as float32 rows of one block each."""
    if scales is not None:
        return decode("e4m3", values) * scales.unsqueeze(1)
    return pad(values.astype("float32").flatten(), BLOCK, 0).reshape([-1, BLOCK])


def _trim(rows: Tensor, shape: list[int]) -> Tensor:
    """Return the leading values of `rows` in `shape`."""
    return rows.flatten()[: math.prod(shape)].reshape(shape).contiguous()


def _spans(blocks: int) -> list[Span]:
    # The random bits take twice as much memory as in the other ops.
    return spans(blocks, 2 * BLOCK)


def _piece(values: Tensor, span: Span) -> Tensor:
    """Return a view of a dense tensor's values in a span of blocks."""
    if span is None:
        return values
    flat = values.detach().reshape([-1])
    expect(flat.data_ptr() == values.data_ptr(), "reshape shares a dense tensor's memory")
    return row_view(flat, span.start * BLOCK, min(span.stop * BLOCK, flat.shape[0]))


def _read_piece(values: Tensor, scales: Tensor | None, span: Span) -> Tensor:
    if scales is None:
        return _read_blocks(_piece(values, span))
    return _read_blocks(rows_of(values, span), rows_of(scales, span))


def _count_blocks(values: Tensor) -> int:
    return math.ceil(math.prod(values.shape) / BLOCK)


def _noise(seed: int, salt: int, blocks: int, span: Span) -> _Noise:
    first = 2 * BLOCK * span.start if span else 0
    halves = rounding_noise(paddle.full([1], seed, "int64"), salt, 1, 2 * BLOCK * blocks, first_col=first)
    halves = halves.astype("int32").reshape([blocks, BLOCK, 2])
    low, high = halves[:, :, 0], halves[:, :, 1]
    return _Noise(weight=high, moment2=low, code=(high & i32(0xFF)) * i32(1 << 12) + low // i32(1 << 4))


def _encode_blocks(rows: Tensor, noise: Tensor, flush: bool) -> tuple[Tensor, Tensor]:
    """Return e4m3 codes and a scale for each row. With `flush`, what is below the least code becomes 0."""
    amax = largest_magnitude(rows, 1)
    finite = amax <= f32(448 * 2.0**119)
    bits = to_bits(paddle.where(finite, amax, f32(0)))
    exponent = paddle.maximum((bits + i32(0x1FFFFF)) // i32(1 << 23) - i32(135), i32(-117))
    scaled = paddle.where(finite.unsqueeze(1), rows, f32(0)) * power_of_two(i32(0) - exponent).unsqueeze(1)
    magnitude = scaled.abs()
    if flush:
        noise = paddle.where(magnitude < f32(2.0**-9), i32(0), noise)
    # Subnormal values move up into the lowest binade, whose steps are as large as theirs.
    moved = to_bits(paddle.maximum(magnitude, magnitude * f32(0.5) + f32(2.0**-7)))
    sign = (to_bits(scaled) < i32(0)).astype("int32") * i32(128)
    codes = (moved + noise - i32(120 << 23)) // i32(1 << 20) + sign
    return codes.astype("uint8"), paddle.where(finite, power_of_two(exponent), f32(math.nan))


def _store(rows: Tensor, target: Tensor, noise: Tensor | None = None) -> None:
    """Write into `target`. With `noise`, a bf16 one is rounded stochastically."""
    if noise is not None and target.dtype == paddle.bfloat16:
        rounded = from_bits((to_bits(rows) + noise) & i32(-(1 << 16)))
        rows = paddle.where(is_finite(rows.abs()), rounded, rows)
    paddle.assign(narrow(_trim(rows, target.shape), target.dtype), target)


def _inverse_root(x: Tensor, epsilon: float) -> Tensor:
    """Return `1 / (sqrt(x) + epsilon)` by Newton's method, which gives the same bits on every device."""
    estimate = from_bits(i32(0x5F375A86) - to_bits(x) // i32(2))
    for _ in range(2):
        estimate = estimate * (f32(1.5) - f32(0.5) * x * estimate * estimate)
    root = x * estimate + paddle.full([], epsilon, "float32")
    estimate = from_bits(i32(0x7EF311C7) - to_bits(root))
    for _ in range(2):
        estimate = estimate * (f32(2) - root * estimate)
    # A second moment that has overflowed gives 0.
    return paddle.where(f32(FLOAT_MAX) < x, f32(0), estimate)


def adamw(weight: Tensor, gradient: Tensor, **rest: Any) -> dict[str, Tensor]:
    # A piece of a strided weight would be a copy.
    parts = _spans(_count_blocks(weight)) if weight.is_contiguous() else [None]
    gradient = gradient.contiguous()
    for span in parts:
        _adamw_on(span, weight, gradient, **rest)
    return {}


def _adamw_on(
    span: Span,
    weight: Tensor,
    gradient: Tensor,
    moment1: Tensor,
    moment2: Tensor,
    *,
    master: Tensor | None = None,
    gradient_scales: Tensor | None = None,
    moment1_scales: Tensor | None = None,
    factor: Tensor | None = None,
    beta1: float,
    beta2: float,
    step_size: float,
    epsilon: float,
    decay: float,
    seed: int,
) -> None:
    weight, moment2 = _piece(weight, span), _piece(moment2, span)
    master = None if master is None else _piece(master, span)
    values = _read_blocks(weight if master is None else master)
    gradient = _read_piece(gradient, gradient_scales, span)[: values.shape[0]]
    if factor is not None:
        gradient = gradient * factor
    first = f32(beta1) * _read_piece(moment1, moment1_scales, span) + (f32(1) - f32(beta1)) * gradient
    second = f32(beta2) * _read_blocks(moment2) + (f32(1) - f32(beta2)) * gradient * gradient
    decay, step_size = (paddle.full([], number, "float32") for number in (decay, step_size))
    values = values - (decay * values + step_size * (first * _inverse_root(second, epsilon)))

    noise = _noise(seed, 0, values.shape[0], span)
    _store(values, weight, noise.weight if master is None else None)
    if master is not None:
        _store(values, master)
    _store(second, moment2, noise.moment2)
    if moment1_scales is None:
        _store(first, _piece(moment1, span))
    else:
        codes, scales = _encode_blocks(first, noise.code, flush=True)
        rows_of(moment1, span).copy_(codes, False)
        rows_of(moment1_scales, span).copy_(scales, False)


def pack_blocks(
    values: Tensor | None = None,
    addends: Tensor | None = None,
    addend_scales: Tensor | None = None,
    *,
    blocks: int,
    alpha: float = 1.0,
    flush: bool = False,
    seed: int = 0,
    salt: int = 0,
) -> dict[str, Tensor]:
    values = None if values is None else values.contiguous()

    def pack(span: Span) -> dict[str, Tensor]:
        start, stop = (0, blocks) if span is None else (span.start, span.stop)
        if values is None or start >= _count_blocks(values):
            total = paddle.zeros([stop - start, BLOCK], "float32")
        else:
            total = pad(_read_piece(values, None, span), stop - start, 0)
        if addends is not None:
            for part in range(0, addends.shape[0], blocks):
                total = total + _read_piece(addends, addend_scales, range(part + start, part + stop))
        codes, scales = _encode_blocks(total * f32(alpha), _noise(seed, salt, stop - start, span).code, flush)
        return {"codes": codes, "scales": scales}

    return concat_named_pieces(pack, _spans(blocks))


def block_squares(gradient: Tensor, gradient_scales: Tensor | None = None) -> dict[str, Tensor]:
    gradient = gradient.contiguous()

    def squares(span: Span) -> Tensor:
        rows = _read_piece(gradient, gradient_scales, span)
        return (rows * rows).sum(1)

    return {"out": concat_pieces(squares, _spans(_count_blocks(gradient)))}


def block_values(codes: Tensor, scales: Tensor, shape: list[int]) -> Tensor:
    return _trim(concat_pieces(lambda span: _read_piece(codes, scales, span), _spans(codes.shape[0])), shape)
