"""The op quantize."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fp4.core.formats import BLOCK_WIDTHS, FP8_FORMATS
from paddle_fp4.ops.portable import casts, groups, numbers, scales
from paddle_fp4.ops.portable.expand import expand
from paddle_fp4.ops.portable.numbers import real, whole
from paddle_fp4.ops.portable.records import index_dtype, join_records
from paddle_fp4.ops.portable.source import Values


def quantize(
    source: Values,
    format: str,
    granularity: str,
    scaling: str = "exact",
    rounding: str = "nearest_even",
    below: int = 0,
    above: int = 0,
    compensate: bool = False,
    group_size: int = 0,
    amax: Tensor | None = None,
    history: Tensor | None = None,
    margin: int = 0,
    corrects: bool = False,
    seed: Tensor | None = None,
    salt: int = 0,
    joined: bool = False,
    with_codes: bool = True,
    operand: bool = False,
    transposed_operand: bool = False,
) -> dict[str, Tensor]:
    rows, cols = source.values.shape
    advanced: dict[str, Tensor] = {}
    if format in BLOCK_WIDTHS:
        scaled, out = _scale_blocks(source, format, granularity, scaling, amax)
    else:
        grouped, out = groups.to_groups(source.values, granularity), {}
        peak = largest = numbers.largest_magnitude(grouped, 1)
        if below + above:
            low, high, outliers = _select(grouped, peak.isfinite().unsqueeze(1), below, above, source.dtype)
            grouped = numbers.clamp(grouped, low, high)
            largest = paddle.where(peak.isfinite(), paddle.maximum(low.abs(), high.abs()).squeeze(1), peak)
            out = outliers if compensate else {}
        elif granularity == "tensor":
            largest, advanced = scales.ranged_amax(grouped, amax, history, margin, corrects)
        multiplier, out["scales"] = scales.group_scale(largest, format, scaling)
        if "bounds" in out and granularity == "token" and format not in FP8_FORMATS:
            out["folded_scales"] = scales.folded_scale(out["scales"], peak)
        scaled = groups.from_groups(
            scales.scaled(grouped, multiplier.unsqueeze(1)), granularity, [rows, cols]
        )

    noise = (
        numbers.rounding_noise(seed, salt, rows, cols) if rounding == "stochastic" and rows * cols else None
    )
    codes = numbers.encode("e2m1" if format in BLOCK_WIDTHS else format, scaled, rounding, noise)
    if format not in FP8_FORMATS:
        pairs = numbers.pad(codes, 2).reshape([rows, (cols + 1) // 2, 2])
        codes = (pairs * paddle.to_tensor([1, 16], "int32", pairs.place)).sum(2)
    out["codes"] = codes.astype("uint8")
    buffers, out = out, dict(out)
    for name, wanted in (("operand", operand), ("transposed_operand", transposed_operand)):
        if wanted:
            made = expand(format, granularity, cols, "operand", transpose=name != "operand", **buffers)
            out[name] = made["out"]
            if "out_scales" in made:
                out[f"{name}_scales"] = made["out_scales"]
            elif joined and granularity == "token":
                out[f"{name}_scales"] = buffers.get("folded_scales", buffers["scales"])
    if joined:
        out = {name: t for name, t in out.items() if name not in buffers or name == "tensor_scale"}
        out["records"] = join_records(format, granularity, cols, buffers)
    elif not with_codes:
        del out["codes"]
    return out | advanced


def _select(
    grouped: Tensor, finite: Tensor, below: int, above: int, dtype: str
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Return each group's bounds, [groups, 1] each, and the buffers that keep its outliers."""
    size = grouped.shape[1]
    grouped = paddle.where(finite, grouped, real(0))
    lowest, low_index = paddle.topk(grouped, below + 1, largest=False)
    highest, high_index = paddle.topk(grouped, above + 1)
    low, high = lowest[:, below:] + real(0), highest[:, above:] + real(0)
    values = paddle.concat([lowest[:, :below], highest[:, :above]], 1)
    index = paddle.concat([low_index[:, :below], high_index[:, :above]], 1)
    outside = (values < low) | (values > high)
    order = paddle.where(outside, index, whole(size, "int64")).argsort(1)
    values, index = values.take_along_axis(order, 1), index.take_along_axis(order, 1)
    outside = (values < low) | (values > high)
    outliers = {
        "outlier_index": paddle.where(outside, index, whole(-1, "int64")).astype(index_dtype(size)),
        "outlier_value": paddle.where(outside, values, real(0)).astype(dtype),
        "bounds": paddle.concat([low, high], 1),
    }
    return low, high, outliers


def _scale_blocks(
    source: Values, format: str, granularity: str, scaling: str, amax: Tensor | None
) -> tuple[Tensor, dict[str, Tensor]]:
    width, height = BLOCK_WIDTHS[format], 16 if granularity == "tile" else 1
    padded = numbers.pad(numbers.pad(source.values, width), height, axis=0)
    blocks = padded.reshape([padded.shape[0] // height, height, padded.shape[1] // width, width])
    largest = numbers.largest_magnitude(numbers.largest_magnitude(blocks, 3), 1)
    out = {}
    if format == "mxfp4":
        multiplier, byte = scales.mxfp4_scale(largest, scaling)
    else:
        amax = casts.amax(source, finite_only=True)["amax"] if amax is None else amax
        out["tensor_scale"] = scales.nvfp4_tensor_scale(numbers.from_bits(amax))
        multiplier, byte = scales.nvfp4_scale(largest, out["tensor_scale"])
    out["scales"] = byte.astype("uint8")
    return scales.scaled(
        source.values, groups.spread(multiplier, granularity, width, source.values.shape)
    ), out
