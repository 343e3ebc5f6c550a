"""Fleet's private parts: its groups and strategy, its random generators, and its linears' fields."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle.base.core import ReduceOp as ReduceOp  # what a process group's own methods take
from paddle.distributed import fleet
from paddle.distributed.communication.group import _GroupManager
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.layers.mpu.random import RNGStatesTracker

from paddle_fp4.paddle_api import expect_attributes

expect_attributes(topology, "_HYBRID_PARALLEL_GROUP")
expect_attributes(_GroupManager, "group_map_by_id")


def fleet_topology() -> Any:
    """Return fleet's `HybridCommunicateGroup`, or None before `fleet.init`."""
    return getattr(fleet.fleet, "_hcg", None)


def fleet_group() -> Any:
    """Return fleet's tensor-parallel group, or None before `fleet.init`."""
    hybrid = topology._HYBRID_PARALLEL_GROUP
    return None if hybrid is None else hybrid.get_model_parallel_group()


def is_destroyed(group: Any) -> bool:
    """Whether `destroy_process_group` has been called on the group, or on all."""
    return group.id not in _GroupManager.group_map_by_id


def fleet_asks_for(option: str) -> bool:
    """Return one of the switches in the `mp_configs` of fleet's strategy."""
    if fleet_topology() is not None:
        expect_attributes(fleet.fleet, "_user_defined_strategy")
    strategy = getattr(fleet.fleet, "_user_defined_strategy", None)
    return strategy is not None and bool(getattr(strategy.hybrid_configs["mp_configs"], option, False))


def private_generator(seed: int) -> AbstractContextManager[None]:
    """Draw random numbers from a new generator, leaving the one that dropout and samplers use as it is."""
    tracker = RNGStatesTracker()
    tracker.add("private", seed)
    return tracker.rng_state("private")


def start_parallel_linear(layer: Any, name: str | None, weight_attr: Any) -> None:
    """Begin as fleet's parallel linears do, with the private fields that PaddleNLP's LoRA reads."""
    paddle.nn.Layer.__init__(layer)
    layer._name = name
    layer._weight_attr = weight_attr
    layer._dtype = paddle.get_default_dtype()
