"""Measures training's memory: what a forward pass saves for backward, and the bytes of each parameter."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import paddle
from paddle import Tensor
from paddle.autograd import saved_tensors_hooks

from paddle_fp4.optim.adamw import AdamW
from paddle_fp4.optim.blocks import BLOCK
from paddle_fp4.optim.gradients import fp8_gradient_of
from paddle_fp4.paddle_api.memory import hooks_around_recompute
from paddle_fp4.paddle_api.optimizer import innermost, keeps_gradient, local_part, master_weights
from paddle_fp4.paddle_api.tensors import has_data, storage

Output = TypeVar("Output")


@dataclass(eq=False)
class _Saved:
    """Lives as long as the graph node that saved the tensor."""

    tensor: Any


def measure_kept(model: paddle.nn.Layer, forward: Callable[[], Output]) -> tuple[Output, int]:
    """Call `forward`, and return its output with the bytes that the output's graph keeps for backward.

    Each storage counts once and in full, however many layers keep views of it. The model's parameters and
    buffers don't count, and copies of them (packed or cast) do. Backward may follow as usual.
    """
    saved: weakref.WeakSet[_Saved] = weakref.WeakSet()

    def pack(tensor: Any) -> _Saved:
        if isinstance(tensor, Tensor) and not tensor.is_leaf:
            # An op's own output would hold the node that holds it, and neither would ever be freed.
            tensor = tensor.detach()
            tensor.stop_gradient = False
        entry = _Saved(tensor)
        saved.add(entry)
        return entry

    with hooks_around_recompute(saved_tensors_hooks(pack, lambda entry: entry.tensor)) as recompute_inputs:
        output = forward()
    model_storages = _storages([*model.parameters(), *model.buffers()])
    tensors = _storages([*(entry.tensor for entry in saved), *recompute_inputs])
    return output, sum(size for address, size in tensors.items() if address not in model_storages)


def model_bytes(model: paddle.nn.Layer) -> int:
    """The bytes of the model's parameters and buffers."""
    return sum(_storages([*model.parameters(), *model.buffers()]).values())


def _storages(values: Iterable[Any]) -> dict[int, int]:
    """The size in bytes of each distinct storage behind the tensors among `values`, by its address."""
    return dict(storage(x) for x in values if isinstance(x, Tensor) and has_data(x))


def bytes_per_parameter(parameters: Iterable[Tensor], optimizer: Any) -> float:
    """Return this rank's bytes of weight, gradient and optimizer state for each trainable value.

    The optimizer, which may be a stock one or wrapped by fleet, must have taken a step.
    """
    trained = [parameter for parameter in parameters if not parameter.stop_gradient]
    total = sum(map(_bytes, (*_state(innermost(optimizer)), *map(local_part, trained))))
    total += sum(_gradient_bytes(parameter) for parameter in trained if keeps_gradient(optimizer, parameter))
    return total / sum(math.prod(parameter.shape) for parameter in trained)


def _state(optimizer: Any) -> list[Tensor]:
    if isinstance(optimizer, AdamW):
        # Not from `state_dict`, which may convert the moments to Paddle's float32.
        states = optimizer._store.states.items()
        tensors = [tensor for name, moments in states for tensor in moments.own_entries(name).values()]
    else:
        tensors = [value for value in optimizer.state_dict().values() if isinstance(value, Tensor)]
    return [*tensors, *master_weights(optimizer).values()]


def _bytes(tensor: Tensor) -> int:
    return int(math.prod(tensor.shape) * tensor.element_size())


def _gradient_bytes(parameter: Tensor) -> int:
    if gradient := fp8_gradient_of(parameter):
        return gradient.block_count * (BLOCK + 4)  # a byte for each value, and a float32 scale
    part = local_part(parameter)
    return 4 * math.prod(part.shape) if hasattr(parameter, "main_grad") else _bytes(part)
