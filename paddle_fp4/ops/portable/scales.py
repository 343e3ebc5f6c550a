"""From an amax to a scale, as in include/scales.h. A NaN multiplier marks a non-finite group."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from paddle_fp4.core.operand import FOLD_FACTOR
from paddle_fp4.ops.portable import numbers
from paddle_fp4.ops.portable.numbers import clamp, from_bits, power_of_two, real, to_bits, whole

_SMALLEST_NORMAL = 2.0**-126
_STALE_RATIO = 16.0
_SAMPLE_EVERY, _SAMPLE_ROOM = 32, 64.0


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


def sampled_scale(values: Tensor, amax: Tensor, format: str, axis: int) -> tuple[Tensor, Tensor]:
    """Return the multiplier and the stored scale, from a sample of the rows along `axis` where that fits."""
    count = values.shape[axis]
    rows = [start + i % _SAMPLE_EVERY for i, start in enumerate(range(0, count, _SAMPLE_EVERY))]
    if 0 in values.shape:
        return group_scale(amax, format, "pow2")
    sample = values.index_select(paddle.to_tensor([row for row in rows if row < count], "int32"), axis)
    guess = numbers.largest_magnitude(sample.reshape([1, -1]), 1) * real(_SAMPLE_ROOM)
    multiplier, _ = group_scale(guess, format, "pow2")
    fits = (multiplier > real(0)) & (amax * multiplier <= real(numbers.largest_code_value(format)))
    return group_scale(paddle.where(fits, guess, amax), format, "pow2")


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


def mxfp4_operand_scales(bytes_: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return each block's multiplier, and the scale that the blocks along `axis` share."""
    bytes_ = bytes_.astype("int32")
    largest = bytes_.sum(axis, "int32", True) if 0 in bytes_.shape else bytes_.max(axis, keepdim=True)
    finite, exponent = largest < whole(255), paddle.maximum(largest - whole(140), whole(-126))
    gap = bytes_ - whole(127) - exponent
    multiplier = paddle.where(finite & (gap >= whole(-20)), power_of_two(gap), real(0))
    return multiplier, paddle.where(finite, power_of_two(exponent), real(math.nan)).flatten()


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
    values: Tensor, amax: Tensor | None, history: Tensor | None, margin: int, corrects: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the [1] amax that a tensor's scale comes from, and the output `next_history` if there is one."""
    current = numbers.largest_magnitude(values.flatten().unsqueeze(0), 1) if amax is None else from_bits(amax)
    if history is None:
        return current, {}
    past = from_bits(paddle.where(history[-1:] < whole(0), whole(0), history.max(0, keepdim=True)))
    keeps = past > real(0)
    if corrects:
        stale = (current > real(0)) & (past > current * real(_STALE_RATIO))
        keeps &= ~((current > past * real(2.0**margin)) | stale)
    chosen = paddle.where(keeps, past, current) * real(2.0**margin)
    chosen = paddle.where(current.isfinite(), clamp(chosen, real(0), real(numbers.FLOAT_MAX)), current)
    if 0 in values.shape:
        return chosen, {"next_history": history.clone()}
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
