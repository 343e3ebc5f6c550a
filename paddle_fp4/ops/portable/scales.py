"""From an amax to a scale, as in include/scales.h. An amax is NaN for a group that is not finite."""

from __future__ import annotations

import math

import numpy as np
import paddle
from paddle import Tensor

from paddle_fp4.core.operand import FOLD_FACTOR
from paddle_fp4.ops.portable import numbers
from paddle_fp4.ops.portable.constants import arange_column, cached_per_device, f32, i32, i64
from paddle_fp4.ops.portable.numbers import clamp, from_bits, is_finite, power_of_two, to_bits
from paddle_fp4.ops.portable.pieces import concat_pieces
from paddle_fp4.ops.portable.source import LazyMatrix

SMALLEST_NORMAL = 2.0**-126
_STALE_RATIO = 16.0  # a history whose amax is this many times the current one is not used
_SAMPLE_EVERY, _SAMPLE_HEADROOM = 32, 64.0


def _keep_zero_and_nan(amax: Tensor, scale: Tensor) -> Tensor:
    """Return `scale`, but 0 where its `amax` is 0, and NaN where that is NaN."""
    return paddle.minimum(scale, amax * f32(2.0**60))


def _bits_of(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def group_scale(amax: Tensor, format: str, scaling: str) -> tuple[Tensor, Tensor]:
    """Return the multiplier and the stored scale. Where the amax is NaN, the multiplier may be anything."""
    largest = numbers.largest_code_value(format)
    usable = paddle.maximum(f32(largest * SMALLEST_NORMAL), amax)
    if scaling == "exact":
        return f32(largest) / usable, _keep_zero_and_nan(amax, usable / f32(largest))
    if scaling == "rounded_up":
        scale = from_bits((to_bits(usable / f32(largest)) + i32((1 << 20) - 1)) & i32(-1 << 20))
    else:
        # The least power of two that is at least usable / largest.
        offset = _bits_of(1) - _bits_of(largest) + (1 << 23) - 1
        scale = from_bits((to_bits(usable) + i32(offset)) & i32(-1 << 23))
    return f32(1) / scale, _keep_zero_and_nan(amax, scale)


def scaled(values: Tensor, multiplier: Tensor, amax: Tensor) -> Tensor:
    """Return the values to encode, which are zeros in a group that is not finite."""
    return paddle.where(is_finite(amax), values * multiplier, f32(0))


@cached_per_device
def _sample_weights(rows: int) -> Tensor:
    """Return the headroom for each sampled row, and 0 for the others."""
    row = arange_column(rows).flatten()
    sampled = ((row // i64(_SAMPLE_EVERY)) ^ row) & i64(_SAMPLE_EVERY - 1) < i64(1)
    return sampled.astype("float32") * f32(_SAMPLE_HEADROOM)


def sampled_amax(values: LazyMatrix) -> Tensor:
    """Return the [1] amax as `sampled_scale` has it: estimated from some rows, unless that is too small."""
    if 0 in values.shape:
        return paddle.zeros([1], "float32")
    # As integers, the bits of a NaN win a maximum.
    by_row = concat_pieces(lambda rows: to_bits(values.read(rows, None).abs()).max(1), values.row_spans())
    amax = from_bits(by_row.max(keepdim=True))
    amax += amax * f32(0)  # an infinity becomes NaN
    estimate = (from_bits(by_row) * _sample_weights(values.shape[0])).max(keepdim=True)
    return paddle.where(is_finite(estimate), paddle.maximum(estimate, amax), amax)


def amax_with_history(
    values: LazyMatrix,
    axis: int | None,
    amax: Tensor | None,
    history: Tensor | None,
    margin: int,
    corrects: bool,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the tensor's or the columns' amaxes, and the output `next_history` if there is one."""
    if amax is None:
        current = values.amax(axis)
    else:
        current = from_bits(amax) + numbers.nan_if_not_finite(from_bits(amax), None)
    if history is None:
        return current, {}
    current = current.flatten()
    headroom = f32(2.0**margin)
    # A history that is not yet full ends in a negative number, and counts as 0.
    past = from_bits(history.max(keepdim=True) * (history[-1:] >= i32(0)).astype("int32"))
    uses_past = (past > f32(0)) & is_finite(current)
    if corrects:
        fits = current <= past * headroom
        is_fresh = (current <= f32(0)) | (past <= current * f32(_STALE_RATIO))
        uses_past &= fits & is_fresh
    chosen = paddle.minimum(f32(numbers.FLOAT_MAX), paddle.where(uses_past, past, current) * headroom)
    if 0 in values.shape:
        return chosen, {"next_history": history.clone()}
    advanced = paddle.concat([to_bits(current), history])[:-1]
    return chosen, {"next_history": paddle.where(is_finite(current), advanced, history)}


def folded_scale(scale: Tensor, unclamped_amax: Tensor) -> Tensor:
    """Return the scale of an e4m3 operand that has the outliers added back."""
    needed = paddle.maximum(f32(SMALLEST_NORMAL), unclamped_amax / f32(448 * FOLD_FACTOR))
    return paddle.maximum(_keep_zero_and_nan(unclamped_amax, needed), scale)


def mxfp4_scale(amax: Tensor, scaling: str) -> tuple[Tensor, Tensor]:
    """Return the multiplier and the int32 scale byte."""
    exponent = numbers.exponent_of(amax) - i32(2)
    if scaling == "rceil":
        exponent += (to_bits(amax) & i32(0x7FFFFF) > i32(1 << 22)).astype("int32")
    exponent = paddle.maximum(exponent, i32(-127))
    return power_of_two(i32(0) - exponent), paddle.where(is_finite(amax), exponent + i32(127), i32(255))


def _mxfp4_operand_exponents(scale_bytes: Tensor, transpose: bool) -> tuple[Tensor, Tensor]:
    """Return the exponent of the scale that an operand's row shares, and whether that is finite."""
    scale_bytes = scale_bytes.astype("int32")
    axis = 0 if transpose else 1
    largest = (
        scale_bytes.sum(axis, "int32", True)
        if 0 in scale_bytes.shape
        else scale_bytes.max(axis, keepdim=True)
    )
    return paddle.maximum(largest - i32(140), i32(-126)), largest < i32(255)


def mxfp4_operand_scales(scale_bytes: Tensor, transpose: bool) -> Tensor:
    """Return [rows, 1], or [1, blocks] for the transposed operand."""
    exponent, finite = _mxfp4_operand_exponents(scale_bytes, transpose)
    return paddle.where(finite, power_of_two(exponent), f32(math.nan))


def mxfp4_operand_multipliers(scale_bytes: Tensor, transpose: bool) -> Tensor:
    exponent, finite = _mxfp4_operand_exponents(scale_bytes, transpose)
    gap = scale_bytes.astype("int32") - (exponent + i32(127))
    return paddle.where(finite & (gap >= i32(-20)), power_of_two(gap), f32(0))


def nvfp4_tensor_scale(amax: Tensor, scaling: str) -> Tensor:
    if scaling == "exact":
        return paddle.maximum(f32(2.0**-120), amax / f32(2688))
    _, scale = group_scale(amax, "e2m1", "pow2")
    return paddle.maximum(f32(2.0**-110), scale / f32(256))


def _nvfp4_multiplier(block_scale: Tensor, tensor_scale: Tensor) -> Tensor:
    return paddle.where(block_scale > f32(0), f32(1) / tensor_scale / block_scale, f32(0))


def nvfp4_scale(blocks: Tensor, amax: Tensor, tensor_scale: Tensor, scaling: str) -> tuple[Tensor, Tensor]:
    """Return the multiplier and the int32 scale byte. A block lies along the last axis."""
    finite = is_finite(amax)
    least = f32(2.0**-6 if scaling == "exact" else 0)
    wanted = clamp(paddle.where(finite, amax, f32(0)) / f32(6) / tensor_scale, least, f32(448))
    byte = numbers.encode("e4m3", wanted)
    if scaling == "mse" and 0 not in blocks.shape:
        byte = _best_byte(paddle.where(finite, blocks.abs(), f32(0)), byte, tensor_scale)
    multiplier = _nvfp4_multiplier(numbers.decode("e4m3", byte), tensor_scale)
    return multiplier, paddle.where(finite, byte, i32(0x7F))


def _best_byte(magnitudes: Tensor, usual: Tensor, tensor_scale: Tensor) -> Tensor:
    """Return the scale byte near the `usual` one that gives each block the least squared error."""
    best = usual
    least_error = f32(math.inf)
    for step in range(-1, 7):
        byte = clamp(usual + i32(step), i32(1), i32(126))
        block_scale = numbers.decode("e4m3", byte)
        scaled_magnitudes = magnitudes * _nvfp4_multiplier(block_scale, tensor_scale)
        errors = scaled_magnitudes - numbers.round_to("e2m1", paddle.minimum(scaled_magnitudes, f32(6)))
        steps = (paddle.minimum(errors, f32(8)) * f32(1024)).astype("int32")
        error = (steps * steps).sum(-1, "int32", True).astype("float32") * (block_scale * block_scale)
        best = paddle.where(error < least_error, byte, best)
        least_error = paddle.minimum(error, least_error)
    return best


def running_amax(past: Tensor, current: Tensor) -> Tensor:
    """Return the larger of the current amax and the decayed past one. Both are a float's int32 bits."""
    decayed = to_bits(from_bits(past) * f32(1 - 2.0**-10))
    return paddle.where(current > i32(0), paddle.maximum(current, decayed), past)


@cached_per_device
def _block_scale_table(format: str) -> Tensor:
    if format == "mxfp4":
        return paddle.to_tensor([2.0 ** (byte - 127) for byte in range(255)] + [math.nan], "float32")
    values = numbers.code_values("e4m3")
    return paddle.to_tensor([*values[:0x7F], math.nan, *values[0x80:]], "float32")


def block_scale_values(format: str, scale_bytes: Tensor) -> Tensor:
    return numbers.look_up(_block_scale_table(format), scale_bytes)
