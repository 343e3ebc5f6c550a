"""The memory that training holds from step to step."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from paddle import Tensor

from paddle_fp4.optim.adamw import AdamW
from paddle_fp4.optim.blocks import BLOCK
from paddle_fp4.optim.gradients import kept_gradient
from paddle_fp4.paddle_api.optimizer import innermost, keeps_gradient, local_part, master_weights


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
        # Not its `state_dict`, which may give the stock form.
        states = optimizer._store.states.items()
        held = [tensor for name, moments in states for tensor in moments.own_entries(name).values()]
    else:
        held = [value for value in optimizer.state_dict().values() if isinstance(value, Tensor)]
    return [*held, *master_weights(optimizer).values()]


def _bytes(tensor: Tensor) -> int:
    return int(math.prod(tensor.shape) * tensor.element_size())


def _gradient_bytes(parameter: Tensor) -> int:
    if kept := kept_gradient(parameter):
        return kept.block_count * (BLOCK + 4)
    part = local_part(parameter)
    return 4 * math.prod(part.shape) if hasattr(parameter, "main_grad") else _bytes(part)
