"""Rounding and random bits, as in include/rounding.h.

Constants are tensors throughout. Paddle computes `x * 2.0` as `x * 2.0 + 0`, which loses the sign of a zero,
and on some devices `x / 6.0` as a product with the reciprocal. Floats are never compared with `==`, which
in Paddle lets them differ by 1e-8.
"""

from __future__ import annotations

from functools import cache

import paddle
from paddle import Tensor

from paddle_fp4.ops.portable.bits import reinterpret

FLOAT_MAX = (2 - 2.0**-23) * 2.0**127
LARGEST = {"float32": FLOAT_MAX, "bfloat16": (2 - 2.0**-7) * 2.0**127, "float16": 65504.0}
# Mantissa bits, the smallest normal exponent, the sign's place in a code, and the largest value.
_MINIFLOATS = {
    "e2m1": (1, 0, 8, 6.0),
    "e1m2": (2, 2, 8, 7.0),
    "e4m3": (3, -6, 128, 448.0),
    "e5m2": (2, -14, 128, 57344.0),
}


def real(value: float) -> Tensor:
    return paddle.full([], value, "float32")


def whole(value: int, dtype: str = "int32") -> Tensor:
    return paddle.full([], value, dtype)


def to_bits(x: Tensor) -> Tensor:
    return reinterpret(x, "int32")


def from_bits(bits: Tensor) -> Tensor:
    return reinterpret(bits, "float32")


def exponent_of(size: Tensor) -> Tensor:
    return to_bits(size) // whole(1 << 23) - whole(127)


def power_of_two(exponent: Tensor) -> Tensor:
    return from_bits((exponent + whole(127)) * whole(1 << 23))


def clamp(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """A NaN passes through."""
    x = paddle.where(x < low, low, x)
    return paddle.where(x > high, high, x)


def largest_magnitude(x: Tensor, axis: int) -> Tensor:
    """Return NaN where any value is not finite, and 0 where there are none."""
    if 0 in x.shape:
        return x.sum(axis)
    size = paddle.where(x.isfinite(), x.abs(), real(float("inf"))).max(axis)
    return paddle.where(size.isfinite(), size, real(float("nan")))


def pad(x: Tensor, multiple: int, axis: int = 1) -> Tensor:
    """Append zeros up to a multiple."""
    shape = list(x.shape)
    shape[axis] = -shape[axis] % multiple
    return paddle.concat([x, paddle.zeros(shape, x.dtype)], axis) if shape[axis] else x


def largest_code_value(format: str) -> float:
    return _MINIFLOATS[format][3]


def encode(format: str, x: Tensor, rounding: str = "nearest_even", noise: Tensor | None = None) -> Tensor:
    """Return int32 codes. `x` holds no NaN."""
    mantissa_bits, min_exponent, sign, largest = _MINIFLOATS[format]
    negative = to_bits(x) < whole(0)
    size = paddle.minimum(x.abs(), real(largest))
    exponent = paddle.maximum(exponent_of(size), whole(min_exponent))
    steps = size * power_of_two(whole(mantissa_bits) - exponent)
    below = steps.floor()
    fraction, count = steps - below, below.astype("int32")
    if noise is not None:
        up = fraction > (noise.astype("float32") + real(0.5)) * real(2.0**-16)
    else:
        tie_goes_up = ~negative if rounding == "nearest_up" else count % whole(2) == whole(1)
        up = (fraction > real(0.5)) | ((fraction >= real(0.5)) & tie_goes_up)
    first = (exponent - whole(min_exponent)) * whole(1 << mantissa_bits)
    return first + count + up.astype("int32") + negative.astype("int32") * whole(sign)


@cache
def _code_values(format: str) -> list[float]:
    mantissa_bits, min_exponent, sign, _ = _MINIFLOATS[format]
    sizes = []
    for code in range(sign):
        binade = max(code >> mantissa_bits, 1) - 1
        sizes.append((code - (binade << mantissa_bits)) * 2.0 ** (binade + min_exponent - mantissa_bits))
    return sizes + [-size for size in sizes]


def look_up(table: list[float], codes: Tensor) -> Tensor:
    if 0 in codes.shape:
        return paddle.zeros(codes.shape, "float32")
    values = paddle.to_tensor(table, "float32", place=codes.place)
    return values.index_select(codes.astype("int32").flatten()).reshape(codes.shape)


def decode(format: str, codes: Tensor) -> Tensor:
    return look_up(_code_values(format), codes)


def _scramble(x: Tensor) -> Tensor:
    def long(value: int) -> Tensor:
        return whole(value, "int64")

    x = (x ^ (x // long(1 << 16))) * long(0x21F0AAAD) % long(1 << 32)
    x = (x ^ (x // long(1 << 15))) * long(0x735A2D97) % long(1 << 32)
    return x ^ (x // long(1 << 15))


def rounding_noise(seed: Tensor, salt: int, rows: int, cols: int) -> Tensor:
    """Return 16 random bits for each element. The 32-bit hash is worked in int64, which never overflows."""
    word, half = whole(1 << 32, "int64"), whole(1 << 16, "int64")
    key = _scramble(whole((salt + 1) % (1 << 32), "int64")) ^ (seed % word)
    key = _scramble(_scramble(key) ^ ((seed - seed % word) // word % word))
    row = paddle.arange(rows, dtype="int64").unsqueeze(1)
    key = _scramble((_scramble(key ^ (row % word)) + row // word) % word)
    pairs = paddle.arange((cols + 1) // 2, dtype="int64")
    bits = _scramble(key ^ (pairs * whole(0x61C88647, "int64") % word))
    return paddle.stack([bits % half, bits // half], 2).flatten(1)[:, :cols]
