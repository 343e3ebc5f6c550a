"""The groups of a matrix's values that share a scale."""

from __future__ import annotations

from paddle import Tensor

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


def spread(blocks: Tensor, granularity: str, width: int, shape: list[int]) -> Tensor:
    """Repeat one value a block, or a tile, over its elements."""
    height = 16 if granularity == "tile" else 1
    rows, cols = blocks.shape
    repeated = blocks.reshape([rows, 1, cols, 1]).expand([rows, height, cols, width])
    return repeated.reshape([rows * height, cols * width])[: shape[0], : shape[1]].contiguous()
