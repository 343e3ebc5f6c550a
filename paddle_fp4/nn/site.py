"""A Site is one linear's place in a model: its recipe and its ranks. Layers that are alike share one."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import paddle

from paddle_fp4 import comm
from paddle_fp4.core.linear import PLAIN, Layout, Plan
from paddle_fp4.core.protocols import Ops
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.core.settings import Settings
from paddle_fp4.ops.state import DelayedScaler, RoundingSeed, RunningAmax
from paddle_fp4.paddle_api.fleet import fleet_asks_for, fleet_group
from paddle_fp4.paddle_api.layers import buffers_of, sublayers_of


class ScalingState(paddle.nn.Layer):
    """The parts that a recipe keeps from step to step. Those that it has no use for are None."""

    def __init__(self, recipe: Recipe, replica_name: str | None = None) -> None:
        """Tensor-parallel copies of a layer, whose generators may differ, take their seed from its name."""
        super().__init__()
        last, gradient = (None, *recipe.scheme.input)[-1], recipe.scheme.gradient
        running = RunningAmax() if last and last.records_amax else None
        self.input = DelayedScaler(last.format) if last and last.delayed else running
        self.gradient = DelayedScaler(gradient.format) if gradient and gradient.delayed else None
        start = None if replica_name is None else zlib.crc32(replica_name.encode()) // 2
        self.seed = RoundingSeed(start) if gradient and gradient.rounding == "stochastic" else None
        # Paddle finds a sublayer only after the usual lookup has failed, which is slow at every call.
        self.__dict__.update(sublayers_of(self))

    def for_experts(self, count: int) -> ScalingState:
        """Give each buffer a first axis of experts. Each expert counts from a seed of its own."""
        for record in filter(None, (self.input, self.gradient)):
            record.keep("amax_bits", record.amax_bits.tile([count, 1]))
        if self.seed is not None:
            apart = paddle.to_tensor([[expert << 32] for expert in range(count)], "int64")
            self.seed.keep("counter", self.seed.counter + apart)
        return self

    def for_gradient(self) -> tuple[paddle.Tensor | None, paddle.Tensor | None]:
        """Return the gradient's history and a fresh seed."""
        scaler, seed = self.gradient, self.seed
        return None if scaler is None else buffers_of(scaler)[
            "amax_bits"
        ], None if seed is None else seed.take()


@dataclass(frozen=True, eq=False)
class Site:
    recipe: Recipe
    layout: Layout
    group: Any  # of two or more ranks; None if the layout is PLAIN
    backend: str
    prefer_mc2: bool
    regather: bool
    timeout: float | None = None

    @staticmethod
    def of(recipe: Recipe, layout: Layout, group: Any, backend: str, settings: Settings) -> Site:
        if layout == PLAIN or group is None or group.nranks == 1:
            return _site(recipe, PLAIN, None, "auto", False, False, None)
        regather = settings.regather or fleet_asks_for("recompute_allgather")
        return _site(recipe, layout, group, backend, settings.prefer_mc2, regather, settings.timeout)

    def under(self, recipe: Recipe) -> Site:
        return _site(*(vars(self) | {"recipe": recipe}).values())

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
            site.group,
            site.backend,
            f"{site.recipe!r}, regather={site.regather}",
            site.prefer_mc2,
            site.timeout,
        )
    return Plan(ops, site.recipe.scheme, dtype, site.layout, ranks, site.regather, salt)
