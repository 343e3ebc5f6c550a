"""Floats to bits and codes and back, and stochastic rounding's random bits, as in include/rounding.h.

Constants are tensors wherever the last bit counts. Paddle computes `x * 2.0` as `x * 2.0 + 0`, which loses
the sign of a zero, and on some devices `x / 6.0` as a product with the reciprocal. Floats are never compared
with `==`, which in Paddle lets them differ by 1e-8.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.ops.portable.constants import arange_column, cached_per_device, f32, i32, i64
from paddle_fp4.paddle_api.tensors import view_as

Axis = int | tuple[int, ...] | None


class _Minifloat(NamedTuple):
    mantissa_bits: int
    min_exponent: int  # of a normal number
    sign_bit: int  # its value in a code
    largest: float


FLOAT_MAX = (2 - 2.0**-23) * 2.0**127
LARGEST = {"float32": FLOAT_MAX, "bfloat16": (2 - 2.0**-7) * 2.0**127, "float16": 65504.0}
_MINIFLOATS = {
    "e2m1": _Minifloat(1, 0, 8, 6.0),
    "e1m2": _Minifloat(2, 2, 8, 7.0),
    "e4m3": _Minifloat(3, -6, 128, 448.0),
    "e5m2": _Minifloat(2, -14, 128, 57344.0),
}
_LOW_32_BITS = (1 << 32) - 1
_ITEM_BYTES = {"uint8": 1, "int16": 2, "float16": 2, "bfloat16": 2, "int32": 4, "float32": 4, "int64": 8}


def item_bytes(dtype: Any) -> int:
    return _ITEM_BYTES[dtype_name(dtype)]


def reinterpret(x: Tensor, dtype: Any) -> Tensor:
    """Return the same bytes as `dtype`, with the last axis resized to suit. It may share memory with `x`."""
    shape = list(x.shape)
    old, new = item_bytes(x.dtype), item_bytes(dtype)
    if old != new:
        if not shape or shape[-1] * old % new:
            raise ValueError(
                f"The rows of a {dtype_name(x.dtype)} tensor of shape {shape} are not whole {dtype}s."
            )
        shape[-1] = shape[-1] * old // new
    if 0 in shape:
        return paddle.empty(shape, dtype)
    # Paddle's view of a slice starts at the wrong address, and it misreads the stride of a last axis of 1.
    x = x.contiguous()
    x = x.clone() if x.offset else x
    if old == new:
        return view_as(x, dtype)
    return view_as(x.reshape([-1]), dtype).reshape(shape)


def to_bits(x: Tensor) -> Tensor:
    return reinterpret(x, "int32")


def from_bits(bits: Tensor) -> Tensor:
    return reinterpret(bits, "float32")


def exponent_of(magnitude: Tensor) -> Tensor:
    return to_bits(magnitude) // i32(1 << 23) - i32(127)


def power_of_two(exponent: Tensor) -> Tensor:
    return from_bits((exponent + i32(127)) * i32(1 << 23))


def binade(x: Tensor, smallest: float) -> Tensor:
    """Return the largest power of two that is at most `abs(x)`, or `smallest` if that is more."""
    return paddle.maximum(f32(smallest), from_bits(to_bits(x) & i32(0x7F800000)))


def clamp(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """A NaN passes through. A zero that equals a bound may take the bound's sign."""
    return paddle.minimum(high, paddle.maximum(low, x))


def is_finite(magnitude: Tensor) -> Tensor:
    """Test magnitudes, which must not be negative. It takes one op."""
    return magnitude <= f32(FLOAT_MAX)


def nan_if_not_finite(x: Tensor, axis: Axis, keepdim: bool = False) -> Tensor:
    """Return NaN where any value is not finite, and else 0. A maximum can't be relied on to keep a NaN."""
    return (x * f32(0)).sum(axis, keepdim=keepdim)


def largest_magnitude(x: Tensor, axis: Axis, keepdim: bool = False) -> Tensor:
    """Return the amax: NaN if any value is not finite, and 0 if there are no values."""
    if 0 in x.shape:
        return x.sum(axis, keepdim=keepdim)
    return x.abs().max(axis, keepdim=keepdim) + nan_if_not_finite(x, axis, keepdim)


def amax_bits(x: Tensor, axis: int) -> Tensor:
    """Return `largest_magnitude` as int32. A NaN loses its sign, so that it wins an integer maximum."""
    return to_bits(largest_magnitude(x, axis).abs())


def pad(x: Tensor, multiple: int, axis: int = 1) -> Tensor:
    """Append zeros up to a multiple."""
    shape = list(x.shape)
    shape[axis] = -shape[axis] % multiple
    return paddle.concat([x, paddle.zeros(shape, x.dtype)], axis) if shape[axis] else x


def narrow(x: Tensor, dtype: Any) -> Tensor:
    """Cast safely. Paddle's CPU turns values from 2^-89 to 2^-77 into float16 numbers far from zero."""
    if dtype_name(dtype) == "float16" and x.dtype == paddle.float32 and x.place.is_cpu_place():
        x = x * (x.abs() > f32(2.0**-30)).astype("float32")
    return x.astype(dtype)


def largest_code_value(format: str) -> float:
    return _MINIFLOATS[format].largest


def saturate(format: str, x: Tensor) -> Tensor:
    return clamp(x, f32(-largest_code_value(format)), f32(largest_code_value(format)))


