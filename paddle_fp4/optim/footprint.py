"""The memory that training holds from step to step."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from paddle import Tensor

from paddle_fp4.optim.adamw import AdamW
from paddle_fp4.optim.blocks import BLOCK
from paddle_fp4.optim.gradients import kept_gradient


def bytes_per_parameter(parameters: Iterable[Tensor], optimizer: Any) -> float:
    """Return this rank's bytes of weight, gradient and optimizer state for each trainable value.

    The optimizer, which may be a stock one or wrapped by fleet, must have taken a step.
    """
    while hasattr(optimizer, "_inner_opt"):
        optimizer = optimizer._inner_opt
    # The class's own, since under unified_checkpoint the instance's gives the stock form.
    entries = AdamW.state_dict(optimizer) if isinstance(optimizer, AdamW) else optimizer.state_dict()
    held = [*entries.values(), *entries.get("master_weights", {}).values()]
    trained = [parameter for parameter in parameters if not parameter.stop_gradient]
    total = sum(_bytes(tensor) for tensor in (*held, *trained) if isinstance(tensor, Tensor))
    return (total + sum(map(_gradient_bytes, trained))) / sum(math.prod(p.shape) for p in trained)


def _bytes(tensor: Tensor) -> int:
    return int(math.prod(tensor.shape) * tensor.element_size())


def _gradient_bytes(parameter: Tensor) -> int:
    if kept := kept_gradient(parameter):
        return kept.block_count * (BLOCK + 4)
    return 4 * math.prod(parameter.shape) if hasattr(parameter, "main_grad") else _bytes(parameter)
