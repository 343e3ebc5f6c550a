"""GEMM operands. Only the portable `gemm` reads them, so an FP8 one is held as bf16, not as its bytes."""

from __future__ import annotations

from collections.abc import Mapping

import paddle
from paddle import Tensor

from paddle_fp4.core.formats import BLOCK_WIDTHS, FP8_FORMATS
from paddle_fp4.core.operand import ALIGNMENT, FOLD_FACTOR
from paddle_fp4.ops.portable import groups, numbers, scales
from paddle_fp4.ops.portable.constants import cached_per_device, f32


def lay_out(values: Tensor, transpose: bool = False, dtype: str = "bfloat16") -> Tensor:
    """Return an operand as a GEMM reads it, with each row padded."""
    if transpose:
        values = values.T.contiguous()
    return numbers.pad(values, ALIGNMENT).astype(dtype)


def fold(decoded: Tensor, clamp_error: Tensor, scale: Tensor, folded_scale: Tensor) -> Tensor:
    """Add the outliers back to decoded codes, and round the sum to e4m3. The scales are [rows, 1]."""
    divisor = paddle.maximum(f32(scales.SMALLEST_NORMAL), folded_scale)
    total = (decoded * (scale / divisor) - clamp_error / divisor) / f32(FOLD_FACTOR)
    return numbers.round_to("e4m3", numbers.saturate("e4m3", total))


def block_operand(
    format: str,
    granularity: str,
    decoded: Tensor,
    block_scales: Tensor,
    transpose: bool,
    as_bytes: bool = False,
) -> Tensor:
    """Return the operand of a block format, with the block scales multiplied in."""
    if format == "nvfp4":
        factors = scales.block_scale_values(format, block_scales)
    else:
        factors = scales.mxfp4_operand_multipliers(block_scales, transpose)
    values = decoded * groups.repeat_over_blocks(factors, granularity, BLOCK_WIDTHS[format], decoded.shape)
    if format == "nvfp4":
        return lay_out(values, transpose)
    if as_bytes:
        return lay_out(numbers.encode("e5m2", values), transpose, "uint8")
    return lay_out(numbers.round_to("e5m2", values), transpose)


@cached_per_device
def _e4m3_bytes(format: str) -> Tensor:
    """Return the e4m3 code of each 4-bit code's value."""
    positive = [numbers.code_values("e4m3").index(value) for value in numbers.code_values(format)[:8]]
    return paddle.to_tensor(positive + [code + 128 for code in positive], "int32")


def operand_bytes(format: str, codes: Tensor) -> Tensor:
    """Return the FP8 bytes, as int32, of codes that have no block scales."""
    return codes if format in FP8_FORMATS else numbers.look_up(_e4m3_bytes(format), codes)


def operand_scales(
    format: str, cols: int, buffers: Mapping[str, Tensor], transpose: bool, from_records: bool
) -> Tensor | None:
    """Return the scales that come with an operand, as the native `operand_scale_count` counts them."""
    if format == "mxfp4":
        shared = scales.mxfp4_operand_scales(buffers["scales"], transpose)
        return (groups.repeat_over_blocks(shared, "block", 32, [1, cols]) if transpose else shared).flatten()
    if not from_records:
        return None
    if format == "nvfp4":
        return buffers["tensor_scale"].flatten() if buffers["tensor_scale"].ndim == 2 else None
    return buffers.get("folded_scales", buffers["scales"])
