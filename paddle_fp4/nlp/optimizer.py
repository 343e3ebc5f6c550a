"""Gives a Trainer `fp4.AdamW` and FP8 weight gradients, as the config keys say."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from paddle_fp4.nlp import config
from paddle_fp4.nlp.errors import ConfigError
from paddle_fp4.nlp.library import Callback, logger
from paddle_fp4.optim import AdamW, state

# Parts of the Trainer's `*_parallel_config` that flatten weights or reach into the optimizer's moments,
_AGAINST_OPTIMIZER = (
    "split_param",
    "stage1_tensor_fusion",
    "stage1_overlap",
    "sharding_comm_overlap",
    "sync_moment",
)
# and those that work on whole gradients.
_AGAINST_GRADIENTS = ("delay_scale_loss", "fused_linear_param_grad_add", "sync_grad")
# With PaddleFormers' names.
_DEGREES_AGAINST_GRADIENTS = (
    "sharding_parallel_degree",
    "sharding_parallel_size",
    "pipeline_parallel_degree",
    "pipeline_model_parallel_size",
    "sep_parallel_degree",
    "sep_parallel_size",
    "context_parallel_degree",
    "context_parallel_size",
)


def install(trainer: Any) -> None:
    """Call it once the model is converted. With the keys off, stock AdamW learns to load our state."""
    settings = config.current()
    fp8 = settings.weight_gradient == "fp8"
    if fp8 and not settings.optimizer:
        raise ConfigError('fp4_weight_gradient=fp8 needs "fp4_optimizer": true, as no other can read them')
    if not settings.optimizer:
        _with_optimizer(trainer, lambda: _let_load_ours(trainer.optimizer))
        return
    for conflict in _optimizer_conflicts(trainer.args):
        raise ConfigError(f"fp4_optimizer does not go with {conflict}. Leave out one of them")
    for conflict in _gradient_conflicts(trainer.args) if fp8 else ():
        raise ConfigError(f"fp4_weight_gradient=fp8 does not go with {conflict}. Leave out one of them")
    _with_optimizer(trainer, lambda: _adopt(trainer, fp8))


def _with_optimizer(trainer: Any, act: Callable[[], None]) -> None:
    """Act now if the Trainer was given an optimizer, and else once it has made one."""
    if getattr(trainer, "optimizer", None) is not None:
        act()
    elif create := getattr(trainer, "create_optimizer", None):

        @functools.wraps(create)
        def create_optimizer(*args: Any, **kwargs: Any) -> Any:
            if trainer.optimizer is None:
                create(*args, **kwargs)
                act()
            return trainer.optimizer

        trainer.create_optimizer = create_optimizer


def _let_load_ours(optimizer: Any) -> None:
    if type(optimizer) is paddle.optimizer.AdamW:
        optimizer.set_state_dict = functools.partial(_load_as_stock, optimizer)


def _load_as_stock(optimizer: Any, state_dict: dict[str, Any]) -> None:
    ours = any(key.endswith("_fp4_header") for key in state_dict)
    paddle.optimizer.AdamW.set_state_dict(optimizer, AdamW.to_stock(state_dict) if ours else state_dict)


def _parallel_options(args: Any, parts: tuple[str, ...]) -> Iterator[str]:
    for kind in ("sharding", "tensor", "pipeline"):
        given = getattr(args, f"{kind}_parallel_config", None) or ""
        for option in given.replace(",", " ").split() if isinstance(given, str) else given:
            if any(part in option for part in parts):
                yield f"{option} in {kind}_parallel_config"


def _switches(args: Any, names: tuple[str, ...]) -> Iterator[str]:
    return (name for name in names if getattr(args, name, False))


def _optimizer_conflicts(args: Any) -> Iterator[str]:
    yield from (f"sharding={stage.value}" for stage in args.sharding or () if stage.value != "stage1")
    yield from _parallel_options(args, _AGAINST_OPTIMIZER)
    yield from _switches(
        args,
        (
            "offload_optim",
            "flatten_param_grads",
            "enable_auto_parallel",
            "save_sharded_model",
            "load_sharded_model",
            *_AGAINST_OPTIMIZER,
        ),
    )


def _gradient_conflicts(args: Any) -> Iterator[str]:
    yield from (
        f"{name}={getattr(args, name)}" for name in _DEGREES_AGAINST_GRADIENTS if getattr(args, name, 1) > 1
    )
    yield from _parallel_options(args, _AGAINST_GRADIENTS)
    yield from _switches(args, ("use_expert_parallel",))


def _adopt(trainer: Any, fp8: bool) -> None:
    """Replace the AdamW that the Trainer or its user has made with ours, under the same settings."""
    stock = trainer.optimizer
    if not isinstance(stock, AdamW) and type(stock) is not paddle.optimizer.AdamW:
        raise ConfigError(
            f"fp4_optimizer replaces AdamW, and the Trainer's optimizer is {type(stock).__name__}"
        )
    try:
        optimizer = trainer.optimizer = stock if isinstance(stock, AdamW) else _like(stock)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"fp4_optimizer: {error}") from None
    if getattr(trainer.args, "unified_checkpoint", False):
        stock_form = functools.partial(_state_for_unified_checkpoint, optimizer)
        optimizer.state_dict = stock_form  # type: ignore[method-assign]
    if fp8:
        try:
            optimizer.use_fp8_gradients(
                trainer.model, scaler=trainer.scaler if trainer.do_grad_scaling else None
            )
        except ValueError as error:
            raise ConfigError(f"fp4_weight_gradient=fp8: {error}") from None
        trainer.add_callback(_AfterWrapping(optimizer._fp8))
    logger().info(f"The optimizer is paddle_fp4's AdamW{', with FP8 weight gradients' if fp8 else ''}.")


def _like(stock: Any) -> AdamW:
    names = (
        "learning_rate",
        "beta1",
        "beta2",
        "epsilon",
        "weight_decay",
        "lr_ratio",
        "apply_decay_param_fun",
    )
    settings = {
        name: getattr(stock, f"_{name}") for name in (*names, "grad_clip", "lazy_mode", "amsgrad", "name")
    }
    optimizer = AdamW(parameters=stock._param_groups, **settings)
    optimizer.set_state_dict(stock.state_dict())
    return optimizer


def _state_for_unified_checkpoint(optimizer: AdamW) -> dict[str, Any]:
    """It merges and splits moments by their stock names and shapes, and wants every master weight."""
    stock = AdamW.to_stock(AdamW.state_dict(optimizer))
    for weight in optimizer._parameters():
        if weight.name in optimizer._states and weight.dtype != paddle.float32:
            masters = stock.setdefault("master_weights", {})
            masters.setdefault(weight.name, state.master_copy(weight.name, weight))
    return stock


class _AfterWrapping(Callback):
    """By now the first rank has loaded any checkpoint, and the Trainer would take `no_sync` for an expert."""

    def __init__(self, gradients: Any) -> None:
        self._gradients = gradients

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._gradients.hide_from_data_parallel(False)
