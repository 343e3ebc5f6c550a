"""Applies the FP4 keys to a Trainer and its model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import paddle

from paddle_fp4 import nn
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.options import default_keys, merge_keys, parse_keys
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations.convert import convert_under
from paddle_fp4.integrations.given_keys import ATTRIBUTE
from paddle_fp4.integrations.patches import fix_visualdl_booleans
from paddle_fp4.integrations.trainer import checkpoint, distill, optimizer, record
from paddle_fp4.integrations.trainer.bypass import stop_if_bypassed
from paddle_fp4.integrations.trainer.library import logger, warn
from paddle_fp4.integrations.trainer.monitor import FP4Monitor
from paddle_fp4.integrations.trainer.reference import follow_policy
from paddle_fp4.integrations.trainer.reuse import reuse_within_steps
from paddle_fp4.integrations.trainer.schedule import RecipeSwitch
from paddle_fp4.nn.report import Report
from paddle_fp4.paddle_api.pipeline import from_every_stage


def prepare(trainer: Any, arguments: Any = None) -> Report | None:
    """Apply the FP4 keys to a new Trainer: convert its model, and set up its optimizer and checkpoints.

    A script that is started with `paddle-fp4 run`, or after `paddle-fp4 enable`, does not need this.

    Args:
        trainer: A Trainer of PaddleNLP or PaddleFormers that has its model and has not trained yet.
        arguments: An `FP4Arguments`. The environment fills in the keys that it leaves unset.

    Returns:
        `convert`'s report, or None if no key asked for a conversion.

    Example:
        >>> from paddle_fp4.nlp import FP4Arguments, prepare
        >>> trainer = Trainer(model, args=training_args, train_dataset=dataset)  # doctest: +SKIP
        >>> report = prepare(trainer, FP4Arguments(fp4_recipe="fp4"))  # doctest: +SKIP
        >>> trainer.train()  # doctest: +SKIP
    """
    has_model = isinstance(getattr(trainer, "model", None), paddle.nn.Layer)
    if not has_model or not hasattr(trainer, "add_callback"):
        raise TypeError(f"trainer is a {type(trainer).__name__}. It must be a Trainer that has a model.")
    # Under `run` or the start-up hook, the parser has left the script's keys on the Trainer's arguments.
    parsed = getattr(trainer.args, ATTRIBUTE, None)
    of_script = default_keys() if parsed is None else parse_keys(parsed)
    given = {} if arguments is None else parse_keys(dataclasses.asdict(arguments))
    return prepare_with(merge_keys(of_script, given), trainer)


def prepare_with(keys: Mapping[str, object], trainer: Any) -> Report | None:
    """`prepare`, with no keys but these and the environment's."""
    settings = Settings.parse(keys)
    # Without a recipe, these ask for the fused communication alone.
    asks_for_comm = settings.backend or settings.wire == 8 or settings.prefer_mc2 or settings.regather
    if settings.recipe is None and asks_for_comm:
        settings = dataclasses.replace(settings, recipe=Recipe.preset("off"))
    distill.add_teacher(trainer, settings)
    report = None if settings.recipe is None else _convert(trainer, settings)
    follow_policy(trainer, settings)
    quantizes_later = settings.switch_recipe is not None and settings.switch_recipe.name != "off"
    stop_if_bypassed(trainer, quantizes_later=quantizes_later)
    record.write_on_save(trainer, report is not None)
    checkpoint.replace_state_on_save(trainer)
    if "visualdl" in getattr(trainer.args, "report_to", ()):
        fix_visualdl_booleans()
    optimizer.set_up_optimizer(trainer, settings)
    if report is None and not (settings.optimizer or settings.distill):
        warn('paddle_fp4 leaves the model as it is. To train in FP4, set "fp4_recipe": "fp4".')
    trainer.fp4_keys = dict(keys)
    return report


def _convert(trainer: Any, settings: Settings) -> Report:
    report = convert_under(settings, trainer.model)
    logger().info(str(report))
    _check_some_converted(trainer.model, report)
    if settings.switch_step:
        # It goes first: at a resume, the layers must have their recipe before their state is loaded.
        trainer.add_callback(RecipeSwitch(trainer.model, report, settings))
    if settings.freeze:
        _freeze(trainer.model)
    reuse_within_steps(trainer, settings.reuse_weights)
    checkpoint.separate_state(trainer)
    if settings.monitor:
        trainer.add_callback(FP4Monitor(settings.monitor, trainer))
    return report


def _check_some_converted(model: Any, report: Report) -> None:
    if not any(from_every_stage(model, len(report.converted))):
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
            "fp4_freeze needs a LoRA model: any other would be saved without its frozen weights. "
            "Use LoRA, or leave the key out."
        )
    if getattr(lora, "pissa", False) or lora.loraga:
        raise ConfigError(
            "fp4_freeze does not go with pissa or loraga, which rewrite the base weights. Leave it out."
        )
    try:
        logger().info(f"{len(nn.freeze(model))} frozen layers now keep only their packed weight.")
    except ValueError as error:
        raise ConfigError(f"fp4_freeze: {error}") from None
