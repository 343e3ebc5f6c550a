"""Gives a Trainer `fp4.AdamW` and FP8 weight gradients, as the config keys say."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations.trainer.library import Callback, logger, sharding_stages
from paddle_fp4.optim import AdamW
from paddle_fp4.paddle_api.optimizer import arguments
from paddle_fp4.paddle_api.pipeline import mark_shared_weights

# Options that join weights into one tensor, unless `split_param` is on.
_NEED_SPLIT_PARAM = ("stage1_overlap", "sharding_comm_overlap", "pp_sharding_comm_overlap")
# Options that join weights, or reach into the optimizer's moments or master weights.
_OPTIMIZER_CONFLICTS = (
    "stage1_tensor_fusion",
    "flatten_param_grads",
    "sync_moment",
    "pp_sync_moment",
    "fuse_optimizer_states",
    "offload_optim",
    "enable_auto_parallel",
    "enable_zero_cost_checkpoint",
    "tensorwise_offload_optimizer",
    "save_sharded_model",
    "load_sharded_model",
    "sharded_model_from_ema",
)
# Options that work on whole gradients.
_GRADIENT_CONFLICTS = ("delay_scale_loss", "fused_linear_param_grad_add", "sync_grad", "use_expert_parallel")
# Kinds of parallelism that FP8 gradients don't support, under PaddleNLP's and PaddleFormers' names.
_GRADIENT_CONFLICT_DEGREES = (
    "sharding_parallel_degree",
    "sharding_parallel_size",
    "pipeline_parallel_degree",
    "pipeline_model_parallel_size",
    "sep_parallel_degree",
    "sep_parallel_size",
    "context_parallel_degree",
    "context_parallel_size",
)


def set_up_optimizer(trainer: Any, settings: Settings) -> None:
    """Call it once the model is converted. With the keys off, Paddle's AdamW can still load our state."""
    fp8 = settings.weight_gradient == "fp8"
    if fp8 and not settings.optimizer:
        raise ConfigError(
            'fp4_weight_gradient=fp8 needs "fp4_optimizer": true, as no other optimizer reads them'
        )
    if not settings.optimizer:
        _when_optimizer_exists(trainer, lambda: _prepare_stock(trainer.optimizer))
        return
    if conflict := next(_optimizer_conflicts(trainer.args), None):
        raise ConfigError(f"fp4_optimizer does not go with {conflict}. Leave out one of them")
    if fp8 and (conflict := next(_gradient_conflicts(trainer.args), None)):
        raise ConfigError(f"fp4_weight_gradient=fp8 does not go with {conflict}. Leave out one of them")
    _when_optimizer_exists(trainer, lambda: _replace_adamw(trainer, fp8))


def _when_optimizer_exists(trainer: Any, action: Callable[[], None]) -> None:
    """Run `action` now if the Trainer was given an optimizer, and else once it has made one."""
    if getattr(trainer, "optimizer", None) is not None:
        action()
    elif create := getattr(trainer, "create_optimizer", None):

        @functools.wraps(create)
        def create_optimizer(*args: Any, **kwargs: Any) -> Any:
            if trainer.optimizer is None:
                create(*args, **kwargs)
                action()
            return trainer.optimizer

        trainer.create_optimizer = create_optimizer


def _prepare_stock(optimizer: Any) -> None:
    # The Trainer builds its own clip, so its user could not choose `fp4.ClipGradByGlobalNorm`.
    clip = getattr(optimizer, "_grad_clip", None)
    if isinstance(clip, paddle.nn.ClipGradByGlobalNorm):
        clip.counts_spread_experts = True
    if type(optimizer) is paddle.optimizer.AdamW:
        optimizer.set_state_dict = functools.partial(_load_as_stock, optimizer)


def _load_as_stock(optimizer: Any, state_dict: dict[str, Any]) -> None:
    ours = any(key.endswith("_fp4_header") for key in state_dict)
    paddle.optimizer.AdamW.set_state_dict(optimizer, AdamW.to_stock(state_dict) if ours else state_dict)


