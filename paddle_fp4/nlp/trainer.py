"""Applies the flags to a Trainer and its model."""

from __future__ import annotations

import dataclasses
from typing import Any

import paddle

from paddle_fp4 import nn
from paddle_fp4.compat.paddlenlp_layers import convert
from paddle_fp4.core import flags
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.nlp import checkpoint, config
from paddle_fp4.nlp.errors import ConfigError
from paddle_fp4.nlp.library import logger
from paddle_fp4.nlp.monitor import FP4Monitor
from paddle_fp4.nn.convert import Report

# Without a recipe, any of these asks for the fused communication alone.
_COMMUNICATION_FLAGS = ("FLAGS_FP4_COMM", "FLAGS_NPU_MC2", "FLAGS_NPU_MC2_Recompute")


def prepare(trainer: Any, arguments: Any = None) -> Report | None:
    """Convert a new Trainer's model as `arguments`, an `FP4Arguments`, and the environment say.

    Returns what became of each linear, or None if no flag asked for anything.
    """
    if not isinstance(getattr(trainer, "model", None), paddle.nn.Layer) or not hasattr(
        trainer, "add_callback"
    ):
        raise TypeError(f"trainer is a {type(trainer).__name__}. It must be a Trainer that has a model.")
    if arguments is not None:
        config.export(dataclasses.asdict(arguments))
    recipe = config.requested_recipe()
    if recipe is None and any(map(flags.read, _COMMUNICATION_FLAGS)):
        recipe = Recipe.preset("off")
    if recipe is None:
        logger().warning('paddle_fp4 leaves the model as it is. To train in FP4, set "fp4_recipe": "fp4".')
        return None

    report = convert(trainer.model, recipe)
    logger().info(str(report))
    _check_some_converted(report, spread_over_stages=_stage_count(trainer.args) > 1)
    if flags.read("FLAGS_FP4_FREEZE"):
        _freeze(trainer.model)
    checkpoint.separate_state(trainer)
    if interval := flags.read("FLAGS_FP4_MONITOR"):
        trainer.add_callback(FP4Monitor(interval))
    return report


def _stage_count(args: Any) -> int:
    # PaddleFormers renamed the argument.
    return max(
        getattr(args, name, 1) for name in ("pipeline_parallel_degree", "pipeline_model_parallel_size")
    )


def _check_some_converted(report: Report, spread_over_stages: bool) -> None:
    count = paddle.to_tensor([len(report.converted)])
    if spread_over_stages:
        paddle.distributed.all_reduce(count)
    if count.item() == 0:
        example = next(
            (f"{entry.name} {entry.reason}" for entry in report.entries), "the model has no linear layer"
        )
        raise ConfigError(
            f"the recipe {report.recipe.name} was asked for, but no layer was converted: {example}"
        )


def _freeze(model: Any) -> None:
    lora = getattr(model, "lora_config", None)
    if lora is None:
        raise ConfigError(
            "fp4_freeze needs a LoRA model: any other would be saved without its frozen weights"
        )
    if lora.pissa or lora.loraga:
        raise ConfigError("fp4_freeze does not go with pissa or loraga, which rewrite the base weights")
    try:
        logger().info(f"{len(nn.freeze(model))} frozen layers now keep only their packed weight.")
    except ValueError as error:
        raise ConfigError(f"fp4_freeze: {error}") from None
