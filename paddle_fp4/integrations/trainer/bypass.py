"""Stops a run whose model multiplies by a converted layer's weight without calling the layer.

Such a layer would be reported and recorded as quantized, and run unquantized.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import paddle
from paddle.nn import Layer

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.integrations.paddlefleet_linears import HOW_TO_QUANTIZE_EXPERTS
from paddle_fp4.integrations.trainer.call_watch import GRADIENT, CallWatch
from paddle_fp4.integrations.trainer.library import Callback
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.names import layers_by_name
from paddle_fp4.paddle_api import wrap

T = TypeVar("T")

_REPLACED = "it was replaced after the Trainer had converted it"
_NAMES_SHOWN = 4


def stop_if_bypassed(trainer: Any, quantizes_later: bool) -> None:
    """Watch the first step of each `train`. With `quantizes_later`, layers under `off` are watched too."""
    check = _FirstStepCheck(trainer, quantizes_later)
    trainer.add_callback(check)
    wrap(trainer, "train", check.call_and_stop_watching)


class _FirstStepCheck(Callback):
    def __init__(self, trainer: Any, quantizes_later: bool) -> None:
        self._trainer, self._quantizes_later = trainer, quantizes_later
        self._converted = self._quantized_layers()
        self._is_due = False
        self._watch: CallWatch | None = None

    def _quantized_layers(self) -> dict[str, QuantizedLinear]:
        return {
            name: layer
            for name, layer in layers_by_name(self._trainer.model).items()
            if isinstance(layer, QuantizedLinear) and (self._quantizes_later or layer.recipe.name != "off")
        }

    def call_and_stop_watching(self, train: Callable[..., Any], *args: Any, **named: Any) -> Any:
        """Callbacks are not told of an exception, so the watch is stopped here."""
        try:
            return train(*args, **named)
        finally:
            if self._watch is not None:
                self._watch.stop()
                self._watch = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._is_due = True

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._is_due:
            self._is_due = False
            self._watch = CallWatch(self._trainer.model, self._quantized_layers())

    def on_optimizer_begin(self, *_: Any, **__: Any) -> None:
        """Check now: the gradients are complete, and no weight or file has changed yet."""
        if self._watch is None:
            return
        watch, self._watch = self._watch, None
        watch.stop()
        replaced = _replaced(self._converted, self._trainer.model)
        self._converted = {}
        # What counts is what happened on any rank: an expert with no tokens here may have had some there.
        suspects: dict[str, str] = {}
        for found in self._from_every_rank(watch.suspects() | replaced):
            for name, evidence in found.items():
                if suspects.get(name) != GRADIENT:  # the strongest evidence
                    suspects[name] = evidence
        if not suspects:
            return
        cleared = set().union(*self._from_every_rank(watch.cleared(suspects)))
        if bypassed := {name: evidence for name, evidence in suspects.items() if name not in cleared}:
            raise ConfigError(_explain(bypassed, self._trainer.model))

    on_step_end = on_optimizer_begin  # for a training loop that announces no optimizer step

    def _from_every_rank(self, value: T) -> list[T]:
        if paddle.distributed.get_world_size() == 1 or not paddle.distributed.is_initialized():
            return [value]
        values: list[T] = []
        paddle.distributed.all_gather_object(values, value)
        return values


def _replaced(converted: dict[str, QuantizedLinear], model: Layer) -> dict[str, str]:
    """The layers that have left the model, if their weight is still used or no converted one is left."""
    present = {
        id(layer) for layer in model.sublayers(include_self=True) if isinstance(layer, QuantizedLinear)
    }
    weights = set(map(id, model.parameters()))
    return {
        name: _REPLACED
        for name, layer in converted.items()
        if id(layer) not in present and (not present or weights & set(map(id, layer.masters)))
    }


def _explain(bypassed: dict[str, str], model: Layer) -> str:
    names = [f"{name or 'the model'} ({evidence})" for name, evidence in bypassed.items()]
    listed = ", ".join(names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        listed += f" and {len(names) - _NAMES_SHOWN} more"
    configs = [getattr(layer, "config", None) for layer in model.sublayers(include_self=True)]
    if _REPLACED in bypassed.values():
        advice = "Finish the model, with any LoRA layers, before you build the Trainer"
    elif any(getattr(config, "use_fp8_mlp", False) for config in configs):
        advice = "Set use_fp8_mlp: false to quantize them"
    elif "expert" in listed and any(getattr(config, "moe_use_fusion_node", False) for config in configs):
        advice = HOW_TO_QUANTIZE_EXPERTS
    else:
        advice = "Turn off the option or patch under which the model uses their weights directly"
    return (
        f"The first step never called these converted layers, so they would train unquantized: {listed}. "
        f"{advice}, or name them in fp4_skip to leave them unquantized."
    )
