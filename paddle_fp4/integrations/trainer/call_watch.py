"""Finds the converted layers whose weights a step uses without calling them.

A layer that a batch skips is not called either, so there must also be evidence that its weight was used: a
gradient, or a read by its block.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any, TypeVar

from paddle import Tensor
from paddle.nn import Layer

from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.names import layers_by_name
from paddle_fp4.optim.gradients import fp8_gradient_of
from paddle_fp4.paddle_api.layers import running_objects, watching_reads
from paddle_fp4.paddle_api.tensors import has_data

T = TypeVar("T")

GRADIENT, READ = "its weight got a gradient", "its block read its weight"
_IN_EXPERT = re.compile(r"(?P<expert>(?P<list>.*expert[^.]*)\.\d+)(?P<rest>\..*|$)")


class CallWatch:
    """Records, until it is stopped, which of these layers are called and which blocks read their weights."""

    def __init__(self, model: Layer, layers: dict[str, QuantizedLinear]) -> None:
        self._model, self._layers = model, layers
        self._names = {id(layer): name for name, layer in layers_by_name(model).items()}
        self._called: set[str] = set()
        self._readers: dict[str, str] = {}  # by a layer's name, that of the block that read its weight
        self._stack = ExitStack()
        for name, layer in layers.items():
            self._stack.enter_context(watching_reads(layer, partial(self._note_read, name)))
            # Every product takes its weight from this method, also in a fused step, which calls no layer.
            stock = type(layer).linear_params
            layer.__dict__["linear_params"] = partial(_note_call, self._called, name, stock, layer)
            self._stack.callback(layer.__dict__.pop, "linear_params")
        self._watch_holders()

    def _watch_holders(self) -> None:
        """Count a block as a reader if it holds a frozen weight itself: it can use that without a read."""
        frozen: dict[int, str] = {}
        for name, layer in self._layers.items():
            frozen |= {id(x): name for x in layer.masters if x is not None and x.stop_gradient}
        if not frozen:
            return
        for block_name, block in layers_by_name(self._model).items():
            held = {frozen[id(x)] for x in _contents(vars(block), depth=3) if id(x) in frozen}
            if inner := [name for name in held if name.startswith(f"{block_name}.") or block is self._model]:
                note = partial(_note_run, self._readers, dict.fromkeys(inner, block_name))
                self._stack.callback(block.register_forward_pre_hook(note).remove)

    def stop(self) -> None:
        self._stack.close()

    def _note_read(self, name: str, frame: FrameType) -> None:
        is_ours = frame.f_globals.get("__name__", "").startswith("paddle_fp4.")
        if is_ours or name in self._called or name in self._readers:
            return
        # A callback that logs the weights runs in no block.
        for running in running_objects(frame):
            if id(running) in self._names:
                self._readers[name] = self._names[id(running)]
                return

    def suspects(self) -> dict[str, str]:
        """Return the layers that this rank has not called, with the evidence that its weight was used."""
        tied = _tied_parameters(self._model)
        found = {}
        called_kinds = {_kind_of_expert(name) for name in self._called} - {None}
        for name, layer in self._layers.items():
            if name in self._called:
                continue
            reader, expert = self._readers.get(name), _IN_EXPERT.match(name)
            has_gradient = any(_has_gradient(x) for x in layer.parameters() if id(x) not in tied)
            if expert and _kind_of_expert(name) in called_kinds:
                # This expert may have had no tokens. A penalty on all weights would still give it a gradient,
                # and the MoE layer may read all its experts' weights. So one piece of evidence is not enough.
                ran = reader is not None and f"{reader}.".startswith(f"{expert['expert']}.")
                if not (ran or (reader is not None and has_gradient)):
                    continue
            if has_gradient or reader is not None:
                found[name] = GRADIENT if has_gradient else READ
        return found

    def cleared(self, suspects: dict[str, str]) -> set[str]:
        """Return the suspects that this rank called, or that were read only to give them a zero gradient."""
        tied = _tied_parameters(self._model)
        cleared = self._called & suspects.keys()
        for name in suspects.keys() & self._layers.keys():
            own = [x for x in self._layers[name].parameters() if id(x) not in tied]
            gradients = [gradient for x in own if (gradient := _gradient_of(x)) is not None]
            if suspects[name] == READ and gradients and not any(map(_has_nan, gradients)):
                cleared.add(name)
        return cleared


def _note_call(called: set[str], name: str, method: Callable[[Layer], T], layer: Layer) -> T:
    called.add(name)
    return method(layer)


def _note_run(readers: dict[str, str], held: dict[str, str], *_: Any) -> None:
    readers.update(held)


def _contents(value: object, depth: int) -> Iterator[object]:
    """Yield what nested dicts, lists and tuples hold, down to this depth."""
    if not isinstance(value, dict | list | tuple):
        yield value
    elif depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _contents(item, depth - 1)


def _kind_of_expert(name: str) -> tuple[str, str] | None:
    """What `experts.0.up_proj` and `experts.1.up_proj` have in common."""
    match = _IN_EXPERT.match(name)
    return (match["list"], match["rest"]) if match else None


def _tied_parameters(model: Layer) -> set[int]:
    """Return the ids of the parameters that may get a gradient through another layer or pipeline stage."""
    tied = set()
    owners: dict[int, str] = {}
    for name, layer in model.named_sublayers(include_self=True):
        for parameter in layer.parameters(include_sublayers=False):
            # A block comes before its layers. If it also holds a weight of theirs, that is not a tie.
            earlier = owners.get(id(parameter), "")
            if hasattr(parameter, "is_firstly_shared") or (earlier and not name.startswith(f"{earlier}.")):
                tied.add(id(parameter))
            owners[id(parameter)] = name
    return tied


def _gradient_of(parameter: Tensor) -> Tensor | None:
    if parameter.stop_gradient:
        return None
    if kept := fp8_gradient_of(parameter):
        return None if kept.total is None else kept.total.values(parameter.shape)
    gradients = (getattr(parameter, name, None) for name in ("main_grad", "grad"))
    return next((gradient for gradient in gradients if gradient is not None and has_data(gradient)), None)


def _has_gradient(parameter: Tensor) -> bool:
    """Zeros don't count, as wrappers give them to unused weights. Nor do NaNs, from infinity times zero."""
    gradient = _gradient_of(parameter)
    return gradient is not None and bool((gradient.astype("float32").abs() > 0).any())


def _has_nan(gradient: Tensor) -> bool:
    return bool(gradient.astype("float32").isnan().any())
