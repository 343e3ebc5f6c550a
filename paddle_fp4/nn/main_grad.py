"""Decides whether a weight's gradient is added up inside its GEMM, and into what."""

from __future__ import annotations

import gc
from types import FunctionType
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

_FLEET_HOOK = "MixPrecisionLayer._update_main_grad_hook.<locals>.param_hook"


def adds_in_place(weight: Any, asked: bool) -> bool:
    """Hooks then see no gradient. So unless fleet `asked`, its hook for `main_grad` must be the only one."""
    if asked:
        return getattr(weight, "_fp8_gradient", None) is None
    return hasattr(weight, "main_grad") and _has_fleets_hook(weight) and _hooks_ever_registered(weight) == 1


def _has_fleets_hook(weight: Any) -> bool:
    # Paddle lists no hooks, so they are looked for among all objects: once, for every weight there is.
    if not hasattr(weight, "_fp4_fleet_hook"):
        objects = gc.get_objects()
        hooks = (x for x in objects if type(x) is FunctionType and x.__qualname__ == _FLEET_HOOK)
        hooked = {id(cell.cell_contents) for hook in hooks for cell in hook.__closure__ or ()}
        for x in (weight, *(x for x in objects if type(x) is EagerParamBase and hasattr(x, "main_grad"))):
            x._fp4_fleet_hook = id(x) in hooked
    return bool(weight._fp4_fleet_hook)


def _hooks_ever_registered(weight: Tensor) -> int:
    # Each hook gets the next number.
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
