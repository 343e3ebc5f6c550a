"""Clamping, and the outliers that compensate for it. Each row of a matrix here is a group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import paddle
from paddle import Tensor

from paddle_fp4.ops.portable import numbers
from paddle_fp4.ops.portable.constants import progression, real, whole
from paddle_fp4.ops.portable.records import index_dtype


class Clamped(NamedTuple):
    values: Tensor  # zeros in a group that is not finite
    cut: Tensor  # these values minus the original ones
    largest: Tensor  # [groups, 1], like the next two: the larger bound's magnitude
    peak: Tensor  # the largest magnitude before clamping
    poison: Tensor  # NaN for a group that is not finite, and else 0
    buffers: dict[str, Tensor]


def clamp_groups(groups: Tensor, below: int, above: int, outlier_dtype: str | None) -> Clamped:
    """Clamp each group. With an `outlier_dtype`, keep what lay outside in the buffers."""
    poison = numbers.poison(groups, 1, keepdim=True)
    groups = paddle.where(numbers.is_finite(poison), groups, real(0))
    lowest, low_index = paddle.topk(groups, below + 1, largest=False)
    highest, high_index = paddle.topk(groups, above + 1)
    low, high = lowest[:, below:] + real(0), highest[:, above:] + real(0)
    bounds, extremes = paddle.concat([low, high], 1), paddle.concat([lowest, highest], 1)
    buffers = {}
    if outlier_dtype:
        index = paddle.concat([low_index, high_index], 1)
        outside = (extremes < low) | (extremes > high)
        index, value = _in_column_order(extremes, index, outside, groups.shape[1])
        buffers = {"outlier_index": index, "outlier_value": value.astype(outlier_dtype), "bounds": bounds}
    clamped = numbers.clamp(groups, low, high)
    cut = clamped - groups
    # What lies within the bounds keeps its bits, and so the sign of a zero.
    clamped = paddle.where(cut.astype("bool"), clamped, groups)
    largest, peak = (x.abs().max(1, keepdim=True) for x in (bounds, extremes))
    return Clamped(clamped, cut, largest, peak, poison, buffers)


def _in_column_order(values: Tensor, index: Tensor, outside: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Sort the slots by index, with the unused ones last. Two are dropped: the bounds are never outside."""
    count, slots = values.shape
    past_the_end = whole(size, "int64")
    index, order = paddle.topk(paddle.where(outside, index, past_the_end), slots - 2, largest=False)
    # An NPU's take_along_axis applies every row's indices to all rows.
    flat_order = (order + progression(count, slots)).reshape([-1])
    values = values.reshape([-1]).index_select(flat_order).reshape(order.shape)
    used = index < past_the_end
    index = paddle.where(used, index, whole(-1, "int64"))
    return index.astype(index_dtype(size)), paddle.where(used, values, real(0))


def restore_cut(buffers: Mapping[str, Tensor], size: int) -> Tensor:
    """Return `Clamped.cut` from the buffers. It is +0 where nothing was cut, which subtracts as a no-op."""
    bounds, value = buffers["bounds"], buffers["outlier_value"].astype("float32")
    count = bounds.shape[0]
    cuts = numbers.clamp(value, bounds[:, :1], bounds[:, 1:]) - value
    # Unused slots, whose index is -1, land in a column before the first.
    places = buffers["outlier_index"].astype("int64") + progression(count, size + 1, 1)
    dense = paddle.scatter_nd_add(paddle.zeros([count * (size + 1)], "float32"), places.unsqueeze(2), cuts)
    return dense.reshape([count, size + 1])[:, 1:]
