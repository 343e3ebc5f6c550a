"""Prepares a user's rows for sending: joins a QuantizedTensor's buffers into one, and reads row counts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from paddle import Tensor

from paddle_fp4.core.protocols import Ops
from paddle_fp4.core.tensor import Matrix, QuantizedTensor
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.portable import join_records, split_records


def ops_of(x: Matrix) -> Ops:
    return x.ops if isinstance(x, QuantizedTensor) else ops_for(x)


def check_gatherable(x: QuantizedTensor) -> None:
    if x.transposed or x.granularity in ("channel", "tile"):
        raise ValueError(
            f"A tensor quantized by {x.granularity} has scales that span its rows, so it can't be "
            "gathered packed. Quantize it by token, by tensor or in blocks."
        )
    if x.granularity == "tensor" and x.capacity:
        raise ValueError(
            "A tensor whose outliers were chosen over all its rows can't be gathered packed. "
            "Quantize it by token, or pass compensate=False."
        )


def to_records(x: Matrix) -> Matrix:
    """Return `x` with all that belongs to a row in one record, so that it travels as one buffer.

    Each row gets its own copy of a tensor-wide scale, which may differ from rank to rank.
    """
    if not isinstance(x, QuantizedTensor):
        return x
    buffers, granularity, (rows, cols) = dict(x.buffers), x.granularity, x.shape
    if granularity == "tensor":
        buffers["scales"], granularity = x.scales.tile([rows]), "token"
    if x.tensor_scale is not None and len(x.tensor_scale.shape) == 1:
        buffers["tensor_scale"] = x.tensor_scale.tile([rows, 1])
    return replace(
        x, granularity=granularity, buffers={"records": join_records(x.format, granularity, cols, buffers)}
    )


def from_records(x: Matrix) -> Matrix:
    """The reverse of `to_records`."""
    if not isinstance(x, QuantizedTensor):
        return x
    return replace(
        x,
        buffers=split_records(
            **x.layout, records=x.buffers["records"], own_tensor_scales=x.format == "nvfp4"
        ),
    )


def read_counts(name: str, given: Any, rows: int | None = None) -> np.ndarray:
    """Return a list's or a tensor's counts on the host. With `rows`, they must add up to that."""
    counts = given.numpy() if isinstance(given, Tensor) else np.asarray(given)
    if counts.dtype.kind not in "iu" or counts.dtype == np.uint16 or not counts.ndim:  # uint16 is bfloat16
        raise TypeError(f"{name}={counts.tolist()!r} is not a list or a tensor of whole numbers.")
    values = counts.ravel().tolist()  # on so few, Python's min and sum are quicker than NumPy's
    if min(values, default=0) < 0:
        raise ValueError(f"{name}={counts.tolist()} has a negative count.")
    if rows is not None and sum(values) != rows:
        raise ValueError(f"{name}={counts.tolist()} adds up to {sum(values)}, and x has {rows} rows.")
    return counts.astype("int64", copy=False)
