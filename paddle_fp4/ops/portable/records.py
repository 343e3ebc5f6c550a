"""Records: all that belongs to a packed row in one row of int32, as `place_records` lays it out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.core.formats import BLOCK_WIDTHS, FP8_FORMATS
from paddle_fp4.ops.portable.bits import item_bytes, reinterpret
from paddle_fp4.ops.portable.numbers import pad
from paddle_fp4.ops.portable.pieces import joined, rows_of, spans
from paddle_fp4.paddle_api.amp import exact_ops

_RECORD_WORDS = 4  # a record's length is a multiple of this


def index_dtype(group_size: int) -> str:
    return "int16" if group_size <= 1 << 15 else "int32" if group_size <= 1 << 31 else "int64"


def _fields(
    format: str, granularity: str, cols: int, capacity: int, outlier_dtype: Any, own_tensor_scales: bool
) -> dict[str, tuple[Any, int | None]]:
    """Return each field's dtype and length, in order. A length of None is a buffer of shape [rows]."""
    if granularity not in ("token", "block"):
        raise ValueError(f"Records need granularity='token' or 'block', not {granularity!r}.")
    fields: dict[str, tuple[Any, int | None]] = {
        "codes": ("uint8", cols if format in FP8_FORMATS else (cols + 1) // 2),
        "scales": ("uint8", -(-cols // BLOCK_WIDTHS[format]))
        if format in BLOCK_WIDTHS
        else ("float32", None),
    }
    if own_tensor_scales:
        fields["tensor_scale"] = ("float32", 1)
    if capacity:
        fields["bounds"] = ("float32", 2)
        if format not in FP8_FORMATS:
            fields["folded_scales"] = ("float32", None)
        fields |= {"outlier_value": (outlier_dtype, capacity), "outlier_index": (index_dtype(cols), capacity)}
    return fields


def _resized(x: Tensor, length: int) -> Tensor:
    """Cut or pad the rows. An NPU can do neither to integers narrower than 32 bits."""
    if x.shape[1] == length:
        return x
    wide = x.astype("int32") if x.dtype in (paddle.uint8, paddle.int16) else x
    return (wide[:, :length] if length < x.shape[1] else pad(wide, length)).astype(x.dtype)


def as_words(x: Tensor) -> Tensor:
    """Return a matrix's rows as int32, padded with zeros."""
    length = x.shape[1] + -x.shape[1] % max(4 // item_bytes(x.dtype), 1)
    parts = [None] if length == x.shape[1] else spans(*x.shape)
    return reinterpret(joined(lambda rows: _resized(rows_of(x, rows), length), parts), "int32")


def read_codes(words: Tensor, format: str, start: int, stop: int) -> Tensor:
    """Return the codes of these columns, from rows that begin with the codes. `start` is a multiple of 8."""
    first, last = (start, stop) if format in FP8_FORMATS else (start // 2, (stop + 1) // 2)
    return _resized(reinterpret(words[:, first // 4 : -(-last // 4)], "uint8"), last - first).contiguous()


def join_records(format: str, granularity: str, cols: int, buffers: Mapping[str, Tensor]) -> Tensor:
    """Return int32 [rows, words]. nvfp4's tensor scale goes in if it is [rows, 1]."""
    rows, value = buffers["codes"].shape[0], buffers.get("outlier_value")
    capacity, outlier_dtype = (0, None) if value is None else (value.shape[1], value.dtype)
    own_scales = "tensor_scale" in buffers and buffers["tensor_scale"].ndim == 2
    parts = []
    with exact_ops():
        for name, (_, length) in _fields(
            format, granularity, cols, capacity, outlier_dtype, own_scales
        ).items():
            parts.append(as_words(buffers[name].unsqueeze(1) if length is None else buffers[name]))
        words = sum(part.shape[1] for part in parts)
        if padding := -words % _RECORD_WORDS if words else _RECORD_WORDS:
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
    """Return the separate buffers."""
    buffers, start = {}, 0
    with exact_ops():
        for name, (dtype, length) in _fields(
            format, granularity, cols, capacity, outlier_dtype, own_tensor_scales
        ).items():
            count = 1 if length is None else length
            stop = start + -(-count * item_bytes(dtype) // 4)
            if with_codes or name != "codes":
                field = _resized(reinterpret(records[:, start:stop], dtype), count).contiguous()
                buffers[name] = field.squeeze(1) if length is None else field
            start = stop
    return buffers
