"""Fleet's groups and strategy, which it shows only after `fleet.init`, and its linears' private fields."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology

from paddle_fp4.paddle_api import expect_attributes

expect_attributes(topology, "_HYBRID_PARALLEL_GROUP")


def fleet_group() -> Any:
    """Return fleet's tensor-parallel group, or None before `fleet.init`."""
    hybrid = topology._HYBRID_PARALLEL_GROUP
    return None if hybrid is None else hybrid.get_model_parallel_group()


def fleet_asks_for(option: str) -> bool:
    """Return one of the switches in the `mp_configs` of fleet's strategy."""
    if getattr(fleet.fleet, "_hcg", None) is not None:
        expect_attributes(fleet.fleet, "_user_defined_strategy")
    strategy = getattr(fleet.fleet, "_user_defined_strategy", None)
    return strategy is not None and bool(getattr(strategy.hybrid_configs["mp_configs"], option, False))


def start_parallel_linear(layer: Any, name: str | None, weight_attr: Any) -> None:
    """Stand in for the start of fleet's constructors, whose fields PaddleNLP's LoRA reads."""
    paddle.nn.Layer.__init__(layer)
    layer._name, layer._weight_attr, layer._dtype = name, weight_attr, paddle.get_default_dtype()
