"""From an amax to a scale, as in include/scales.h. A NaN multiplier marks a non-finite group."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from paddle_fp4.core.operand import FOLD_FACTOR
from paddle_fp4.ops.portable import numbers
from paddle_fp4.ops.portable.numbers import clamp, from_bits, power_of_two, real, to_bits, whole

_SMALLEST_NORMAL = 2.0**-126


def group_scale(amax: Tensor, format: str, scaling: str) -> tuple[Tensor, Tensor]:
    """Return the multiplier and the stored scale."""
    largest = real(numbers.largest_code_value(format))
    usable = paddle.maximum(paddle.where(amax.isfinite(), amax, largest), largest * real(_SMALLEST_NORMAL))
    if scaling == "exact":
        pair = largest / usable, usable / largest
    else:
        # The offset keeps the dividend positive, so that `//` rounds down on every device.
        gap = to_bits(largest).astype("int64") - to_bits(usable).astype("int64") + whole(1 << 31, "int64")
        exponent = (gap // whole(1 << 23, "int64")).astype("int32") - whole(256)
        pair = power_of_two(exponent), power_of_two(-exponent)
    special = paddle.where(amax.isfinite(), real(0), real(math.nan))
    ordinary = amax.isfinite() & (amax > real(0))
    return paddle.where(ordinary, pair[0], special), paddle.where(ordinary, pair[1], special)


def scaled(values: Tensor, multiplier: Tensor) -> Tensor:
    return paddle.where(multiplier.isnan(), real(0), values * multiplier)


def mxfp4_scale(amax: Tensor, scaling: str) -> tuple[Tensor, Tensor]:
    """Return the multiplier and the int32 scale byte."""
    finite = amax.isfinite()
    exponent = numbers.exponent_of(amax) - whole(2)
    if scaling == "rceil":
        exponent += (to_bits(amax) % whole(1 << 23) > whole(1 << 22)).astype("int32")
    exponent = paddle.where(finite, paddle.maximum(exponent, whole(-127)), whole(0))
    multiplier = paddle.where(finite, power_of_two(-exponent), real(math.nan))
    return multiplier, paddle.where(finite, exponent + whole(127), whole(255))


def nvfp4_tensor_scale(amax: Tensor) -> Tensor:
    return paddle.maximum(amax / real(2688), real(2.0**-120))


def nvfp4_scale(amax: Tensor, tensor_scale: Tensor) -> tuple[Tensor, Tensor]:
    finite = amax.isfinite()
    wanted = clamp(paddle.where(finite, amax, real(0)) / real(6) / tensor_scale, real(2.0**-6), real(448))
    byte = numbers.encode("e4m3", wanted)
    multiplier = real(1) / tensor_scale / numbers.decode("e4m3", byte)
    return paddle.where(finite, multiplier, real(math.nan)), paddle.where(finite, byte, whole(0x7F))


def block_scale_values(format: str, bytes_: Tensor) -> Tensor:
    if format == "mxfp4":
        return numbers.look_up([2.0 ** (byte - 127) for byte in range(255)] + [math.nan], bytes_)
    return paddle.where(bytes_.astype("int32") == whole(0x7F), real(math.nan), numbers.decode("e4m3", bytes_))


def ranged_amax(
    values: Tensor, amax: Tensor | None, history: Tensor | None, margin: int
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the [1] amax that a tensor's scale comes from, and the output `next_history` if there is one."""
    current = numbers.largest_magnitude(values.flatten().unsqueeze(0), 1) if amax is None else from_bits(amax)
    if history is None:
        return current, {}
    past = from_bits(paddle.where(history[-1:] < whole(0), whole(0), history.max(0, keepdim=True)))
    chosen = paddle.where(past > real(0), past, current) * real(2.0**margin)
    chosen = paddle.where(current.isfinite(), clamp(chosen, real(0), real(numbers.FLOAT_MAX)), current)
    advanced = paddle.concat([to_bits(current), history])[:-1]
    return chosen, {"next_history": paddle.where(current.isfinite(), advanced, history)}


def folded_scale(scale: Tensor, peak: Tensor) -> Tensor:
    needed = peak / real(448 * FOLD_FACTOR)
    needed = paddle.where(
        (peak > real(0)) & (needed < real(_SMALLEST_NORMAL)), real(_SMALLEST_NORMAL), needed
    )
    return paddle.where(needed > scale, needed, scale)


def fold_multiplier(scale: Tensor, folded: Tensor) -> Tensor:
    return paddle.where(folded > scale, scale / folded, real(1)) / real(FOLD_FACTOR)