def round_to(format: str, x: Tensor) -> Tensor:
    """Return the format's nearest values, with ties to even and every zero +0. It does not saturate."""
    mantissa_bits, min_exponent, _, _ = _MINIFLOATS[format]
    # Adding this number rounds `x`, because the sum's last bit is worth the format's step at `x`.
    shift = binade(x, 2.0**min_exponent) * f32(1.5 * 2.0 ** (23 - mantissa_bits))
    return x + shift - shift


def encode(format: str, x: Tensor, rounding: str = "nearest_even", noise: Tensor | None = None) -> Tensor:
    """Return int32 codes. `x` holds no NaN."""
    mantissa_bits, min_exponent, sign_bit, largest = _MINIFLOATS[format]
    negative = (to_bits(x) < i32(0)).astype("float32")
    magnitude = paddle.minimum(f32(largest), x.abs())
    binade_start = binade(magnitude, 2.0**min_exponent)
    # Adding 2^23 rounds to a whole number of steps.
    if noise is None and rounding != "nearest_up":
        rounded = paddle.scale(magnitude / binade_start, 2.0**mantissa_bits, 2.0**23)
    else:
        steps = magnitude / binade_start * f32(2**mantissa_bits)
        if noise is None:
            threshold = paddle.scale(negative, 2.0**-25, 0.5 - 2.0**-25)
        else:
            threshold = paddle.scale(noise.astype("float32"), 2.0**-16, 2.0**-17)
        below = steps.floor()
        rounded = below + (steps - below > threshold).astype("float32") + f32(2**23)
    # This is the binade's first code, less the 2^23 that `rounded` has.
    offset = 2**23 + ((127 + min_exponent) << mantissa_bits)
    first_code = paddle.scale(to_bits(binade_start).astype("float32"), 2.0 ** (mantissa_bits - 23), -offset)
    return (rounded + first_code + negative * f32(sign_bit)).astype("int32")


@cache
def code_values(format: str) -> list[float]:
    """Return the value of each of a format's codes."""
    mantissa_bits, min_exponent, sign_bit, _ = _MINIFLOATS[format]
    magnitudes = []
    for code in range(sign_bit):
        exponent = max(code >> mantissa_bits, 1) - 1
        magnitudes.append(
            (code - (exponent << mantissa_bits)) * 2.0 ** (exponent + min_exponent - mantissa_bits)
        )
    return magnitudes + [-magnitude for magnitude in magnitudes]


def look_up(table: Tensor, codes: Tensor, shape: list[int] | None = None) -> Tensor:
    """Return the table's entries, in `shape` or else that of the codes."""
    shape = shape or codes.shape
    if 0 in shape:
        return paddle.zeros(shape, table.dtype)
    return table.index_select(codes.astype("int32").reshape([-1])).reshape(shape)


@cached_per_device
def _value_table(format: str) -> Tensor:
    return paddle.to_tensor(code_values(format), "float32")


def decode(format: str, codes: Tensor) -> Tensor:
    return look_up(_value_table(format), codes)


@cached_per_device
def _pair_table(format: str) -> Tensor:
    values = code_values(format)
    return paddle.to_tensor([[low, high] for high in values for low in values], "float32")


def decode_pairs(format: str, pairs: Tensor, cols: int) -> Tensor:
    """Return the values of 4-bit codes that are packed two to a byte."""
    values = look_up(_pair_table(format), pairs, [pairs.shape[0], 2 * pairs.shape[1]])
    return values[:, :cols] if cols % 2 else values


@cached_per_device
def _nibble_weights() -> Tensor:
    return paddle.to_tensor([1, 16], "int32")


def pack_pairs(codes: Tensor) -> Tensor:
    """Return two 4-bit codes in each uint8, the first in the low half."""
    rows, cols = codes.shape
    pairs = pad(codes, 2).reshape([rows, (cols + 1) // 2, 2])
    return (pairs * _nibble_weights()).sum(2, "int32").astype("uint8")


def _scramble(x: Tensor) -> Tensor:
    """A 32-bit hash, computed in int64."""
    x = (x ^ (x // i64(1 << 16))) * i64(0x21F0AAAD) & i64(_LOW_32_BITS)
    x = (x ^ (x // i64(1 << 15))) * i64(0x735A2D97) & i64(_LOW_32_BITS)
    return x ^ (x // i64(1 << 15))


def rounding_noise(
    seed: Tensor, salt: int, rows: int, cols: int, first_row: int = 0, first_col: int = 0
) -> Tensor:
    """Return 16 random bits for each element of a piece of a matrix. `first_col` is even."""
    mask = i64(_LOW_32_BITS)
    seed_low = seed & mask
    seed_high = (seed - seed_low) // i64(1 << 32) & mask
    key = _scramble(i64((salt + 1) & _LOW_32_BITS))
    key = _scramble(key ^ seed_low)
    key = _scramble(key ^ seed_high)
    row = arange_column(rows, 1, first_row)
    row_key = _scramble(key ^ (row & mask))
    row_key = _scramble((row_key + row // i64(1 << 32)) & mask)
    # One hash serves a pair of columns.
    pairs = arange_column((cols + 1) // 2, 1, first_col // 2) * i64(0x61C88647) & mask
    bits = _scramble(row_key.unsqueeze(2) ^ pairs)
    halves = paddle.concat([bits & i64(0xFFFF), bits // i64(1 << 16)], 2)
    return halves.reshape([rows, -1])[:, :cols]
