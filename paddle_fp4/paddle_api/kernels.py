"""Paddle's ops without their Python wrappers: those that have none, and those on a layer's hot path."""

from __future__ import annotations

from paddle import Tensor, _C_ops
from paddle.base import core

from paddle_fp4.paddle_api import expect_attributes

expect_attributes(_C_ops, "assign", "empty", "full", "reshape", "_run_custom_op")
expect_attributes(_C_ops, "swiglu", "swiglu_grad", "gelu_grad")
expect_attributes(core, "load_op_meta_info_and_register_op")

assign, full, reshape = _C_ops.assign, _C_ops.full, _C_ops.reshape
swiglu, swiglu_grad, gelu_grad = _C_ops.swiglu, _C_ops.swiglu_grad, _C_ops.gelu_grad
run_custom_op = _C_ops._run_custom_op
register_custom_ops = core.load_op_meta_info_and_register_op


def empty(shape: list[int], like: Tensor) -> Tensor:
    """Allocate with the dtype and on the device of `like`. `paddle.empty` knows only the current device."""
    return _C_ops.empty(shape, like.dtype, like.place)
