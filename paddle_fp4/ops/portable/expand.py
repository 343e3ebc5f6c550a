"""The op expand, which turns packed codes into values or into a GEMM operand."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import reduce

import paddle
from paddle import Tensor

from paddle_fp4.core.formats import BLOCK_WIDTHS, FP8_FORMATS
from paddle_fp4.ops.portable import groups, numbers, operands
from paddle_fp4.ops.portable.constants import f32, i32
from paddle_fp4.ops.portable.groups import restore_clamp_error
from paddle_fp4.ops.portable.pieces import Span, columns_of, concat_pieces, rows_of, spans
from paddle_fp4.ops.portable.records import as_int32_rows, read_codes, split_records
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
    as_bytes: bool = False,
    amaxes: bool = False,
    **buffers: Tensor,
) -> dict[str, Tensor]:
    """With `as_bytes`, an FP8 operand is held as bytes like a native one, and not as bf16."""
    if records is not None:
        own_scales = format == "nvfp4" and "tensor_scale" not in buffers
        buffers |= split_records(
            format, granularity, cols, records, capacity, outlier_dtype, own_scales, with_codes=False
        )
    packed = buffers["codes"] if records is None else records
    parts = spans(cols, packed.shape[0]) if transpose else spans(packed.shape[0], cols)
    if "bounds" in buffers and granularity != "token":
        parts = [None]  # the outliers' indices run over the whole group
    words = as_int32_rows(packed) if records is None and transpose and len(parts) > 1 else records
    amaxes_of_pieces: list[Tensor] = []

    def piece(span: Span) -> Tensor:
        columns = range(cols)
        if span is None:
            of_piece = dict(buffers)
        elif transpose:
            columns = span
            of_piece = _columns(buffers, span, format, granularity)
        else:
            of_piece = _rows(buffers, span, granularity)
        if words is not None:
            of_piece["codes"] = read_codes(words if transpose else rows_of(words, span), format, columns)
        if expansion == "operand":
            return _operand(format, granularity, len(columns), of_piece, transpose, as_bytes)
        matrix = _values(format, granularity, len(columns), of_piece)
        largest = numbers.LARGEST[dtype]
        matrix = numbers.clamp(matrix.T.contiguous() if transpose else matrix, f32(-largest), f32(largest))
        if amaxes:
            amaxes_of_pieces.append(numbers.amax_bits(matrix, 0 if transpose else 1))
        return numbers.narrow(matrix, dtype)

    if expansion == "values":
        out = {"out": concat_pieces(piece, parts)}
        if amaxes and transpose:
            out["row_amaxes"] = reduce(paddle.maximum, amaxes_of_pieces)
        elif amaxes:
            out["row_amaxes"] = paddle.concat(amaxes_of_pieces)
        return out
    out = {"out": concat_pieces(piece, parts)} if values else {}
    scales = operands.operand_scales(format, cols, buffers, transpose, from_records=records is not None)
    return out if scales is None else out | {"out_scales": scales}


def _rows(buffers: Mapping[str, Tensor], span: range, granularity: str) -> dict[str, Tensor]:
    """Return the buffers of some rows."""
    by_row = {name for name, x in buffers.items() if x.ndim == 2 or granularity == "token"}
    selected = {
        name: rows_of(x, span) if name in by_row and name != "scales" else x for name, x in buffers.items()
    }
    if "scales" in by_row:
        height = 16 if granularity == "tile" else 1
        selected["scales"] = rows_of(
            buffers["scales"], range(span.start // height, math.ceil(span.stop / height))
        )
    return selected


def _columns(buffers: Mapping[str, Tensor], span: range, format: str, granularity: str) -> dict[str, Tensor]:
    """Return the buffers of some columns, except the codes."""
    selected = dict(buffers)
    if width := BLOCK_WIDTHS.get(format):
        blocks = range(span.start // width, math.ceil(span.stop / width))
        # An NPU can't slice uint8.
        selected["scales"] = columns_of(selected["scales"].astype("int32"), blocks)
    elif granularity == "channel":
        selected["scales"] = rows_of(selected["scales"], span)
    if "outlier_index" in selected:
        index = selected["outlier_index"].astype("int32") - i32(span.start)
        inside = (index >= i32(0)) & (index < i32(len(span)))
        selected["outlier_index"] = paddle.where(inside, index, i32(-1))
    return selected


def _decode(format: str, codes: Tensor, cols: int) -> Tensor:
    if format in FP8_FORMATS:
        return numbers.decode(format, codes)
    return numbers.decode_pairs("e2m1" if format in BLOCK_WIDTHS else format, codes, cols)


def _values(format: str, granularity: str, cols: int, buffers: Mapping[str, Tensor]) -> Tensor:
    values = _decode(format, buffers["codes"], cols)
    scales = buffers["scales"]
    if format in BLOCK_WIDTHS:
        values *= groups.repeat_over_blocks(
            block_scale_values(format, scales), granularity, BLOCK_WIDTHS[format], values.shape
        )
        return values * buffers["tensor_scale"] if format == "nvfp4" else values
    values *= scales.unsqueeze(1) if granularity == "token" else scales
    if "bounds" not in buffers or 0 in values.shape:
        return values
    clamp_error = restore_clamp_error(buffers, int(values.size) // scales.shape[0])
    return values - groups.from_groups(clamp_error, granularity, values.shape)


def _operand(
    format: str, granularity: str, cols: int, buffers: Mapping[str, Tensor], transpose: bool, as_bytes: bool
) -> Tensor:
    values = _decode(format, buffers["codes"], cols)
    scales = buffers["scales"]
    if format in BLOCK_WIDTHS:
        return operands.block_operand(format, granularity, values, scales, transpose, as_bytes)
    if "folded_scales" in buffers and 0 not in values.shape:
        clamp_error = restore_clamp_error(buffers, cols)
        values = operands.fold(
            values, clamp_error, scales.unsqueeze(1), buffers["folded_scales"].unsqueeze(1)
        )
    if as_bytes:
        return operands.lay_out(
            numbers.encode("e5m2" if format == "e5m2" else "e4m3", values), transpose, "uint8"
        )
    return operands.lay_out(values, transpose)
