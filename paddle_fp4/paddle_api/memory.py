"""Measures memory where Paddle has no public way: on the host, and in the inputs that `recompute` keeps."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.autograd import saved_tensors_hooks
from paddle.base import core

from paddle_fp4.paddle_api import expect, expect_attributes

expect_attributes(core, *(f"host_memory_stat_{name}_value" for name in ("current", "peak", "reset_peak")))


# With no argument, Paddle reads the first device of a plugin, whichever is current.
def allocated_bytes() -> int:
    """Return the bytes that tensors take on the current device."""
    if paddle.get_device() == "cpu":
        return int(core.host_memory_stat_current_value("Allocated", 0))
    return int(paddle.device.memory_allocated(paddle.get_device()))


def peak_bytes() -> int:
    """Return the most bytes that tensors have taken on the current device since `reset_peak`."""
    if paddle.get_device() == "cpu":
        return int(core.host_memory_stat_peak_value("Allocated", 0))
    return int(paddle.device.max_memory_allocated(paddle.get_device()))


def reset_peak() -> None:
    if paddle.get_device() == "cpu":
        core.host_memory_stat_reset_peak_value("Allocated", 0)
    else:
        paddle.device.reset_max_memory_allocated(paddle.get_device())


@contextlib.contextmanager
def hooks_around_recompute(hooks: saved_tensors_hooks) -> Iterator[list[Any]]:
    """Turn on saved-tensor `hooks`, and yield a list of the inputs that recomputations keep meanwhile.

    `recompute(use_reentrant=False)` saves nothing: it turns on hooks of its own, which hold its inputs in a
    closure. Paddle's hooks don't nest, so this turns `hooks` on again after each of those.
    """
    enter, leave = saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__
    stack = [hooks]
    kept_inputs: list[Any] = []

    def enter_inner(inner: saved_tensors_hooks) -> None:
        if stack[-1] is hooks:
            variables = inspect.getclosurevars(inner.unpack_hook).nonlocals
            if inner.unpack_hook.__module__.startswith("paddle.distributed.fleet.recompute"):
                expect("args" in variables, "recompute's hooks hold its inputs as `args`")
            kept_inputs.extend(paddle.utils.flatten([variables.get("args"), variables.get("kwargs")]))
        leave(stack[-1])
        stack.append(inner)
        enter(inner)

    def leave_inner(inner: saved_tensors_hooks, *_: object) -> None:
        leave(stack.pop())
        enter(stack[-1])

    enter(hooks)
    saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__ = enter_inner, leave_inner
    try:
        yield kept_inputs
    finally:
        saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__ = enter, leave
        leave(hooks)
