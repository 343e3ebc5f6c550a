"""How a `PipelineLayer` has split a model into stages."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.meta_parallel.parallel_layers.pp_layers import PipelineLayerChunk
from paddle.nn import Layer

from paddle_fp4.paddle_api import expect_attributes, wrap
from paddle_fp4.paddle_api.fleet import fleet_topology

T = TypeVar("T")


def unsplit_layer_names(pipeline: Any) -> dict[int, str]:
    """Return the name that each of a stage's layers has in the unsplit model, by the layer's id.

    Only PaddleNLP's pipelines record those names. Other pipelines' layers go by their numbers.
    """
    expect_attributes(pipeline, "_layers_desc", "_stage_id", "shared_layers")
    numbered: dict[int, Any] = {}
    for key, child in pipeline._sub_layers.items():
        if isinstance(child, PipelineLayerChunk):  # a virtual stage, named for its first layer
            numbered |= {int(key) + i: layer for i, layer in enumerate(child.run_function)}
        elif key.isdecimal():
            numbered[int(key)] = child
    numbered = {i: layer for i, layer in numbered.items() if isinstance(layer, Layer)}
    recorded: dict[str, str] = getattr(pipeline, "get_sequential_name_prefixes", dict)()
    names = {id(layer): recorded.get(str(i), str(i)) for i, layer in numbered.items()}
    for i, description in enumerate(pipeline._layers_desc):
        shared = getattr(description, "layer_name", None)
        if shared in pipeline.shared_layers and pipeline.get_stage_from_index(i) == pipeline._stage_id:
            names[id(pipeline.shared_layers[shared])] = recorded.get(str(i), f"shared_layers.{shared}")
    return names


def is_one_stage_of_many(model: Layer) -> bool:
    layers = model.sublayers(include_self=True)
    return any(isinstance(layer, PipelineLayer) and layer._num_stages > 1 for layer in layers)


def from_every_stage(model: Layer, value: T) -> list[T]:
    """Return each pipeline stage's `value`. If the model is split into stages, all of them must call."""
    if not is_one_stage_of_many(model):
        return [value]
    values: list[T] = []
    group = fleet.get_hybrid_communicate_group().get_pipe_parallel_group()
    paddle.distributed.all_gather_object(values, value, group)
    return values


def has_stages() -> bool:
    topology = fleet_topology()
    return topology is not None and topology.get_pipe_parallel_world_size() > 1


def mark_shared_weights(model: Layer) -> None:
    """Mark the weights of which other stages hold a copy. Paddle leaves no sign on them."""
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, PipelineLayer):
            _mark_shared(layer)


def _mark_shared(pipeline: Any) -> None:
    for shared in pipeline.shared_comm.values():
        for name in shared["weight_attr"]:
            getattr(shared["layer"], name).fp4_shared_by_stages = True


def is_shared_by_stages(weight: Any) -> bool:
    """Whether a weight has been marked as one of which other stages hold a copy."""
    return getattr(weight, "fp4_shared_by_stages", False)


@functools.cache
def mark_shared_weights_at_first_step() -> None:
    """For an optimizer that is not given the model: have each pipeline mark them before its first step."""

    def mark_and_all_reduce(stock: Callable[[Any], None], pipeline: Any) -> None:
        _mark_shared(pipeline)
        stock(pipeline)

    wrap(PipelineLayer, "allreduce_shared_weight_gradients", mark_and_all_reduce)


def loss_functions_of(pipeline: Any) -> list[Any]:
    expect_attributes(pipeline, "_loss_fn")
    return list(pipeline._loss_fn)
