"""The op expand."""

from __future__ import annotations

import paddle
from paddle import Tensor

from paddle_fp4.core.formats import BLOCK_WIDTHS, FP8_FORMATS
from paddle_fp4.core.operand import ALIGNMENT, FOLD_FACTOR
from paddle_fp4.ops.portable import groups, numbers
from paddle_fp4.ops.portable.numbers import real, whole
from paddle_fp4.ops.portable.records import split_records
from paddle_fp4.ops.portable.scales import block_scale_values, fold_multiplier, mxfp4_operand_scales


def expand(
    format: str,
    granularity: str,
    cols: int,
    expansion: str,
    records: Tensor | None = None,
    capacity: int = 0,
    outlier_dtype: str = "float32",
    values: bool = True,
    transpose: bool = False,
    dtype: str = "float32",
    **buffers: Tensor,
) -> dict[str, Tensor]:
    out = {}
    if records is not None:
        own_scales = format == "nvfp4" and "tensor_scale" not in buffers
        buffers |= split_records(format, granularity, cols, records, capacity, outlier_dtype, own_scales)
        if expansion == "operand" and granularity == "token":
            out["out_scales"] = buffers.get("folded_scales", buffers["scales"])
        elif expansion == "operand" and own_scales:
            out["out_scales"] = buffers["tensor_scale"].flatten()
    out |= _expand(format, granularity, cols, expansion, transpose=transpose, dtype=dtype, **buffers)
    if expansion == "operand" and not values:
        del out["out"]
    return out


def _expand(
    format: str,
    granularity: str,
    cols: int,
    expansion: str,
    codes: Tensor,
    scales: Tensor,
    tensor_scale: Tensor | None = None,
    outlier_index: Tensor | None = None,
    outlier_value: Tensor | None = None,
    bounds: Tensor | None = None,
    folded_scales: Tensor | None = None,
    transpose: bool = False,
    dtype: str = "float32",
) -> dict[str, Tensor]:
    shape = [codes.shape[0], cols]
    values = _decode(format, codes, shape)
    out = {}
    if format == "mxfp4" and expansion == "operand":
        multiplier, shared = mxfp4_operand_scales(scales, 0 if transpose else 1)
        values *= groups.spread(multiplier, granularity, 32, shape)
        out["out_scales"] = (
            groups.spread(shared[None], "block", 32, [1, cols]).flatten() if transpose else shared
        )
    elif format in BLOCK_WIDTHS:
        values *= groups.spread(block_scale_values(format, scales), granularity, BLOCK_WIDTHS[format], shape)
        if expansion == "values" and tensor_scale is not None:
            values *= tensor_scale
    else:
        grouped, column = groups.to_groups(values, granularity), scales.unsqueeze(1)
        residual = None if bounds is None else _residual(grouped, outlier_index, outlier_value, bounds)
        if expansion == "values":
            grouped = grouped * column
        elif residual is not None and folded_scales is not None:
            grouped = grouped * fold_multiplier(column, folded_scales.unsqueeze(1))
        if residual is not None:
            addend = residual
            if expansion == "operand" and folded_scales is not None:
                addend = residual / folded_scales.unsqueeze(1) / real(FOLD_FACTOR)
            grouped = paddle.where(residual.abs() > real(0), grouped + addend, grouped)
        values = groups.from_groups(grouped, granularity, shape)

    values = values.T.contiguous() if transpose else values
    if expansion == "values":
        largest = real(numbers.LARGEST[dtype])
        return {"out": numbers.clamp(values, -largest, largest).astype(dtype)}
    values = numbers.pad(values, ALIGNMENT)
    if format == "nvfp4":
        return {"out": values.astype("bfloat16")}
    return out | {
        "out": numbers.encode("e5m2" if format in ("e5m2", "mxfp4") else "e4m3", values).astype("uint8")
    }


def _decode(format: str, codes: Tensor, shape: list[int]) -> Tensor:
    if 0 in shape:
        return paddle.zeros(shape, "float32")
    if format not in FP8_FORMATS:
        pairs = codes.astype("int32")
        codes = paddle.stack([pairs % whole(16), pairs // whole(16)], 2).flatten(1)[:, : shape[1]]
    return numbers.decode("e2m1" if format in BLOCK_WIDTHS else format, codes)


def _residual(grouped: Tensor, index: Tensor, value: Tensor, bounds: Tensor) -> Tensor | None:
    """Return what the clamp cut off, as a dense matrix like `grouped`."""
    if 0 in grouped.shape:
        return None
    count, size = grouped.shape
    index, value = index.astype("int64"), value.astype("float32")
    # Unused slots land in one column past the end.
    index = paddle.where(index < whole(0, "int64"), whole(size, "int64"), index)
    residuals = value - numbers.clamp(value, bounds[:, :1], bounds[:, 1:])
    return paddle.zeros([count, size + 1], "float32").put_along_axis(index, residuals, 1, broadcast=False)[
        :, :size
    ]
