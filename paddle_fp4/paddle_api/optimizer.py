"""The private parts of Paddle's AdamW, and of the wrappers that fleet puts around it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)
from paddle.distributed.fleet.utils.hybrid_parallel_util import obtain_optimizer_parameters_list

from paddle_fp4.paddle_api import expect, expect_attributes, wrap

_GROUP_SETTINGS = ("beta1", "beta2", "epsilon", "weight_decay", "grad_clip")
_ARGUMENTS = (
    *_GROUP_SETTINGS,
    "learning_rate",
    "lr_ratio",
    "apply_decay_param_fun",
    "lazy_mode",
    "amsgrad",
    "name",
)


class ParameterGroup(NamedTuple):
    """Parameters that share their hyperparameters."""

    parameters: list[Tensor]
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    grad_clip: Any


class AdamWBase(paddle.optimizer.AdamW):
    """Routes Paddle's and the Trainers' private calls to `_step_with_gradients` and `_prepare_to_load`."""

    def __init__(self, *args: Any, lr_ratio: Callable[[Tensor], float] | None = None, **kwargs: Any) -> None:
        # Paddle refuses `lr_ratio` on the CPU, where it has no kernel for it.
        super().__init__(*args, **kwargs)
        expect_attributes(self, "_master_weights", "_multi_precision", *(f"_{name}" for name in _ARGUMENTS))
        expect_attributes(
            paddle.optimizer.AdamW, "_apply_optimize", "_create_accumulators", "_create_master_weight"
        )
        self._lr_ratio: Callable[[Tensor], float] | None = lr_ratio or self._lr_ratio
        # Fleet keeps master weights in step across ranks only when this is set.
        self._multi_precision = True
        _forward_stage_2_sharded_state_dict()

    def _step_with_gradients(self, gradients: list[tuple[Tensor, Tensor | None]]) -> None:
        raise NotImplementedError

    def _prepare_to_load(self, parameters: list[Tensor]) -> None:
        raise NotImplementedError

    def _apply_optimize(
        self,
        loss: Any,
        startup_program: Any,
        params_grads: Iterable[tuple[Tensor, Tensor | None]],
        param_group_idx: int = 0,
    ) -> None:
        """`minimize` and fleet's wrappers come here with the gradients, and do not call `step`."""
        expect(not isinstance(params_grads, Mapping), "an optimizer's wrappers pass it a list of gradients")
        self._step_with_gradients(list(params_grads))

    def _create_accumulators(self, block: Any, parameters: Iterable[Tensor]) -> None:
        """PaddleFormers calls this, and then loads a checkpoint into the new tensors."""
        self._prepare_to_load(list(parameters))

    def _create_master_weight(self, param: Tensor) -> Tensor:
        """Sharding calls this before it frees a weight, which the step is to rebuild from the copy."""
        raise RuntimeError(
            f"clear_param_storage needs a master copy of {param.name}, which fp4.AdamW does not keep. "
            "Use paddle.optimizer.AdamW for it."
        )


@functools.cache
def _forward_stage_2_sharded_state_dict() -> None:
    """Stage 2's wrapper reads stock AdamW's keys from `state_dict`, and never calls `sharded_state_dict`."""

    def sharded_state_dict(stock: Callable[..., Any], wrapper: Any, model_sharded_state_dict: Any) -> Any:
        if isinstance(optimizer := innermost(wrapper), AdamWBase):
            return optimizer.sharded_state_dict(model_sharded_state_dict)
        return stock(wrapper, model_sharded_state_dict)

    if hasattr(GroupShardedOptimizerStage2, "sharded_state_dict"):  # older Paddles lack it
        wrap(GroupShardedOptimizerStage2, "sharded_state_dict", sharded_state_dict)


def argument(optimizer: Any, name: str) -> Any:
    """Return the present value of one of the constructor's arguments."""
    return getattr(optimizer, f"_{name}")


def arguments(optimizer: Any) -> dict[str, Any]:
    """Return the constructor's arguments for another AdamW like this one."""
    expect_attributes(optimizer, "_param_groups", *(f"_{name}" for name in _ARGUMENTS))
    return {name: argument(optimizer, name) for name in _ARGUMENTS} | {"parameters": optimizer._param_groups}


def parameters(optimizer: Any) -> list[Tensor]:
    """Return the present list. Sharding replaces it with this rank's parameters, or with slices of them."""
    return list(obtain_optimizer_parameters_list(optimizer))


def as_one_group(optimizer: Any) -> ParameterGroup:
    """Return all parameters, with the optimizer's default hyperparameters."""
    settings = {name: argument(optimizer, name) for name in _GROUP_SETTINGS}
    return ParameterGroup(parameters(optimizer), **settings)


def groups(optimizer: Any) -> list[ParameterGroup]:
    given = optimizer._param_groups
    if not (given and isinstance(given[0], dict)):
        return [as_one_group(optimizer)]
    return [
        ParameterGroup(group["params"], **{name: group[name] for name in _GROUP_SETTINGS}) for group in given
    ]


def master_weights(optimizer: Any) -> dict[str, Tensor]:
    """Return the optimizer's own dict, which fleet reads and sharding stage 2 fills."""
    masters: dict[str, Tensor] = optimizer._master_weights
    return masters


def found_inf(optimizer: Any) -> Any:
    """Return whether a GradScaler found an overflow in this step, or None if there is no scaler."""
    return optimizer._get_auxiliary_var("found_inf")


def set_found_inf(optimizer: Any, found: bool) -> None:
    """Tell the GradScaler of an overflow, so that it lowers its scale."""
    optimizer._set_auxiliary_var("found_inf", found)


def loss_scale(scaler: Any) -> Tensor:
    expect_attributes(scaler, "_scale")
    return scaler._scale


def innermost(optimizer: Any) -> Any:
    """Return the optimizer inside fleet's wrappers."""
    while True:
        attributes = vars(optimizer)  # not getattr: the wrappers forward it
        inner = attributes.get("_inner_opt", attributes.get("_optim"))
        if inner is None or inner is optimizer:  # the latter under sharding stage 3
            break
        optimizer = inner
    expect_attributes(optimizer, "_parameter_list")
    return optimizer


def keeps_gradient(optimizer: Any, parameter: Tensor) -> bool:
    """Whether this rank holds the gradient. Under sharding stage 2, only the rank that updates it does."""
    owners = getattr(optimizer, "param2rank", None)
    return owners is None or bool(owners[parameter.name] == optimizer._rank)


def local_part(parameter: Tensor) -> Tensor:
    """Return what this rank stores of a parameter: a slice under sharding stage 3, and else all of it."""
    return getattr(parameter, "fw_storage", parameter)


def innermost_clip(clip: Any) -> Any:
    """Return the user's clip inside fleet's wrappers."""
    while hasattr(clip, "_clip"):
        clip = clip._clip
    return clip


def gradient_of(parameter: Tensor) -> Tensor | None:
    main_grad = getattr(parameter, "main_grad", None)
    return parameter._grad_ivar() if main_grad is None else main_grad