def _options_on(args: Any, names: tuple[str, ...]) -> Iterator[str]:
    """Yield those of the options that are on.

    PaddleNLP has most as words in a `*_parallel_config`, and PaddleFormers as keys of their own.
    """
    for kind in ("sharding", "tensor", "pipeline"):
        given = getattr(args, f"{kind}_parallel_config", None) or ""
        words = given.replace(",", " ").split() if isinstance(given, str) else given
        for option in words:
            if any(name in option for name in names):
                yield f"{option} in {kind}_parallel_config"
    keys = (prefix + name for name in names for prefix in ("", "mp_", "tp_", "sd_"))
    yield from (key for key in keys if getattr(args, key, False))


def _optimizer_conflicts(args: Any) -> Iterator[str]:
    yield from (f"sharding={stage}" for stage in sharding_stages(args) if stage not in ("stage1", "stage2"))
    yield from _options_on(args, _OPTIMIZER_CONFLICTS)
    if not any(_options_on(args, ("split_param",))):
        yield from (f"{option} without split_param" for option in _options_on(args, _NEED_SPLIT_PARAM))
    for key in ("save_checkpoint_format", "load_checkpoint_format"):
        if getattr(args, key, None) == "sharding_io":
            yield f"{key}=sharding_io"


def _gradient_conflicts(args: Any) -> Iterator[str]:
    yield from (
        f"{name}={getattr(args, name)}" for name in _GRADIENT_CONFLICT_DEGREES if getattr(args, name, 1) > 1
    )
    yield from _options_on(args, _GRADIENT_CONFLICTS)


def _replace_adamw(trainer: Any, fp8: bool) -> None:
    """Replace the AdamW that the Trainer or its user has made with ours, under the same settings."""
    stock = trainer.optimizer
    if not isinstance(stock, AdamW) and type(stock) is not paddle.optimizer.AdamW:
        raise ConfigError(
            f"fp4_optimizer replaces AdamW, and the Trainer's optimizer is {type(stock).__name__}"
        )
    try:
        optimizer = trainer.optimizer = stock if isinstance(stock, AdamW) else _with_settings_of(stock)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"fp4_optimizer: {error}") from None
    _match_checkpoint_format(optimizer, trainer.args)
    optimizer._store.updates_only_some = "stage2" in sharding_stages(trainer.args)
    mark_shared_weights(trainer.model)
    optimizer._store.knows_shared_weights = True
    optimizer._gradients_outlive_step = False
    trainer.add_callback(_OptimizerCallback(optimizer))
    if fp8:
        try:
            optimizer.use_fp8_gradients(
                trainer.model, scaler=trainer.scaler if trainer.do_grad_scaling else None
            )
        except ValueError as error:
            raise ConfigError(f"fp4_weight_gradient=fp8: {error}") from None
        if optimizer._fp8 and _sums_micro_batches(trainer):
            optimizer._fp8.divisor = trainer.args.gradient_accumulation_steps
    logger().info(f"The optimizer is paddle_fp4's AdamW{', with FP8 weight gradients' if fp8 else ''}.")


def _sums_micro_batches(trainer: Any) -> bool:
    """PaddleFormers divides the gradients by the micro-batch count, and not the loss. It misses ours."""
    return any(cls.__module__.startswith("paddleformers.") for cls in type(trainer).__mro__)


def _with_settings_of(stock: Any) -> AdamW:
    optimizer = AdamW(**arguments(stock))
    optimizer.set_state_dict(stock.state_dict())
    return optimizer


def _match_checkpoint_format(optimizer: AdamW, args: Any) -> None:
    """Unified and flex checkpoints merge and split moments by stock names, and need every master weight."""
    chosen = getattr(args, "save_checkpoint_format", None)
    unified = getattr(args, "unified_checkpoint", False) or chosen == "unified_checkpoint"
    optimizer._saves_stock_form = unified or chosen == "flex_checkpoint"
    # A unified checkpoint sends them between devices.
    optimizer._saves_from_host = chosen == "flex_checkpoint" or not unified


class _OptimizerCallback(Callback):
    def __init__(self, optimizer: AdamW) -> None:
        self._optimizer = optimizer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        """Broadcast the loaded weights, and clear their `no_sync`, by which the Trainer knows an expert."""
        if gradients := self._optimizer._fp8:
            gradients.hide_from_data_parallel(False)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        """Free the stock-format copy of the state that a checkpoint used. It would raise the peak."""
        self._optimizer._store.read_back_stock_forms()
