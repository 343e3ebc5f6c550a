"""Refuses the values that `train` can't honour, and finds the keys that would have no effect."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Collection, Iterator

from paddle_fp4.config.errors import ConfigError, as_config_error, check_choice

_POSITIVE = (
    *("max_steps", "max_seq_length", "global_batch_size", "per_device_train_batch_size", "learning_rate"),
    *("gradient_accumulation_steps", "logging_steps", "save_steps", "adam_epsilon", "scale_loss"),
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "lora_rank"),
)
_NOT_NEGATIVE = ("weight_decay", "warmup_steps", "eval_steps", "dataloader_num_workers")
_BELOW = {"adam_beta1": 1, "adam_beta2": 1, "seed": 2**32}  # and not negative
_SHARDING = ("stage1", "stage2", "stage3", "offload")
# PaddleNLP leaves these to a script, or `train` has its own way.
_NEVER_USED = (
    *("do_predict", "do_export", "lazy_data_processing", "dataloader_drop_last", "refined_recompute"),
    *("logging_strategy", "logging_first_step", "disable_tqdm", "bf16_full_eval", "fp16_full_eval"),
    *("sharding_parallel_mesh_dimension", "auto_parallel_resume_form_hybrid_parallel"),
    *("expert_max_capacity", "expert_min_capacity", "save_sharding_stage1_model_include_freeze_params"),
)
_MIXED_PRECISION = ("fp16_opt_level", "amp_custom_black_list", "amp_custom_white_list")


def check(values: Namespace, given: Collection[str]) -> None:
    """Raise for a value that is out of range, or that asks for another run than `train` would do."""
    _check_ranges(values)
    if "num_train_epochs" in given and "max_steps" not in given:
        raise ConfigError(
            "num_train_epochs does not apply: train draws random windows of the text. Give --steps instead."
        )
    if "do_train" in given and not values.do_train:
        raise ConfigError("do_train is false, but train always trains. To evaluate a model, use inspect.")
    on_cpu = values.device.lower() == "cpu"
    if values.fp16 and on_cpu:
        raise ConfigError("Paddle cannot train in fp16 on the CPU. Leave out fp16.")
    if values.no_cuda and values.device.lower().startswith("gpu"):
        raise ConfigError("PaddleNLP ignores no_cuda. Give --device cpu instead.")
    for key in ("sep_parallel_degree", "context_parallel_degree"):
        if getattr(values, key) > 1:
            raise ConfigError(f"train does not support {key}={getattr(values, key)}. Leave it out.")
    with as_config_error():
        check_choice("fp16_opt_level", values.fp16_opt_level, ("O0", "O1", "O2"))
        for word in values.sharding.split():
            check_choice("sharding", word, _SHARDING)


def _check_ranges(values: Namespace) -> None:
    for key, value in vars(values).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise ConfigError(f"{key}={value} must be a finite number")
        if key in _POSITIVE and not value > 0:
            raise ConfigError(f"{key}={value} must be above 0")
        if key in _NOT_NEGATIVE and (value or 0) < 0:
            raise ConfigError(f"{key}={value} must be 0 or more")
        if key in _BELOW and not 0 <= value < _BELOW[key]:
            raise ConfigError(f"{key}={value} must be 0 or more, and below {_BELOW[key]}")


def without_effect(values: Namespace, defaults: Namespace, args: Namespace) -> list[str]:
    """A sentence for each key that is set in `values`, and that the run's final arguments leave unused.

    A key at its default is passed over: run_config.json holds many of those, and is a config too.
    """
    return [
        f"{key} has no effect{reason}."
        for keys, reason in _unused(values, args)
        for key in keys
        if getattr(values, key, None) != getattr(defaults, key, None)
    ]


def _unused(values: Namespace, args: Namespace) -> Iterator[tuple[Collection[str], str]]:
    """The keys that this run would not use if they were set, and why."""
    yield _NEVER_USED, " in train"
    yield ["num_train_epochs"], ": max_steps sets the run's length"
    if values.per_device_eval_batch_size != args.per_device_eval_batch_size:
        yield ["per_device_eval_batch_size"], ": evaluation uses the batch size of training"
    if not values.lora:
        yield ["lora_rank"], " without lora"
    if args.device == "cpu":
        yield ["bf16", *_MIXED_PRECISION], " on the CPU, which trains in fp32"
    elif not (values.bf16 or values.fp16):
        yield _MIXED_PRECISION, " without bf16 or fp16"
    if not args.amp_master_grad:
        yield ["amp_master_grad"], " without bf16 or fp16"
    if not values.fp16:
        yield ["scale_loss"], " without fp16"
    yield from _unused_in_schedules(args)
    yield from _unused_in_layout(args)


def _unused_in_schedules(args: Namespace) -> Iterator[tuple[Collection[str], str]]:
    schedule = args.lr_scheduler_type.value
    if schedule == "constant":
        yield ["warmup_ratio", "warmup_steps"], " under lr_scheduler_type=constant"
    elif args.warmup_steps:
        yield ["warmup_ratio"], " beside warmup_steps"
    if schedule != "cosine":
        yield ["num_cycles"], " without lr_scheduler_type=cosine"
    if schedule != "polynomial":
        yield ["lr_end", "power"], " without lr_scheduler_type=polynomial"
    if args.save_strategy.value != "steps":
        yield ["save_steps"], f" under save_strategy={args.save_strategy.value}"
    elif args.save_steps > args.max_steps:
        yield ["save_steps"], f": the run ends at step {args.max_steps}"
    if args.save_strategy.value == "no":
        yield ["save_total_limit", "load_best_model_at_end"], " without save_steps"
    if args.evaluation_strategy.value != "steps":
        yield ["eval_steps"], " without evaluation_strategy=steps"
    if not args.report_to:
        yield ["logging_dir", "run_name", "wandb_api_key", "wandb_http_proxy"], " without report_to"
    if not args.unified_checkpoint:
        yield ["unified_checkpoint_config", "ckpt_quant_stage"], " without unified_checkpoint"


def _unused_in_layout(args: Namespace) -> Iterator[tuple[Collection[str], str]]:
    if args.tensor_parallel_degree <= 1:
        keys = ["sequence_parallel", "sequence_parallel_config", "fuse_sequence_parallel_allreduce"]
        yield [*keys, "tensor_parallel_config"], " without tensor parallelism over several ranks"
    if args.pipeline_parallel_degree <= 1:
        yield ["pipeline_parallel_config"], " without pipeline_parallel_degree"
    if args.world_size == 1:
        yield ["data_parallel_config", "expert_parallel_degree"], " on one rank"
    if not args.sharding:
        keys = ["sharding", "sharding_degree", "sharding_parallel_degree", "sharding_parallel_config"]
        yield [*keys, "sharding_comm_buffer_size_MB"], ": the run is not sharded over several ranks"
