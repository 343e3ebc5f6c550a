"""Groups, whose values share a scale: their shapes, their clamping, and the outliers that it cuts off."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import paddle
from paddle import Tensor

from paddle_fp4.ops.portable import numbers
from paddle_fp4.ops.portable.constants import arange_column, f32, i64
from paddle_fp4.ops.portable.records import index_dtype

# The axis along which a group lies.
AXES = {"tensor": None, "token": 1, "channel": 0}


def to_groups(matrix: Tensor, granularity: str) -> Tensor:
    """Return one row for each group."""
    if granularity == "tensor":
        return matrix.reshape([1, -1])
    return matrix.T.contiguous() if granularity == "channel" else matrix


def from_groups(groups: Tensor, granularity: str, shape: list[int]) -> Tensor:
    if granularity == "tensor":
        return groups.reshape(shape)
    return groups.T.contiguous() if granularity == "channel" else groups


def repeat_over_blocks(blocks: Tensor, granularity: str, width: int, shape: list[int]) -> Tensor:
    """Repeat each block's value, or each tile's, over its elements."""
    height = 16 if granularity == "tile" else 1
    rows, cols = blocks.shape
    repeated = blocks.reshape([rows, 1, cols, 1]).expand([rows, height, cols, width])
    return repeated.reshape([rows * height, cols * width])[: shape[0], : shape[1]].contiguous()


class Clamped(NamedTuple):
    """Clamped groups, one in each row."""

    values: Tensor  # zeros in a group that is not finite
    clamp_error: Tensor  # these values minus the original ones
    amax: Tensor  # [groups, 1], like the next two
    unclamped_amax: Tensor
    nan_if_not_finite: Tensor  # and else 0
    buffers: dict[str, Tensor]


def clamp_groups(groups: Tensor, below: int, above: int, outlier_dtype: str | None) -> Clamped:
    """Clamp the `below` smallest and the `above` largest values of each row.

    With an `outlier_dtype`, those values are kept in the buffers.
    """
    nan_if_not_finite = numbers.nan_if_not_finite(groups, 1, keepdim=True)
    groups = paddle.where(numbers.is_finite(nan_if_not_finite), groups, f32(0))
    lowest, low_index = paddle.topk(groups, below + 1, largest=False)
    highest, high_index = paddle.topk(groups, above + 1)
    # Adding zero turns -0 into +0.
    low = lowest[:, below:] + f32(0)
    high = highest[:, above:] + f32(0)
    bounds = paddle.concat([low, high], 1)
    extremes = paddle.concat([lowest, highest], 1)
    buffers = {}
    if outlier_dtype:
        index = paddle.concat([low_index, high_index], 1)
        outside = (extremes < low) | (extremes > high)
        index, value = _in_column_order(extremes, index, outside, groups.shape[1])
        buffers = {"outlier_index": index, "outlier_value": value.astype(outlier_dtype), "bounds": bounds}
    clamped = numbers.clamp(groups, low, high)
    clamp_error = clamped - groups
    # What lies within the bounds keeps its bits, and so the sign of a zero.
    clamped = paddle.where(clamp_error.astype("bool"), clamped, groups)
    amax = bounds.abs().max(1, keepdim=True)
    unclamped_amax = extremes.abs().max(1, keepdim=True)
    return Clamped(clamped, clamp_error, amax, unclamped_amax, nan_if_not_finite, buffers)


def _in_column_order(values: Tensor, index: Tensor, outside: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Sort the outliers by index, with unused slots last. The bounds' own two slots are dropped."""
    count, slots = values.shape
    past_the_end = i64(size)
    index, order = paddle.topk(paddle.where(outside, index, past_the_end), slots - 2, largest=False)
    # An NPU's take_along_axis applies every row's indices to all rows.
    flat_order = (order + arange_column(count, slots)).reshape([-1])
    values = values.reshape([-1]).index_select(flat_order).reshape(order.shape)
    used = index < past_the_end
    index = paddle.where(used, index, i64(-1))
    return index.astype(index_dtype(size)), paddle.where(used, values, f32(0))


def restore_clamp_error(buffers: Mapping[str, Tensor], size: int) -> Tensor:
    """Return `Clamped.clamp_error` from the buffers. Its zeros are +0, so subtracting them changes no bit."""
    bounds = buffers["bounds"]
    value = buffers["outlier_value"].astype("float32")
    count = bounds.shape[0]
    errors = numbers.clamp(value, bounds[:, :1], bounds[:, 1:]) - value
    # Unused slots, whose index is -1, land in a column before the first.
    positions = buffers["outlier_index"].astype("int64") + arange_column(count, size + 1, 1)
    dense = paddle.scatter_nd_add(
        paddle.zeros([count * (size + 1)], "float32"), positions.unsqueeze(2), errors
    )
    return dense.reshape([count, size + 1])[:, 1:]
