"""Decides whether a weight's gradient is added up inside its GEMM, and into what."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor


def adds_in_place(weight: Any, asked: bool) -> bool:
    """Hooks then see no gradient. So unless fleet `asked`, its hook for `main_grad` must be the only one."""
    return asked or (hasattr(weight, "main_grad") and _hooks_ever_registered(weight) == 1)


def _hooks_ever_registered(weight: Tensor) -> int:
    # Paddle lists no hooks, but it numbers them.
    number = weight._register_grad_hook(lambda _: None)
    weight._remove_grad_hook(number)
    earlier = getattr(weight, "_fp4_probes", 0)
    weight._fp4_probes = earlier + 1
    return int(number - earlier)


def accumulated_gradient(weight: Tensor) -> Tensor | None:
    """Return the tensor to add into, or None where there is none yet and the gradient has to be returned."""
    if not hasattr(weight, "main_grad"):
        return weight.grad if weight.is_leaf else None
    if weight.main_grad is None or not weight.main_grad._is_initialized():
        weight.main_grad = paddle._C_ops.full(weight.shape, 0.0, paddle.float32, weight.place)
        weight.main_grad.name = f"main_grad@{weight.name}"
    return weight.main_grad
