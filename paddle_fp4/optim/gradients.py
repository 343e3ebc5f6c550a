"""Weight gradients kept in FP8 from backward until they are cleared, and averaged over ranks in that form."""

from __future__ import annotations

import copy
import math
from typing import Any

import paddle
from paddle import Tensor
from paddle import distributed as dist

from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.optim import blocks
from paddle_fp4.optim.blocks import Blocks
from paddle_fp4.optim.state import SMALL, State, is_small
from paddle_fp4.paddle_api.amp import exact_ops
from paddle_fp4.paddle_api.fleet import fleet_topology
from paddle_fp4.paddle_api.gradients import divert, sink_of
from paddle_fp4.paddle_api.spread import on_any_rank


class KeptGradient:
    """Stands for a weight's `grad`."""

    def __init__(self, weight: Tensor) -> None:
        self.name, self.size = weight.name, math.prod(weight.shape)
        self.group: Any = None
        self.states: dict[str, State] = {}
        self.total: Blocks | None = None
        # Clearing leaves zeros where there has been a gradient, and AdamW takes a step on those too.
        self.exists = self.zeroed = False
        # The last step's unscaling and clipping, which is applied only if `total` is used again.
        self.factor: Tensor | None = None
        self._additions = 0
        divert(weight, self)

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of a weight has no hook."""

    @property
    def block_count(self) -> int:
        return blocks.block_count(self.size, self.group.nranks if self.group else 1)

    @property
    def present(self) -> bool:
        return self.total is not None or self.zeroed

    def add(self, gradient: Tensor) -> None:
        self._apply_factor()
        with paddle.no_grad():
            self.total = blocks.pack(gradient, self.total, self.block_count, **self._seed())
        self.exists = True
        self._additions += 1

    def clear(self, set_to_zero: bool) -> None:
        self.exists = self.zeroed = self.exists and set_to_zero
        self.total, self.factor, self._additions = None, None, 0

    def average(self) -> Blocks:
        """Replace the total with the ranks' mean, as DataParallel does to a `grad`.

        Each rank sums its share of all ranks' blocks in float32, and hands that share round.
        """
        self._apply_factor()
        self.total, self.exists = self.total or blocks.zeros(self.block_count), True
        if self.group:
            size, seed = self.group.nranks, self._seed(exchange=True)
            parts = Blocks(*(_all_to_all(tensor, self.group) for tensor in self.total))
            share = blocks.pack(None, parts, self.block_count // size, alpha=1 / size, **seed)
            self.total = Blocks(*(_all_gather(tensor, self.group) for tensor in share))
        return self.total

    def _apply_factor(self) -> None:
        if self.total is not None and self.factor is not None:
            with exact_ops():
                values = self.total.values([self.size]) * self.factor
            self.total, self.factor = blocks.pack(values, None, self.block_count, **self._seed()), None
            self._additions += 1

    def _seed(self, exchange: bool = False) -> dict[str, int]:
        """It is made of counts, so that a resumed run needs nothing but the step."""
        if moments := self.states.get(self.name):
            moments.end_loan()
        # Tensor-parallel ranks share a salt, since they must agree on a weight that they all hold.
        step, rank = moments.step if moments else 0, self.group.rank if self.group else 0
        return {"seed": step << 24 | self._additions, "salt": 1 + 2 * rank + exchange}


def kept_gradient(parameter: Tensor) -> KeptGradient | None:
    kept: KeptGradient | None = sink_of(parameter)
    return kept


def _all_to_all(parts: Tensor, group: Any) -> Tensor:
    if group.backend != "GLOO":
        received = paddle.empty_like(parts)
        dist.alltoall_single(received, parts, group=group)
        return received
    # gloo has none. A scatter from each rank moves the same bytes.
    shape = [parts.shape[0] // group.nranks, *parts.shape[1:]]
    slots = [paddle.empty(shape, parts.dtype) for _ in range(group.nranks)]
    for root, slot in enumerate(slots):
        group.process_group.scatter_tensor(slot, parts, root, True)
    return paddle.concat(slots)


def _all_gather(share: Tensor, group: Any) -> Tensor:
    whole = paddle.empty([group.nranks * share.shape[0], *share.shape[1:]], share.dtype)
    group.process_group.all_gather_into_tensor(whole, share, True).wait()
    return whole


def _groups(weights: list[Tensor], data_group: Any) -> tuple[Any, Any]:
    """Return the data- and tensor-parallel groups, or None for one that has a single rank."""
    topology, tensor_group = fleet_topology(), None
    if topology is not None:
        for kind in ("sharding", "pipe", "sep"):
            if (degree := getattr(topology, f"get_{kind}_parallel_world_size")()) > 1:
                raise ValueError(
                    f"FP8 gradients do not go with a {kind} degree of {degree}, "
                    "only with data, tensor and sequence parallelism."
                )
        data_group = data_group or topology.get_data_parallel_group()
        tensor_group = topology.get_model_parallel_group()
    elif dist.get_world_size() > 1:
        if not dist.is_initialized() or any(weight.is_distributed for weight in weights):
            raise ValueError(
                "On several ranks, FP8 gradients need fleet.init first, "
                "or init_parallel_env for data parallelism alone."
            )
        data_group = data_group or dist.get_group()
    data, tensor = (group if group and group.nranks > 1 else None for group in (data_group, tensor_group))
    return data, tensor


def _eligible(weight: Tensor | None) -> bool:
    if weight is None or weight.stop_gradient or is_small(weight):
        return False
    # Fleet sums a `sequence_parallel` gradient with a hook of its own, and `no_sync` marks an expert.
    special = getattr(weight, "sequence_parallel", False) or getattr(weight, "no_sync", False)
    return not special or kept_gradient(weight) is not None


class Fp8Gradients:
    """The FP8 gradients of one optimizer."""

    def __init__(
        self,
        model: paddle.nn.Layer,
        parameters: list[Tensor],
        states: dict[str, State],
        group: Any,
        scaler: Any,
    ) -> None:
        if not isinstance(model, paddle.nn.Layer):
            raise TypeError(f"model is a {type(model).__name__}. It must be a paddle.nn.Layer.")
        if isinstance(model, paddle.DataParallel):
            raise ValueError("The model is already a DataParallel. Ask for FP8 gradients before wrapping it.")
        layers = model.sublayers(include_self=True)
        converted = {id(x) for layer in layers if isinstance(layer, QuantizedLinear) for x in layer.masters}
        self.weights = [weight for weight in parameters if id(weight) in converted and _eligible(weight)]
        if not self.weights:
            raise ValueError(
                f"FP8 gradients are for converted linears' trainable weights of {SMALL} values or more, "
                "and the optimizer has none of those."
            )
        if any(hasattr(weight, "main_grad") and not kept_gradient(weight) for weight in self.weights):
            raise ValueError("The weights have a main_grad. Ask for FP8 gradients before MixPrecisionLayer.")
        self.scaler, self._states = scaler, states
        # What a Trainer divides the other gradients by before the step.
        self.divisor = 1
        self._group, self._tensor_group = _groups(self.weights, group)
        self._attach()
        self.hide_from_data_parallel(True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Fp8Gradients:
        """A copy of a weight has lost its hook, and a process group can't be copied."""
        twin = memo[id(self)] = copy.copy(self)
        twin.weights, twin.scaler, twin._states = copy.deepcopy(
            (self.weights, self.scaler, self._states), memo
        )
        twin._attach()
        for weight, copied in zip(self.weights, twin.weights, strict=True):
            copied.no_sync = getattr(weight, "no_sync", False)
        return twin

    def _attach(self) -> None:
        self._kept = [kept_gradient(weight) or KeptGradient(weight) for weight in self.weights]
        for kept in self._kept:
            kept.group, kept.states = self._group, self._states
            kept.clear(set_to_zero=False)

    def hide_from_data_parallel(self, hidden: bool) -> None:
        """It would all-reduce zeros for the weights. It won't broadcast hidden ones either, so this does."""
        for weight in self.weights if self._group and not self._tensor_group else ():
            weight.no_sync = hidden
            with paddle.no_grad():
                dist.broadcast(weight, self._group.ranks[0], self._group)

    def averaged(self, chosen: list[Tensor]) -> list[tuple[Tensor, Blocks]]:
        """Return each chosen weight that has a gradient on some rank, with the ranks' mean."""
        wanted = set(map(id, chosen))
        pairs = [pair for pair in zip(self.weights, self._kept, strict=True) if id(pair[0]) in wanted]
        present = [kept.present for _, kept in pairs]
        if self._group and pairs:
            present = on_any_rank(paddle.to_tensor(present), [self._group]).tolist()
        return [
            (weight, kept.average())
            for (weight, kept), has_one in zip(pairs, present, strict=True)
            if has_one
        ]

    def overflowed_anywhere(self, witnesses: list[Tensor], known: bool, expert_groups: list[Any]) -> bool:
        """Data-parallel ranks hold the same means, so only ranks with other weights need asking."""
        values = paddle.concat([paddle.full([1], math.nan if known else 0, "float32"), *witnesses])
        return bool(on_any_rank(~values.isfinite().all(keepdim=True), [self._tensor_group, *expert_groups]))
