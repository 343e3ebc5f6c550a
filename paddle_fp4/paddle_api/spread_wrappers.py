"""Tells Paddle's wrappers of experts that are spread over ranks, which they would take for copies of one.

Nothing is wrapped until a layer is spread, and other parameters are treated as before.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import paddle
from paddle import Tensor
from paddle import distributed as dist
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import DygraphShardingOptimizer
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from paddle.distributed.fleet.utils import hybrid_parallel_util, mix_precision_utils
from paddle.distributed.fleet.utils.tensor_fusion_helper import FusedCommBuffer

from paddle_fp4.paddle_api import expect, expect_attributes
from paddle_fp4.paddle_api.gradients import guard_the_clips
from paddle_fp4.paddle_api.optimizer import parameters as parameters_of
from paddle_fp4.paddle_api.spread import Spread, expert_groups, is_share, on_any_rank, spread_of
from paddle_fp4.paddle_api.spread_clipping import teach_the_clips


@functools.cache
def wrap_paddle_for_spread_experts() -> None:
    teach_the_clips()
    guard_the_clips()
    _wrap(hybrid_parallel_util, "_apply_collective_grads_eager", _skipping_averaged)
    _wrap(paddle.amp.AmpScaler, "_unscale", _sharing_overflows)
    _wrap(mix_precision_utils, "unscale_method", _sharing_overflows)
    _check_before(paddle.DataParallel, "init_reducer", _check_data_parallel)
    _check_before(DygraphShardingOptimizer, "__init__", _check_stage_1)
    _check_before(GroupShardedOptimizerStage2, "__init__", _check_stage_2)
    _check_before(GroupShardedStage3, "__init__", _check_stage_3)
    _check_before(FusedCommBuffer, "__init__", _check_fused_buffer)
    _check_before(sys.modules[dist.save_state_dict.__module__], "flatten_state_dict", _check_sharded)
    _check_before(sys.modules[dist.load_state_dict.__module__], "get_rank_to_files", _check_stored)


def _wrap(owner: Any, name: str, wrapper_for: Callable[[Any], Any]) -> None:
    expect_attributes(owner, name)
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(wrapper_for(stock)))


def _check_before(owner: Any, name: str, check: Callable[..., None]) -> None:
    """`check` is given those of the call's arguments that it names."""

    def wrapper_for(stock: Callable[..., Any]) -> Callable[..., Any]:
        signature, wanted = inspect.signature(stock), list(inspect.signature(check).parameters)
        expect({*wanted} <= {*signature.parameters}, f"{stock.__qualname__} takes {', '.join(wanted)}")

        def checked(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            check(*(call.arguments[argument] for argument in wanted))
            return stock(*args, **kwargs)

        return checked

    _wrap(owner, name, wrapper_for)


def _skipping_averaged(stock: Callable[..., None]) -> Callable[..., None]:
    """`fused_allreduce_gradients`, which fleet's hybrid optimizer calls, does not look at `no_sync`."""

    def all_reduce(parameters: Iterable[Tensor], comm_group: Any, *args: Any, **kwargs: Any) -> None:
        group, others = comm_group or dist.get_group(), []
        for parameter in parameters:
            spread = spread_of(parameter)
            if spread is None or (spread.shares_in(group) == 1 and not spread.covers(group)):
                others.append(parameter)
            else:
                _check_replicas(parameter, spread, group)
        stock(others, comm_group, *args, **kwargs)

    return all_reduce


def _sharing_overflows(stock: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """An overflow in one rank's experts must skip the step, and lower the loss scale, on all."""

    def unscale(scaler: Any, optimizer: Any) -> None:
        stock(scaler, optimizer)
        if scaler.is_enable() and (groups := expert_groups(parameters_of(optimizer))):
            found = scaler._found_inf  # a number under MixPrecisionScaler
            found = found if isinstance(found, Tensor) else paddle.to_tensor([found])
            scaler._found_inf = on_any_rank(found, groups)

    return unscale


def _check_replicas(weight: Tensor, spread: Spread, group: Any) -> None:
    if not weight.stop_gradient and not spread.covers(group):
        raise ValueError(
            f"The data-parallel ranks are {group.ranks}, but the experts in {weight.name} are spread over "
            f"only {list(spread.expert_ranks)}, with replicas on {list(spread.replica_ranks)}. The other "
            "ranks' copies would drift apart. Give the layer a replica_group of the ranks that hold the same "
            "experts."
        )


def _check_data_parallel(self: Any) -> None:
    for weight in self.parameters():
        if spread := spread_of(weight):
            _check_replicas(weight, spread, self.group)


def _refuse_shares(what: str, weights: Iterable[Tensor], group: Any) -> None:
    for weight in weights:
        if (spread := spread_of(weight)) and spread.shares_in(group or dist.get_group()) > 1:
            raise ValueError(
                f"{what} needs the same weights on all its ranks, but the ranks {list(spread.expert_ranks)} "
                f"hold different experts in {weight.name}. Leave it out, or spread the experts over ranks "
                "that it does not join."
            )


def _check_stage_1(optimizer: Any, hcg: Any) -> None:
    _refuse_shares("Sharding stage 1", parameters_of(optimizer), hcg.get_sharding_parallel_group())


def _check_stage_2(optim: Any, group: Any) -> None:
    _refuse_shares("Sharding stage 2", parameters_of(optim), group)


def _check_stage_3(layer: Any, group: Any) -> None:
    _refuse_shares("Sharding stage 3", layer.parameters(), group)


def _check_fused_buffer(params: list[Tensor], comm_group: Any) -> None:
    _refuse_shares("A fused gradient buffer, as under split_param or dp_comm_overlap,", params, comm_group)


def _check_sharded(state_dict: Mapping[str, Any]) -> None:
    for key, value in state_dict.items():
        if isinstance(value, Mapping):
            _check_sharded(value)
        elif is_share(value):
            raise ValueError(
                f"{key} holds one rank's share of the experts, which a distributed checkpoint would take for "
                "all of them. Pass sharded_state_dict() in place of state_dict(), for the optimizer too."
            )


def _check_stored(metadata_list: list[Any], state_dict: Mapping[str, Any]) -> None:
    """The loader would leave the experts that a checkpoint lacks as they are."""
    _check_sharded(state_dict)
    for key, entry in state_dict.items():
        pieces = [piece for metadata in metadata_list for piece in metadata.state_dict_metadata.get(key, ())]
        if pieces and is_share(getattr(entry, "local_tensor", None)):
            stored = max(piece.global_offset[0] + piece.local_shape[0] for piece in pieces)
            if stored != entry.global_shape[0]:
                raise ValueError(
                    f"The checkpoint has {stored} experts in {key}, and the layer has "
                    f"{entry.global_shape[0]} over all its ranks. It is from another model, or holds only "
                    "one rank's share."
                )
