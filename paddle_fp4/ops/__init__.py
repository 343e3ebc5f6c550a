"""Ops on Paddle tensors: the custom ops where they exist, and plain Paddle ops elsewhere."""

from paddle_fp4.ops.select import describe, ops_for, ops_on

__all__ = ["describe", "ops_for", "ops_on"]
