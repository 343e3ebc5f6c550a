"""The names that layers have in the whole model, however a pipeline has split it or LoRA has wrapped it."""

from __future__ import annotations

from typing import Any

from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.nn import Layer

from paddle_fp4.paddle_api.pipeline import unsplit_layer_names


def usual_names(model: Layer) -> dict[str, str]:
    """Map each name in `named_sublayers` to that in the whole model: `1.mlp` to `llama.layers.0.mlp`."""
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


def layers_by_name(model: Layer) -> dict[str, Layer]:
    """Return the model and its sublayers, by their names in the whole model."""
    names = usual_names(model)
    return {names[name]: layer for name, layer in model.named_sublayers(include_self=True)}


def without_lora(model: Any) -> Any:
    """Return the model inside a `LoRAModel`, whose names its saves use. Return any other model as it is."""
    return model.model if hasattr(model, "lora_config") else model


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))
