"""Measures the memory that a forward pass keeps for backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import paddle
from paddle import Tensor
from paddle.autograd import saved_tensors_hooks

from paddle_fp4.paddle_api.memory import hooks_around_recompute
from paddle_fp4.paddle_api.tensors import has_data, storage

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

    with hooks_around_recompute(saved_tensors_hooks(pack, lambda kept: kept.tensor)) as recompute_inputs:
        output = forward()
    own = _storages([*model.parameters(), *model.buffers()])
    held = _storages([*(kept.tensor for kept in saved), *recompute_inputs])
    return output, sum(size for address, size in held.items() if address not in own)


def own_bytes(model: paddle.nn.Layer) -> int:
    """The bytes of the model's parameters and buffers."""
    return sum(_storages([*model.parameters(), *model.buffers()]).values())


def _storages(values: Iterable[Any]) -> dict[int, int]:
    """The size in bytes of each distinct storage behind the tensors among `values`, by its address."""
    return dict(storage(x) for x in values if isinstance(x, Tensor) and has_data(x))
