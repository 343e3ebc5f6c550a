"""A layer's private parts: its hooks, its tables of sublayers, buffers and parameters, and its moves."""

from __future__ import annotations

import dis
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

from paddle import Tensor
from paddle.nn import Layer
from paddle.utils import unique_name

from paddle_fp4.paddle_api import expect, expect_attributes

with unique_name.guard():
    expect_attributes(
        Layer(),
        *("_forward_pre_hooks", "_forward_post_hooks", "_sub_layers", "_buffers"),
        *("_non_persistable_buffer_names_set", "_apply"),
    )

# For the hot path: `layer.name` reaches these tables only after the usual lookup has failed, which is slow.
sublayers_of = attrgetter("_sub_layers")
buffers_of = attrgetter("_buffers")
post_hooks_of = attrgetter("_forward_post_hooks")
hook_tables_of = attrgetter("_forward_pre_hooks", "_forward_post_hooks")

# Pre-hooks from these only prepare a weight: sharding's waits and gathers, weight_norm and spectral_norm.
_WEIGHT_HOOKS = ("paddle.distributed.", "paddle.nn.utils.")
_GETATTR = Layer.__getattr__.__code__
_METADATA = {"dtype", "shape", "ndim", "size", "place", "name", "stop_gradient", "trainable"}


def run_pre_hooks(layer: Layer, x: Tensor) -> Tensor:
    """Run a layer's pre-hooks without calling it, as a fused step must. Return the input that they leave."""
    for number, hook in layer._forward_pre_hooks.items():
        if number in getattr(layer, "_forward_pre_hooks_with_kwargs_flag", ()):
            inputs, _ = hook(layer, (x,), {}) or ((x,), None)
        else:
            inputs = hook(layer, (x,))
        if inputs is not None:
            x = inputs[0] if isinstance(inputs, tuple) else inputs
    return x


def run_post_hooks(layer: Layer, x: Tensor, y: Any) -> Any:
    """Run a layer's post-hooks without calling it. Return the output that they leave."""
    for number, hook in layer._forward_post_hooks.items():
        if number in getattr(layer, "_forward_post_hooks_with_kwargs_flag", ()):
            result = hook(layer, (x,), {}, y)
        else:
            result = hook(layer, (x,), y)
        if result is not None:
            y = result
    return y


def reads_input(layer: Layer) -> bool:
    """Whether a hook may need the layer's unquantized input."""
    modules = (getattr(hook, "__module__", None) or "" for hook in layer._forward_pre_hooks.values())
    return bool(layer._forward_post_hooks) or not all(module.startswith(_WEIGHT_HOOKS) for module in modules)


def leave_out_of_state_dict(layer: Layer, buffers: Iterable[str]) -> None:
    layer._non_persistable_buffer_names_set.update(buffers)


class LeafWithHolders(Layer):
    """A layer that keeps state in other layers, its holders, which are not registered as sublayers.

    It has to stay a leaf, because sharding waits for a layer's parameters only if it has no sublayers.
    """

    holder_names: tuple[str, ...] = ()

    def hold(self, name: str, holder: Layer | None) -> None:
        """Set a holder, and list its buffers as this layer's own, under dotted names."""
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


class ExactBuffers(Layer):
    """A layer whose buffers follow a model to another device, but never to another dtype."""

    on_host: tuple[str, ...] = ()  # the names of buffers that stay on the CPU

    def keep(self, name: str, value: Tensor) -> None:
        """Register a buffer that belongs to this rank alone."""
        value.stop_gradient = True
        value.no_sync = True  # so that fleet does not broadcast it
        self.register_buffer(name, value)

    def _apply(self, func: Callable[..., Any], device: Any, dtype: Any, *args: Any, **kwargs: Any) -> None:
        super()._apply(func, device, None, *args, **kwargs)
        for name in self.on_host:
            self.keep(name, self._buffers[name].cpu())


class _WatchedParameters(OrderedDict[str, Any]):
    """A layer's table of parameters, which reports each read through `layer.name`."""

    on_read: Callable[[FrameType], None]

    def __getitem__(self, name: str) -> Any:
        caller = sys._getframe(1)
        reader = caller.f_back
        if caller.f_code is _GETATTR and reader and not _reads_only_metadata(reader.f_code, reader.f_lasti):
            self.on_read(reader)
        return super().__getitem__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer is not watched."""
        return OrderedDict, (), None, None, iter(self.items())


@lru_cache(maxsize=256)
def _reads_only_metadata(code: CodeType, offset: int) -> bool:
    """Whether the expression at this bytecode offset is like `layer.weight.dtype`, which reads no values."""
    following = next((step for step in dis.get_instructions(code) if step.offset > offset), None)
    return following is not None and following.opname == "LOAD_ATTR" and following.argval in _METADATA


@contextmanager
def watching_reads(layer: Layer, on_read: Callable[[FrameType], None]) -> Iterator[None]:
    """Call `on_read` with the reader's frame whenever code reads a parameter, as in `layer.weight`."""
    expect("_parameters" in _GETATTR.co_names, "Layer.__getattr__ looks in _parameters")
    table = layer._parameters
    watched = _WatchedParameters(table)
    watched.on_read = on_read
    vars(layer)["_parameters"] = watched
    try:
        yield
    finally:
        table.clear()
        table.update(watched.items())
        vars(layer)["_parameters"] = table


def running_objects(frame: FrameType | None) -> Iterator[object]:
    """Yield the `self` of this frame and of its callers, innermost first."""
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back
