"""A layer's private tables: its hooks, which a fused step runs itself, and its sublayers and buffers."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from paddle import Tensor
from paddle.nn import Layer
from paddle.utils import unique_name

from paddle_fp4.paddle_api import expect_attributes

with unique_name.guard():
    expect_attributes(
        Layer(),
        *("_forward_pre_hooks", "_forward_post_hooks", "_sub_layers", "_buffers"),
        *("_non_persistable_buffer_names_set", "_apply"),
    )

# The tables themselves. Paddle looks in them only after the usual lookup has failed, which is slow.
sublayers_of = attrgetter("_sub_layers")
buffers_of = attrgetter("_buffers")
post_hooks_of = attrgetter("_forward_post_hooks")
hook_tables_of = attrgetter("_forward_pre_hooks", "_forward_post_hooks")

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


def leave_out_of_state_dict(layer: Layer, buffers: Iterable[str]) -> None:
    layer._non_persistable_buffer_names_set.update(buffers)


class LeafWithHolders(Layer):
    """Has layers that hold its state and are not sublayers: sharding waits only for a leaf's parameters."""

    holder_names: tuple[str, ...] = ()

    def hold(self, name: str, holder: Layer | None) -> None:
        """Keep a holder of state, and list its buffers as this layer's own, under dotted names."""
        self.__dict__[name] = holder
        for key in [key for key in self._buffers if key.startswith(f"{name}.")]:
            del self._buffers[key]
        if holder is not None:
            self._buffers.update(holder.named_buffers(prefix=name))

    def _apply(self, *args: Any, **named: Any) -> None:
        # The holders move their own buffers, whose dtypes must stay.
        holders = {name: getattr(self, name) for name in self.holder_names}
        for name in holders:
            self.hold(name, None)
        try:
            super()._apply(*args, **named)
            for holder in holders.values():
                if holder is not None:
                    holder._apply(*args, **named)
        finally:
            for name, holder in holders.items():
                self.hold(name, holder)
