"""The optimizer's ops in plain Paddle operations, with the bits of include/optimizer.h."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.ops.portable.constants import real, whole
from paddle_fp4.ops.portable.noise import rounding_noise
from paddle_fp4.ops.portable.numbers import (
    decode,
    from_bits,
    is_finite,
    largest_magnitude,
    narrow,
    pad,
    power_of_two,
    to_bits,
)
from paddle_fp4.ops.portable.pieces import Span, joined, rows_of, spans, stacked
from paddle_fp4.paddle_api import expect
from paddle_fp4.paddle_api.tensors import row_view

BLOCK = 128
_LARGEST_FLOAT = (2 - 2.0**-23) * 2.0**127


def read_blocks(values: Tensor, scales: Tensor | None = None) -> Tensor:
    """Return floats, or with `scales` the values of codes, as float32 rows of one block each."""
    if scales is not None:
        return decode("e4m3", values) * scales.unsqueeze(1)
    return pad(values.astype("float32").flatten(), BLOCK, 0).reshape([-1, BLOCK])


def trim(rows: Tensor, shape: list[int]) -> Tensor:
    """Return the leading values of `rows` in `shape`."""
    return rows.flatten()[: math.prod(shape)].reshape(shape).contiguous()


def _spans(blocks: int) -> list[Span]:
    # The random bits take twice as much memory as in the other ops.
    return spans(blocks, 2 * BLOCK)


def _piece(values: Tensor, span: Span) -> Tensor:
    """Return the values of a dense tensor that lie in a span of blocks, in its own memory."""
    if span is None:
        return values
    flat = values.detach().reshape([-1])
    expect(flat.data_ptr() == values.data_ptr(), "reshape shares a dense tensor's memory")
    return row_view(flat, span[0] * BLOCK, min(span[1] * BLOCK, flat.shape[0]))


def _read_piece(values: Tensor, scales: Tensor | None, span: Span) -> Tensor:
    if scales is None:
        return read_blocks(_piece(values, span))
    return read_blocks(rows_of(values, span), rows_of(scales, span))


def _count_blocks(values: Tensor) -> int:
    return int(-(-math.prod(values.shape) // BLOCK))


def _noise(seed: int, salt: int, blocks: int, span: Span) -> tuple[Tensor, Tensor, Tensor]:
    """Return the random bits of the weight, the second moment and the code."""
    first = 2 * BLOCK * span[0] if span else 0
    halves = rounding_noise(paddle.full([1], seed, "int64"), salt, 1, 2 * BLOCK * blocks, first_col=first)
    halves = halves.astype("int32").reshape([blocks, BLOCK, 2])
    low, high = halves[:, :, 0], halves[:, :, 1]
    return high, low, (high & whole(0xFF)) * whole(1 << 12) + low // whole(1 << 4)


def _write_blocks(rows: Tensor, noise: Tensor, flush: bool) -> tuple[Tensor, Tensor]:
    amax = largest_magnitude(rows, 1)
    finite = amax <= real(448 * 2.0**119)
    bits = to_bits(paddle.where(finite, amax, real(0)))
    exponent = paddle.maximum((bits + whole(0x1FFFFF)) // whole(1 << 23) - whole(135), whole(-117))
    scaled = paddle.where(finite.unsqueeze(1), rows, real(0)) * power_of_two(whole(0) - exponent).unsqueeze(1)
    size = scaled.abs()
    if flush:
        noise = paddle.where(size < real(2.0**-9), whole(0), noise)
    moved = to_bits(paddle.maximum(size, size * real(0.5) + real(2.0**-7)))
    sign = (to_bits(scaled) < whole(0)).astype("int32") * whole(128)
    codes = (moved + noise - whole(120 << 23)) // whole(1 << 20) + sign
    return codes.astype("uint8"), paddle.where(finite, power_of_two(exponent), real(math.nan))


def _store(rows: Tensor, target: Tensor, noise: Tensor | None = None) -> None:
    if noise is not None and target.dtype == paddle.bfloat16:
        rounded = from_bits((to_bits(rows) + noise) & whole(-(1 << 16)))
        rows = paddle.where(is_finite(rows.abs()), rounded, rows)
    paddle.assign(narrow(trim(rows, target.shape), target.dtype), target)


def _inverse_root(x: Tensor, epsilon: float) -> Tensor:
    guess = from_bits(whole(0x5F375A86) - to_bits(x) // whole(2))
    for _ in range(2):
        guess = guess * (real(1.5) - real(0.5) * x * guess * guess)
    root = x * guess + paddle.full([], epsilon, "float32")
    guess = from_bits(whole(0x7EF311C7) - to_bits(root))
    for _ in range(2):
        guess = guess * (real(2) - root * guess)
    # A second moment that has overflowed gives 0.
    return paddle.where(real(_LARGEST_FLOAT) < x, real(0), guess)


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
    values = read_blocks(weight if master is None else master)
    gradient = _read_piece(gradient, gradient_scales, span)[: values.shape[0]]
    if factor is not None:
        gradient = gradient * factor
    first = real(beta1) * _read_piece(moment1, moment1_scales, span) + (real(1) - real(beta1)) * gradient
    second = real(beta2) * read_blocks(moment2) + (real(1) - real(beta2)) * gradient * gradient
    decay, step_size = (paddle.full([], number, "float32") for number in (decay, step_size))
    values = values - (decay * values + step_size * (first * _inverse_root(second, epsilon)))

    weight_noise, moment2_noise, code_noise = _noise(seed, 0, values.shape[0], span)
    _store(values, weight, weight_noise if master is None else None)
    if master is not None:
        _store(values, master)
    _store(second, moment2, moment2_noise)
    if moment1_scales is None:
        _store(first, _piece(moment1, span))
    else:
        for new, old in zip(_write_blocks(first, code_noise, True), (moment1, moment1_scales), strict=True):
            rows_of(old, span).copy_(new, False)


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
        start, stop = span or (0, blocks)
        if values is None or start >= _count_blocks(values):
            total = paddle.zeros([stop - start, BLOCK], "float32")
        else:
            total = pad(_read_piece(values, None, span), stop - start, 0)
        if addends is not None:
            for part in range(0, addends.shape[0], blocks):
                total = total + _read_piece(addends, addend_scales, (part + start, part + stop))
        codes, scales = _write_blocks(total * real(alpha), _noise(seed, salt, stop - start, span)[2], flush)
        return {"codes": codes, "scales": scales}

    return stacked(pack, _spans(blocks))


def block_squares(gradient: Tensor, gradient_scales: Tensor | None = None) -> dict[str, Tensor]:
    gradient = gradient.contiguous()

    def squares(span: Span) -> Tensor:
        rows = _read_piece(gradient, gradient_scales, span)
        return (rows * rows).sum(1)

    return {"out": joined(squares, _spans(_count_blocks(gradient)))}


def block_values(codes: Tensor, scales: Tensor, shape: list[int]) -> Tensor:
    return trim(joined(lambda span: _read_piece(codes, scales, span), _spans(codes.shape[0])), shape)
