"""A matrix seen as one row for each group that shares a scale."""

from __future__ import annotations

from paddle import Tensor


def to_groups(matrix: Tensor, granularity: str) -> Tensor:
    if granularity == "tensor":
        return matrix.flatten().unsqueeze(0)
    return matrix.T.contiguous() if granularity == "channel" else matrix


def from_groups(groups: Tensor, granularity: str, shape: list[int]) -> Tensor:
    return groups.T.contiguous() if granularity == "channel" else groups.reshape(shape)


def spread(blocks: Tensor, granularity: str, width: int, shape: list[int]) -> Tensor:
    """Repeat one value a block, or a tile, over its elements."""
    height = 16 if granularity == "tile" else 1
    rows, cols = blocks.shape
    repeated = (
        blocks.reshape([rows, 1, cols, 1]).tile([1, height, 1, width]).reshape([rows * height, cols * width])
    )
    return repeated[: shape[0], : shape[1]].contiguous()
