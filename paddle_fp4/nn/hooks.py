"""Runs a layer's forward hooks around a fused step, which never calls the layer itself."""

from __future__ import annotations

from typing import Any

from paddle import Tensor
from paddle.nn import Layer

# Pre-hooks from these only make a weight ready: sharding's waits and gathers, weight_norm and spectral_norm.
_WEIGHT_HOOKS = ("paddle.distributed.", "paddle.nn.utils.")


def run_pre_hooks(layer: Layer, x: Tensor) -> Tensor:
    """Return the input as the hooks leave it."""
    for number, hook in layer._forward_pre_hooks.items():
        if number in getattr(layer, "_forward_pre_hooks_with_kwargs_flag", ()):
            inputs, _ = hook(layer, (x,), {}) or ((x,), None)
        else:
            inputs = hook(layer, (x,))
        if inputs is not None:
            x = inputs[0] if isinstance(inputs, tuple) else inputs
    return x


def run_post_hooks(layer: Layer, x: Tensor, y: Any) -> Any:
    """Return the output as the hooks leave it."""
    for number, hook in layer._forward_post_hooks.items():
        named: list[dict[str, Any]] = (
            [{}] if number in getattr(layer, "_forward_post_hooks_with_kwargs_flag", ()) else []
        )
        if (result := hook(layer, (x,), *named, y)) is not None:
            y = result
    return y


def reads_input(layer: Layer) -> bool:
    """Whether a hook may want to see the layer's real input."""
    modules = (getattr(hook, "__module__", None) or "" for hook in layer._forward_pre_hooks.values())
    return bool(layer._forward_post_hooks) or not all(module.startswith(_WEIGHT_HOOKS) for module in modules)
