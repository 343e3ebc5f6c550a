"""Layers' usual names: those that they have in the whole model, however a pipeline has split it."""

from __future__ import annotations

from typing import Any, TypeVar

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import PipelineLayerChunk
from paddle.nn import Layer

T = TypeVar("T")


def usual_names(model: Layer) -> dict[str, str]:
    """Map each name in `named_sublayers` to its usual one: `1.mlp` of a stage is `llama.layers.0.mlp`."""
    prefixes: dict[int, str] = {}
    names: dict[str, str] = {}
    for name, layer in model.named_sublayers(include_self=True):
        parent, _, part = name.rpartition(".")
        names[name] = prefixes.get(id(layer), _joined(names.get(parent, parent), part))
        if isinstance(layer, PipelineLayer):
            prefixes |= {key: _joined(names[name], prefix) for key, prefix in _prefixes(layer).items()}
    return names


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _prefixes(pipeline: Any) -> dict[int, str]:
    """The usual name of each of a stage's layers, by its id. Only PaddleNLP's pipelines record names."""
    numbered: dict[int, Any] = {}
    for key, child in pipeline._sub_layers.items():
        if isinstance(child, PipelineLayerChunk):  # a virtual stage, named for its first layer
            numbered |= {int(key) + i: layer for i, layer in enumerate(child.run_function)}
        elif key.isdecimal():
            numbered[int(key)] = child
    numbered = {i: layer for i, layer in numbered.items() if isinstance(layer, Layer)}
    recorded: dict[str, str] = getattr(pipeline, "get_sequential_name_prefixes", dict)()
    found = {id(layer): recorded.get(str(i), str(i)) for i, layer in numbered.items()}
    for i, description in enumerate(pipeline._layers_desc):
        shared = getattr(description, "layer_name", None)
        if shared in pipeline.shared_layers and pipeline.get_stage_from_index(i) == pipeline._stage_id:
            found[id(pipeline.shared_layers[shared])] = recorded.get(str(i), f"shared_layers.{shared}")
    return found


def from_every_stage(model: Layer, value: T) -> list[T]:
    """Return each pipeline stage's `value`. If the model is split into stages, all of them must call."""
    layers = model.sublayers(include_self=True)
    if not any(isinstance(layer, PipelineLayer) and layer._num_stages > 1 for layer in layers):
        return [value]
    values: list[T] = []
    group = fleet.get_hybrid_communicate_group().get_pipe_parallel_group()
    paddle.distributed.all_gather_object(values, value, group)
    return values
