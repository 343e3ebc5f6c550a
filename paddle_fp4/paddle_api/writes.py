"""Tells weight reuse of the writes to a tensor that change neither its version nor its address.

Indexing, `assign` of a tensor and nearly all in-place ops raise the version. `x.data = y`, casts and the
random initializers give it new memory. The rest leave no trace, so Paddle's functions for them are wrapped.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import paddle
from paddle import Tensor
from paddle.distributed.communication import stream
from paddle.optimizer import Optimizer

from paddle_fp4.paddle_api import expect_attributes, wrap
from paddle_fp4.paddle_api.optimizer import parameters
from paddle_fp4.paddle_api.tensors import allocation, has_data

_DenseTensor = type(Tensor().get_tensor())

# Each writes its first argument. Paddle's public functions, such as `assign` of an array and the constant
# initializer, reach them through these owners, so it does not matter how a script imported those.
_WRITERS = (
    (Tensor, ("set_value", "copy_")),
    (_DenseTensor, ("set",)),
    (paddle._C_ops, ("assign_value_", "full_", "exponential_")),
    (stream, ("broadcast", "all_reduce", "reduce", "scatter", "recv")),
)
# `minimize` and fleet's wrappers call only the second.
_STEPS = ("step", "_apply_optimize")


class Listener(Protocol):
    def written(self, start: int) -> None:
        """The allocation that starts at this address has changed."""

    def stepped(self) -> None:
        """An optimizer takes a step in the calling thread, which may also fetch weights from other ranks."""


listeners: set[Listener] = set()


@functools.cache
def report_writes() -> None:
    """From now on, tell the `listeners`. The wrappers change nothing else."""
    # All checks come first, so that a failure leaves nothing half wrapped.
    for owner, names in _WRITERS:
        expect_attributes(owner, *names)
    expect_attributes(_DenseTensor, "_ptr", "_is_initialized")
    expect_attributes(Optimizer, *_STEPS)
    for owner, names in _WRITERS:
        for name in names:
            wrap(owner, name, _write_and_report)
    _wrap_steps(Optimizer)
    Optimizer.__init_subclass__ = classmethod(_on_new_optimizer_class)


@contextlib.contextmanager
def reporting_step(optimizer: Any) -> Iterator[None]:
    """Enclose code that updates an optimizer's parameters."""
    # Before, so that cached weights are freed ahead of the step's own memory; after, as a closure makes more.
    _report_step(optimizer)
    try:
        yield
    finally:
        _report_step(optimizer)


def _wrap_steps(optimizer_class: Any) -> None:
    """Wrap the methods that take a step, in a class and in all its subclasses."""
    for name in _STEPS:
        if name in vars(optimizer_class):
            wrap(optimizer_class, name, _step_and_report)
    for subclass in optimizer_class.__subclasses__():
        _wrap_steps(subclass)


def _on_new_optimizer_class(optimizer_class: Any, **kwargs: Any) -> None:
    super(Optimizer, optimizer_class).__init_subclass__(**kwargs)
    _wrap_steps(optimizer_class)


def _step_and_report(stock: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    with reporting_step(optimizer):
        return stock(optimizer, *args, **kwargs)


def _write_and_report(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **kwargs)
    if listeners:
        _report_write(args[0] if args else kwargs.get("tensor"))
    return result


def _report_step(optimizer: Any) -> None:
    for listener in tuple(listeners):
        listener.stepped()
    if listeners and getattr(optimizer, "_parameter_list", None):
        for parameter in parameters(optimizer):
            _report_write(parameter)


def _report_write(tensor: Any) -> None:
    if isinstance(tensor, Tensor) and tensor.is_dense() and has_data(tensor):
        start = allocation(tensor)
    elif isinstance(tensor, _DenseTensor) and tensor._is_initialized():
        start = tensor._ptr()
    else:
        return
    for listener in tuple(listeners):
        listener.written(start)
