"""Measures the memory that a forward pass keeps for backward."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import paddle
from paddle import Tensor
from paddle.autograd import saved_tensors_hooks

Output = TypeVar("Output")


@dataclass(eq=False)
class _Kept:
    """Lives as long as the graph node that saved the tensor."""

    tensor: Any


def measure_kept(model: paddle.nn.Layer, forward: Callable[[], Output]) -> tuple[Output, int]:
    """Call `forward`, and return its output with the bytes that the output's graph keeps for backward.

    Each storage counts once and whole, however many layers keep views of it. The model's parameters and
    buffers don't count, and copies of them (packed or cast) do. Backward may follow as usual.
    """
    saved: weakref.WeakSet[_Kept] = weakref.WeakSet()

    def pack(tensor: Any) -> _Kept:
        if isinstance(tensor, Tensor) and not tensor.is_leaf:
            # An op's own output would hold the node that holds it, and neither would ever be freed.
            tensor = tensor.detach()
            tensor.stop_gradient = False
        saved.add(kept := _Kept(tensor))
        return kept

    with _outermost(saved_tensors_hooks(pack, lambda kept: kept.tensor)) as recompute_inputs:
        output = forward()
    own = _storages([*model.parameters(), *model.buffers()])
    held = _storages([*(kept.tensor for kept in saved), *recompute_inputs])
    return output, sum(size for address, size in held.items() if address not in own)


def _storages(values: Iterable[Any]) -> dict[int, int]:
    """The size in bytes of each distinct storage behind the tensors among `values`, by its address."""
    tensors = (x for x in values if isinstance(x, Tensor) and x._is_initialized())
    return {x.data_ptr() - x._offset(): x._holder_size() for x in tensors}


@contextlib.contextmanager
def _outermost(hooks: saved_tensors_hooks) -> Iterator[list[Any]]:
    """Keep `hooks` on around `recompute(use_reentrant=False)`, and list what that keeps instead of saving.

    It has hooks of its own, which hold its inputs in a closure, and Paddle's hooks don't nest.
    """
    enter, leave = saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__
    stack = [hooks]
    held: list[Any] = []

    def enter_inner(inner: saved_tensors_hooks) -> None:
        if stack[-1] is hooks:
            variables = inspect.getclosurevars(inner.unpack_hook).nonlocals
            held.extend(paddle.utils.flatten([variables.get("args"), variables.get("kwargs")]))
        leave(stack[-1])
        stack.append(inner)
        enter(inner)

    def leave_inner(inner: saved_tensors_hooks, *_: object) -> None:
        leave(stack.pop())
        enter(stack[-1])

    enter(hooks)
    saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__ = enter_inner, leave_inner
    try:
        yield held
    finally:
        saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__ = enter, leave
        leave(hooks)
