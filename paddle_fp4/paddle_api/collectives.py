"""What a collective needs when it is started on the process group itself, not through Paddle's wrappers."""

from __future__ import annotations

import paddle
from paddle.base.core import ReduceOp

from paddle_fp4.paddle_api import expect_attributes

__all__ = ["ReduceOp", "empty"]

expect_attributes(paddle._C_ops, "empty")


def empty(shape: list[int], like: paddle.Tensor) -> paddle.Tensor:
    """`paddle.empty` knows only the current device."""
    return paddle._C_ops.empty(shape, like.dtype, like.place)
