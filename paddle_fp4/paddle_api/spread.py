"""Expert parallelism: which ranks hold a layer's experts, and the marks on its tensors that say so."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle import distributed as dist
from paddle.distributed.communication import group as paddle_groups

from paddle_fp4.paddle_api import expect_attributes

expect_attributes(paddle_groups, "_GroupManager")


@dataclass(frozen=True)
class Spread:
    """How a layer's experts are spread over ranks. The experts on one rank are its share.

    It holds the groups' ids and not the groups, so that it can be copied and pickled.
    """

    rank: int
    expert_ranks: tuple[int, ...]  # each holds another share of the experts
    replica_ranks: tuple[int, ...]  # each holds this rank's share
    group_ids: tuple[int, ...]

    @staticmethod
    def over(expert_group: Any, replica_group: Any) -> Spread:
        """Describe this rank's place in the two groups, either of which may be None."""
        rank = dist.get_rank()
        groups = (expert_group, replica_group)
        experts, replicas = (tuple(group.ranks) if group else (rank,) for group in groups)
        if set(experts) & set(replicas) != {rank}:
            raise ValueError(
                f"expert_group={list(experts)} and replica_group={list(replicas)} may have only this rank in "
                "common: the first group's ranks hold different experts, and the second's hold the same ones."
            )
        return Spread(rank, experts, replicas, tuple(group.id for group in groups if group))

    @property
    def degree(self) -> int:
        return len(self.expert_ranks)

    @property
    def share(self) -> int:
        """This rank's position in the expert group."""
        return self.expert_ranks.index(self.rank)

    @property
    def expert_group(self) -> Any:
        return self._group_of(self.expert_ranks)

    @property
    def replica_group(self) -> Any:
        return self._group_of(self.replica_ranks)

    def shares_in(self, group: Any) -> int:
        """Count the different shares of the experts that the ranks of another group hold."""
        return len(set(self.expert_ranks) & set(group.ranks))

    def covers(self, group: Any) -> bool:
        """Whether `average` already includes the tokens of every rank of another group."""
        replicas = len(set(self.replica_ranks) & set(group.ranks))
        return len(group.ranks) <= self.shares_in(group) * replicas

    def average(self, gradient: Tensor) -> None:
        """Turn a sum over the expert group's tokens into the gradient of all ranks' mean loss, in place."""
        self._group_of(self.expert_ranks)  # raises if a pickled layer has been loaded on the wrong rank
        gradient.scale_(1 / (self.degree * len(self.replica_ranks)))
        if replicas := self.replica_group:
            dist.all_reduce(gradient, group=replicas)

    def _group_of(self, ranks: tuple[int, ...]) -> Any:
        if len(ranks) == 1:
            return None
        known = paddle_groups._GroupManager.group_map_by_id
        # A layer that another run has pickled takes any group of the same ranks.
        own_groups = [known[i] for i in self.group_ids if i in known]
        for group in (*own_groups, *known.values()):
            if tuple(group.ranks) == ranks and dist.get_rank() == self.rank:
                return group
        raise RuntimeError(
            f"These experts were built on rank {self.rank} of the group {list(ranks)}, and can train only on "
            f"that rank of such a group. This is rank {dist.get_rank()} of {dist.get_world_size()}. Make the "
            "group with new_group, or move the experts through sharded_state_dict."
        )


def mark_spread(tensor: Tensor, spread: Spread) -> None:
    tensor.no_sync = True  # so Paddle's wrappers don't broadcast it, and DataParallel leaves its gradient
    # `split_param` hands this dict on to the slices that it puts in a parameter's place.
    settings = getattr(tensor, "optimize_attr", None) or {"learning_rate": 1.0}
    tensor.optimize_attr = {**settings, "fp4_spread": spread}


def mark_spread_weight(weight: Tensor, spread: Spread) -> None:
    mark_spread(weight, spread)
    weight.is_distributed = weight.expert = True


def spread_of(tensor: Any) -> Spread | None:
    settings = getattr(tensor, "optimize_attr", None)
    return settings.get("fp4_spread") if settings else None


def is_spread(tensor: Any) -> bool:
    """Whether other ranks hold the rest of this tensor's experts."""
    spread = spread_of(tensor)
    return spread is not None and spread.degree > 1


def expert_groups(parameters: Iterable[Tensor]) -> list[Any]:
    """Return the groups over which any of these parameters are spread, in the same order on every rank."""
    spreads = {spread.expert_ranks: spread for spread in map(spread_of, parameters) if spread}
    return [spread.expert_group for spread in spreads.values() if spread.degree > 1]


def on_any_rank(flags: Tensor, groups: Iterable[Any]) -> Tensor:
    """Return the logical or of `flags` over the groups, of which any may be None."""
    flags = flags.astype("int32").clone()
    for group in filter(None, groups):
        dist.all_reduce(flags, dist.ReduceOp.MAX, group)
    return flags.astype(paddle.bool)
