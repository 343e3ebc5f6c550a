"""Records: a row's codes, scales and outliers in one row of int32, as the native `place_records` has them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_fp4.core.formats import BLOCK_WIDTHS, FP8_FORMATS
from paddle_fp4.ops.portable.numbers import item_bytes, pad, reinterpret
from paddle_fp4.ops.portable.pieces import concat_pieces, rows_of, spans
from paddle_fp4.paddle_api.amp import exact_ops

_RECORD_WORDS = 4  # a record's length is a multiple of this


class _Field(NamedTuple):
    dtype: Any
    length: int | None  # None for a buffer of shape [rows]


def index_dtype(group_size: int) -> str:
    """Return the dtype of an outlier's index."""
    if group_size <= 1 << 15:
        return "int16"
    return "int32" if group_size <= 1 << 31 else "int64"


def _fields(
    format: str, granularity: str, cols: int, capacity: int, outlier_dtype: Any, own_tensor_scales: bool
) -> dict[str, _Field]:
    """Return a record's fields, in order."""
    if granularity not in ("token", "block"):
        raise ValueError(f"Records need granularity='token' or 'block', not {granularity!r}.")
    fields = {"codes": _Field("uint8", cols if format in FP8_FORMATS else (cols + 1) // 2)}
    if format in BLOCK_WIDTHS:
        fields["scales"] = _Field("uint8", math.ceil(cols / BLOCK_WIDTHS[format]))
    else:
        fields["scales"] = _Field("float32", None)
    if own_tensor_scales:
        fields["tensor_scale"] = _Field("float32", 1)
    if capacity:
        fields["bounds"] = _Field("float32", 2)
        if format not in FP8_FORMATS:
            fields["folded_scales"] = _Field("float32", None)
        fields["outlier_value"] = _Field(outlier_dtype, capacity)
        fields["outlier_index"] = _Field(index_dtype(cols), capacity)
    return fields


def _resized(x: Tensor, length: int) -> Tensor:
    """Cut or pad the rows. An NPU can do neither to integers narrower than 32 bits."""
    if x.shape[1] == length:
        return x
    wide = x.astype("int32") if x.dtype in (paddle.uint8, paddle.int16) else x
    return (wide[:, :length] if length < x.shape[1] else pad(wide, length)).astype(x.dtype)


def as_int32_rows(x: Tensor) -> Tensor:
    """Return a matrix's rows as int32, padded with zeros."""
    length = x.shape[1] + -x.shape[1] % max(4 // item_bytes(x.dtype), 1)
    parts = [None] if length == x.shape[1] else spans(*x.shape)
    return reinterpret(concat_pieces(lambda rows: _resized(rows_of(x, rows), length), parts), "int32")


def read_codes(words: Tensor, format: str, columns: range) -> Tensor:
    """Return some columns' codes, from rows that begin with the codes. They start at a multiple of 8."""
    first, last = columns.start, columns.stop  # as bytes
    if format not in FP8_FORMATS:
        first, last = first // 2, (last + 1) // 2
    return _resized(
        reinterpret(words[:, first // 4 : math.ceil(last / 4)], "uint8"), last - first
    ).contiguous()


def join_records(format: str, granularity: str, cols: int, buffers: Mapping[str, Tensor]) -> Tensor:
    """Return int32 [rows, words]. nvfp4's tensor scale goes in if it is [rows, 1]."""
    rows = buffers["codes"].shape[0]
    outliers = buffers.get("outlier_value")
    capacity, outlier_dtype = (0, None) if outliers is None else (outliers.shape[1], outliers.dtype)
    own_scales = "tensor_scale" in buffers and buffers["tensor_scale"].ndim == 2
    fields = _fields(format, granularity, cols, capacity, outlier_dtype, own_scales)
    parts = []
    with exact_ops():
        for name, field in fields.items():
            parts.append(as_int32_rows(buffers[name].unsqueeze(1) if field.length is None else buffers[name]))
        words = sum(part.shape[1] for part in parts)
        padding = -words % _RECORD_WORDS if words else _RECORD_WORDS  # a record is never empty
        if padding:
            parts.append(paddle.zeros([rows, padding], "int32"))
        return paddle.concat(parts, 1) if rows else paddle.zeros([0, words + padding], "int32")


def split_records(
    format: str,
    granularity: str,
    cols: int,
    records: Tensor,
    capacity: int = 0,
    outlier_dtype: Any = "float32",
    own_tensor_scales: bool = False,
    with_codes: bool = True,
) -> dict[str, Tensor]:
    """Undo `join_records`."""
    fields = _fields(format, granularity, cols, capacity, outlier_dtype, own_tensor_scales)
    buffers = {}
    start = 0
    with exact_ops():
        for name, (dtype, length) in fields.items():
            count = 1 if length is None else length
            stop = start + math.ceil(count * item_bytes(dtype) / 4)
            if with_codes or name != "codes":
                field = _resized(reinterpret(records[:, start:stop], dtype), count).contiguous()
                buffers[name] = field.squeeze(1) if length is None else field
            start = stop
    return buffers
