"""Layers' usual names: those that they have in the whole model, however a pipeline has split it."""

from __future__ import annotations

from typing import Any

from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.nn import Layer

from paddle_fp4.paddle_api.pipeline import unsplit_layer_names


def usual_names(model: Layer) -> dict[str, str]:
    """Map each name in `named_sublayers` to its usual one: `1.mlp` of a stage is `llama.layers.0.mlp`."""
    prefixes: dict[int, str] = {}
    names: dict[str, str] = {}
    for name, layer in model.named_sublayers(include_self=True):
        parent, _, part = name.rpartition(".")
        names[name] = prefixes.get(id(layer), _joined(names.get(parent, parent), part))
        if isinstance(layer, PipelineLayer):
            prefixes |= {
                key: _joined(names[name], prefix) for key, prefix in unsplit_layer_names(layer).items()
            }
    return names


def without_lora(model: Any) -> Any:
    """The model that a `LoRAModel` wraps, whose names its saves use; or any other model itself."""
    return model.model if hasattr(model, "lora_config") else model


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))
