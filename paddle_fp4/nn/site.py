"""A Site is one linear's place in a model: its recipe and its ranks. Layers that are alike share one."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology

from paddle_fp4 import comm
from paddle_fp4.core.linear import PLAIN, Layout, Plan
from paddle_fp4.core.protocols import Ops
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.core.settings import Settings
from paddle_fp4.ops.state import DelayedScaler, RoundingSeed


def fleet_group() -> Any:
    """Return fleet's tensor-parallel group, or None before `fleet.init`."""
    hybrid = topology._HYBRID_PARALLEL_GROUP
    return None if hybrid is None else hybrid.get_model_parallel_group()


def fleet_asks_for(option: str) -> bool:
    """Return one of the switches in the `mp_configs` of fleet's strategy."""
    strategy = getattr(fleet.fleet, "_user_defined_strategy", None)
    return strategy is not None and bool(getattr(strategy.hybrid_configs["mp_configs"], option, False))


class ScalingState(paddle.nn.Layer):
    """The parts that a recipe keeps from step to step. Those that it has no use for are None."""

    def __init__(self, recipe: Recipe, replica_name: str | None = None) -> None:
        """Tensor-parallel copies of a layer, whose generators may differ, take their seed from its name."""
        super().__init__()
        last, gradient = (None, *recipe.scheme.input)[-1], recipe.scheme.gradient
        self.input = DelayedScaler(last.format) if last and last.delayed else None
        self.gradient = DelayedScaler(gradient.format) if gradient and gradient.delayed else None
        start = None if replica_name is None else zlib.crc32(replica_name.encode()) // 2
        self.seed = RoundingSeed(start) if gradient and gradient.rounding == "stochastic" else None
        # Paddle finds a sublayer only after the usual lookup has failed, which is slow at every call.
        self.__dict__.update(self._sub_layers)

    def for_gradient(self) -> tuple[paddle.Tensor | None, paddle.Tensor | None]:
        """Return the gradient's history and a fresh seed."""
        scaler, seed = self.gradient, self.seed
        return None if scaler is None else scaler._buffers["amax_bits"], None if seed is None else seed.take()


@dataclass(frozen=True, eq=False)
class Site:
    recipe: Recipe
    layout: Layout
    group: Any  # of two or more ranks; None if the layout is PLAIN
    backend: str
    prefer_mc2: bool
    regather: bool

    @staticmethod
    def of(recipe: Recipe, layout: Layout, group: Any, backend: str, settings: Settings) -> Site:
        if layout == PLAIN or group is None or group.nranks == 1:
            return _site(recipe, PLAIN, None, "auto", False, False)
        regather = settings.regather or fleet_asks_for("recompute_allgather")
        return _site(recipe, layout, group, backend, settings.prefer_mc2, regather)

    def __reduce__(self) -> tuple[Any, ...]:
        return _site, tuple(vars(self).values())

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else int(self.group.nranks)

    def plan(self, ops: Ops, dtype: str) -> Plan:
        return _plan(self, ops, dtype, self._salt() if self.recipe.scheme.hadamard else 0)

    def _salt(self) -> int:
        # Tensor-parallel ranks each update their own copy of a plain layer. They must round alike, or the
        # copies drift apart. The low bit tells the gradient's two casts apart.
        replicas = fleet_group() if self.layout == PLAIN else None
        return 2 * int(paddle.distributed.get_rank() if replicas is None else replicas.ranks[0])


@lru_cache(maxsize=256)
def _site(*fields: Any) -> Site:
    return Site(*fields)


@lru_cache(maxsize=1024)
def _plan(site: Site, ops: Ops, dtype: str, salt: int) -> Plan:
    ranks = None
    if site.group is not None:
        ranks = comm.connect(
            site.group, site.backend, f"{site.recipe!r}, regather={site.regather}", site.prefer_mc2
        )
    return Plan(ops, site.recipe.scheme, dtype, site.layout, ranks, site.regather, salt)
