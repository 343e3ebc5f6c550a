"""The op expand."""

from __future__ import annotations

from collections.abc import Mapping

from paddle import Tensor

from paddle_fp4.core.formats import BLOCK_WIDTHS, FP8_FORMATS
from paddle_fp4.ops.portable import groups, numbers, operands
from paddle_fp4.ops.portable.constants import real
from paddle_fp4.ops.portable.outliers import restore_cut
from paddle_fp4.ops.portable.records import split_records
from paddle_fp4.ops.portable.scales import block_scale_values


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
    if records is not None:
        own_scales = format == "nvfp4" and "tensor_scale" not in buffers
        buffers |= split_records(format, granularity, cols, records, capacity, outlier_dtype, own_scales)
    if expansion == "values":
        found, largest = _values(format, granularity, cols, buffers), numbers.LARGEST[dtype]
        found = numbers.clamp(found.T.contiguous() if transpose else found, real(-largest), real(largest))
        return {"out": numbers.narrow(found, dtype)}
    out = {"out": _operand(format, granularity, cols, buffers, transpose)} if values else {}
    scales = operands.operand_scales(format, cols, buffers, transpose, joined=records is not None)
    return out if scales is None else out | {"out_scales": scales}


def _decode(format: str, codes: Tensor, cols: int) -> Tensor:
    if format in FP8_FORMATS:
        return numbers.decode(format, codes)
    return numbers.decode_pairs("e2m1" if format in BLOCK_WIDTHS else format, codes, cols)


def _values(format: str, granularity: str, cols: int, buffers: Mapping[str, Tensor]) -> Tensor:
    values, scales = _decode(format, buffers["codes"], cols), buffers["scales"]
    if format in BLOCK_WIDTHS:
        values *= groups.spread(
            block_scale_values(format, scales), granularity, BLOCK_WIDTHS[format], values.shape
        )
        return values * buffers["tensor_scale"] if format == "nvfp4" else values
    values *= scales.unsqueeze(1) if granularity == "token" else scales
    if "bounds" not in buffers or 0 in values.shape:
        return values
    cut = restore_cut(buffers, int(values.size) // scales.shape[0])
    return values - groups.from_groups(cut, granularity, values.shape)


def _operand(
    format: str, granularity: str, cols: int, buffers: Mapping[str, Tensor], transpose: bool
) -> Tensor:
    values, scales = _decode(format, buffers["codes"], cols), buffers["scales"]
    if format in BLOCK_WIDTHS:
        return operands.block_operand(format, granularity, values, scales, transpose)
    if "folded_scales" in buffers and 0 not in values.shape:
        cut = restore_cut(buffers, cols)
        values = operands.fold(values, cut, scales.unsqueeze(1), buffers["folded_scales"].unsqueeze(1))
    return operands.lay_out(values, transpose)
