"""The keys of a `train` config, and their defaults."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import Any

import paddle
from paddlenlp.trainer import PdArgumentParser, TrainingArguments

from paddle_fp4.cli import checkpoints
from paddle_fp4.cli.tasks import key_checks
from paddle_fp4.cli.tasks.models import ModelArguments
from paddle_fp4.config import keys
from paddle_fp4.config.errors import ConfigError

_DEFAULTS = {
    "max_steps": 250,
    "learning_rate": checkpoints.PRETRAINING_RATE,
    "lr_scheduler_type": "cosine",
    "warmup_ratio": 0.1,
    "adam_beta2": 0.95,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "prediction_loss_only": True,
}
_FINE_TUNING_RATE, _LORA_RATE = 5e-5, 5e-4
SHAPE = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_RECORDED = ("seed", "gradient_accumulation_steps")


@dataclass
class DataArguments:
    data: str = ""
    max_seq_length: int = 128
    # Sequences per step over all ranks, so that the run does not depend on the parallel layout.
    global_batch_size: int = 8


@dataclass(frozen=True)
class RunArguments:
    model: ModelArguments
    data: DataArguments
    training: TrainingArguments
    config: dict[str, Any]  # repeats the run, even under a release with other defaults
    notes: list[str]  # on the keys that have no effect


def parse(settings: dict[str, Any]) -> RunArguments:
    """Check the keys and build their dataclasses, which also starts fleet."""
    settings = {key: value for key, value in settings.items() if value is not None}
    parser = PdArgumentParser((ModelArguments, DataArguments, TrainingArguments), allow_abbrev=False)
    parser.error = keys.raise_config_error
    defaults = _DEFAULTS | {"device": paddle.get_device().partition(":")[0]}
    if "save_steps" in settings:
        defaults["save_strategy"] = "steps"
    arguments = keys.config_to_arguments(defaults | settings, parser)
    keys.reject_unknown_keys(arguments, parser)
    values = parser.parse_args(arguments)
    key_checks.check(values, settings)
    derived = _layout(values, set(settings))
    if values.model_name_or_path and "learning_rate" not in settings:
        derived["learning_rate"] = _LORA_RATE if values.lora else _FINE_TUNING_RATE
    derived |= {key: getattr(values, key).lower() for key in ("device", "lr_scheduler_type", "optim")}
    try:
        paddle.set_device(derived["device"])
        arguments += keys.config_to_arguments(derived, parser)
        model, data, training = parser.parse_args_into_dataclasses(arguments, look_for_args_file=False)
    except (AssertionError, ValueError) as error:
        raise ConfigError(str(error)) from None
    names = [*vars(model), *vars(data), *_DEFAULTS, *_RECORDED, *settings]
    record = {name: getattr(values, name, settings.get(name)) for name in names} | derived
    # These follow from the others, or from the machine.
    implied = {"per_device_train_batch_size", "per_device_eval_batch_size", "device", "save_strategy"}
    implied |= set(SHAPE if model.model_name_or_path else ())
    left_out = (implied - settings.keys()) | set(checkpoints.UNRECORDED)
    config = {key: value for key, value in record.items() if key not in left_out and value != ""}
    default_values = parser.parse_args(keys.config_to_arguments(defaults | {"output_dir": "."}, parser))
    notes = key_checks.without_effect(values, default_values, training)
    return RunArguments(model, data, training, config, notes)


def _layout(values: argparse.Namespace, given: set[str]) -> dict[str, Any]:
    """The parallel degrees and batch sizes. By default, all ranks are tensor and sequence parallel."""
    ranks = paddle.distributed.get_world_size()
    stages = max(values.pipeline_parallel_degree, 1)
    degree = max(values.tensor_parallel_degree, 1)
    if not given & {"tensor_parallel_degree", "pipeline_parallel_degree", "sharding"}:
        degree = ranks
    if ranks % (degree * stages):
        raise ConfigError(
            f"tensor_parallel_degree={degree} and pipeline_parallel_degree={stages} need a multiple of "
            f"{degree * stages} ranks, not {ranks}. Pass --nproc {degree * stages}."
        )
    if values.device.lower() == "cpu" and (stages > 2 or {"stage2", "stage3"} & set(values.sharding.split())):
        raise ConfigError("on the CPU, Paddle can run at most 2 pipeline stages, and only stage1 of sharding")
    sequence_parallel = degree > 1 and (values.sequence_parallel or "sequence_parallel" not in given)
    if sequence_parallel and values.max_seq_length % degree:
        raise ConfigError(f"max_seq_length={values.max_seq_length} must be a multiple of the {degree} ranks")
    micro_batches = ranks // (degree * stages) * values.gradient_accumulation_steps
    batch = values.global_batch_size
    if "per_device_train_batch_size" in given:
        batch = values.per_device_train_batch_size * micro_batches
        if "global_batch_size" in given and batch != values.global_batch_size:
            raise ConfigError("per_device_train_batch_size and global_batch_size disagree. Keep one.")
    if batch % micro_batches:
        raise ConfigError(
            f"global_batch_size={batch} must be a multiple of {micro_batches}, "
            "the data-parallel ranks times gradient_accumulation_steps"
        )
    # A pipeline evaluates as it trains, in micro-batches.
    eval_batch = batch // micro_batches * (values.gradient_accumulation_steps if stages > 1 else 1)
    return {
        "tensor_parallel_degree": degree,
        "pipeline_parallel_degree": stages,
        "sequence_parallel": sequence_parallel,
        "global_batch_size": batch,
        "per_device_train_batch_size": batch // micro_batches,
        "per_device_eval_batch_size": eval_batch,
    }
