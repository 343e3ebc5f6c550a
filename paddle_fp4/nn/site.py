"""A Site is one linear's place in a model: its recipe, its ranks and its state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet.base import topology

from paddle_fp4 import comm
from paddle_fp4.core.linear import PLAIN, Layout, Plan
from paddle_fp4.core.quantize import History, Noise
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.amp import autocast_dtype
from paddle_fp4.ops.state import DelayedScaler, RoundingSeed


def fleet_group() -> Any:
    """Return fleet's tensor-parallel group, or None before `fleet.init`."""
    hybrid = topology._HYBRID_PARALLEL_GROUP
    return None if hybrid is None else hybrid.get_model_parallel_group()


class ScalingState(paddle.nn.Layer):
    """The parts that a recipe keeps from step to step. Those that it has no use for are None."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        last, gradient = (None, *recipe.scheme.input)[-1], recipe.scheme.gradient
        self.input = DelayedScaler(last.format) if last and last.delayed else None
        self.gradient = DelayedScaler(gradient.format) if gradient and gradient.delayed else None
        self.seed = RoundingSeed() if gradient and gradient.rounding == "stochastic" else None


@dataclass(frozen=True)
class Site:
    recipe: Recipe
    layout: Layout = PLAIN
    group: Any = None  # of two or more ranks, unless the layout is PLAIN
    backend: str | None = None
    regather: bool = False
    state: ScalingState | None = None

    def output_shape(self, shape: list[int], features: int) -> list[int]:
        ranks = 1 if self.layout == PLAIN else self.group.nranks
        return [*self.layout.output_rows(list(shape), ranks), features]

    def plan(self, x: Tensor) -> Plan:
        ops = ops_for(x)
        ranks = None
        if self.layout != PLAIN:
            ranks = comm.connect(self.group, self.backend, f"{self.recipe!r}, regather={self.regather}")
        return Plan(
            ops, self.recipe.scheme, autocast_dtype() or ops.dtype(x), self.layout, ranks, self.regather
        )

    def input_history(self) -> AbstractContextManager[History | None]:
        scaler = self.state.input if self.state is not None else None
        return nullcontext() if scaler is None else scaler._advancing()

    @contextmanager
    def gradient_state(self) -> Iterator[tuple[History | None, Noise | None]]:
        scaler, seed = (None, None) if self.state is None else (self.state.gradient, self.state.seed)
        noise = None if seed is None else seed.take(self._noise_rank())
        with nullcontext() if scaler is None else scaler._advancing(in_forward=False) as history:
            yield history, noise

    def _noise_rank(self) -> int:
        # Tensor-parallel ranks each update their own copy of a plain layer. They must round alike, or the
        # copies drift apart.
        replicas = fleet_group() if self.layout == PLAIN else None
        return int(paddle.distributed.get_rank() if replicas is None else replicas.ranks[0])
