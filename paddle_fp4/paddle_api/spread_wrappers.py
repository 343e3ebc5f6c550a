"""Adapts Paddle's parallel wrappers to spread experts, whose shares they would take for replicas.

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

from paddle_fp4.paddle_api import arguments_by_name, expect, expect_attributes, wrap
from paddle_fp4.paddle_api.gradients import guard_clip_functions
from paddle_fp4.paddle_api.optimizer import parameters as parameters_of
from paddle_fp4.paddle_api.spread import Spread, expert_groups, is_spread, on_any_rank, spread_of
from paddle_fp4.paddle_api.spread_clipping import wrap_clips


@functools.cache
def wrap_paddle_for_spread_experts() -> None:
    wrap_clips()
    guard_clip_functions()
    wrap(hybrid_parallel_util, "_apply_collective_grads_eager", _all_reduce_other_gradients)
    wrap(paddle.amp.AmpScaler, "_unscale", _unscale_on_all_ranks)
    wrap(mix_precision_utils, "unscale_method", _unscale_on_all_ranks)
    _check_before(paddle.DataParallel, "init_reducer", _check_data_parallel)
    _check_before(DygraphShardingOptimizer, "__init__", _check_stage_1)
    _check_before(GroupShardedOptimizerStage2, "__init__", _check_stage_2)
    _check_before(GroupShardedStage3, "__init__", _check_stage_3)
    _check_before(FusedCommBuffer, "__init__", _check_fused_buffer)
    _check_before(sys.modules[dist.save_state_dict.__module__], "flatten_state_dict", _check_sharded)
    _check_before(sys.modules[dist.load_state_dict.__module__], "get_rank_to_files", _check_stored)


def _check_before(owner: Any, name: str, check: Callable[..., None]) -> None:
    """Run `check` before each call of `owner.name`, with those of the call's arguments that it names."""
    expect_attributes(owner, name)
    function = getattr(owner, name)
    needed = inspect.signature(check).parameters.keys()
    takes_them = needed <= inspect.signature(function).parameters.keys()
    expect(takes_them, f"{function.__qualname__} takes {', '.join(needed)}")

    def checked(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        arguments = arguments_by_name(stock, args, kwargs)
        check(**{argument: arguments[argument] for argument in needed})
        return stock(*args, **kwargs)

    wrap(owner, name, checked)


def _all_reduce_other_gradients(
    stock: Callable[..., None], parameters: Iterable[Tensor], comm_group: Any, *args: Any, **kwargs: Any
) -> None:
    """Leave out the experts' gradients, which are averaged already. Fleet does not look at `no_sync` here."""
    group = comm_group or dist.get_group()
    others = []
    for parameter in parameters:
        spread = spread_of(parameter)
        if spread is None or (spread.shares_in(group) == 1 and not spread.covers(group)):
            others.append(parameter)
        else:
            _check_replicas(parameter, spread, group)
    stock(others, comm_group, *args, **kwargs)


def _unscale_on_all_ranks(stock: Callable[[Any, Any], None], scaler: Any, optimizer: Any) -> None:
    """An overflow in one rank's experts must skip the step, and lower the loss scale, on all ranks."""
    stock(scaler, optimizer)
    if scaler.is_enable() and (groups := expert_groups(parameters_of(optimizer))):
        found = scaler._found_inf  # a number under MixPrecisionScaler
        found = found if isinstance(found, Tensor) else paddle.to_tensor([found])
        scaler._found_inf = on_any_rank(found, groups)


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
                "outside its group."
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
        elif is_spread(value):
            raise ValueError(
                f"{key} holds one rank's share of the experts, which a distributed checkpoint would take for "
                "all of them. Pass sharded_state_dict() in place of state_dict(), for the optimizer too."
            )


def _check_stored(metadata_list: list[Any], state_dict: Mapping[str, Any]) -> None:
    """Refuse a checkpoint with another number of experts. The loader would skip the missing ones."""
    _check_sharded(state_dict)
    for key, entry in state_dict.items():
        pieces = [piece for metadata in metadata_list for piece in metadata.state_dict_metadata.get(key, ())]
        if pieces and is_spread(getattr(entry, "local_tensor", None)):
            stored = max(piece.global_offset[0] + piece.local_shape[0] for piece in pieces)
            if stored != entry.global_shape[0]:
                raise ValueError(
                    f"The checkpoint has {stored} experts in {key}, and the layer has "
                    f"{entry.global_shape[0]} over all its ranks. It is from another model, or holds only "
                    "one rank's share."
                )
