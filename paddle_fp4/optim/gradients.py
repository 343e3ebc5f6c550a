"""Weight gradients kept in FP8 from backward until they are cleared, and averaged over ranks in that form."""

from __future__ import annotations

import copy
import itertools
import math
from typing import Any

import paddle
from paddle import Tensor
from paddle import distributed as dist

from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.optim import blocks
from paddle_fp4.optim.blocks import Fp8Blocks
from paddle_fp4.optim.state import MIN_PACKED_SIZE, ParameterState, is_small
from paddle_fp4.paddle_api.amp import exact_ops
from paddle_fp4.paddle_api.fleet import fleet_topology
from paddle_fp4.paddle_api.gradients import divert_gradients, sink_of
from paddle_fp4.paddle_api.spread import on_any_rank


class Fp8Accumulator:
    """Adds up a weight's gradients in FP8, in place of its `grad`."""

    def __init__(self, weight: Tensor) -> None:
        self.name = weight.name
        self.size = math.prod(weight.shape)
        self.group: Any = None  # data-parallel
        self.states: dict[str, ParameterState] = {}
        self.total: Fp8Blocks | None = None
        # As with `grad`, clearing a gradient that exists leaves zeros, on which AdamW takes a step too.
        self.exists = self.zeroed = False
        # The last step's unscaling and clipping, which is applied only if `total` is used again.
        self.factor: Tensor | None = None
        self._additions = 0
        divert_gradients(weight, self)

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
        self.total = self.factor = None
        self._additions = 0

    def average(self) -> Fp8Blocks:
        """Replace the total with the ranks' mean, as DataParallel does to a `grad`.

        It is a reduce-scatter that sums in float32, and then an all-gather.
        """
        self._apply_factor()
        self.total = self.total or blocks.zeros(self.block_count)
        self.exists = True
        if self.group:
            ranks = self.group.nranks
            seed = self._seed(averaging=True)
            parts = Fp8Blocks(*(_all_to_all(tensor, self.group) for tensor in self.total))
            mean = blocks.pack(None, parts, self.block_count // ranks, alpha=1 / ranks, **seed)
            self.total = Fp8Blocks(*(_all_gather(tensor, self.group) for tensor in mean))
        return self.total

    def _apply_factor(self) -> None:
        if self.total is not None and self.factor is not None:
            with exact_ops():
                values = self.total.values([self.size]) * self.factor
            self.total = blocks.pack(values, None, self.block_count, **self._seed())
            self.factor = None
            self._additions += 1

    def _seed(self, averaging: bool = False) -> dict[str, int]:
        """Return stochastic rounding's seed. It is made of counts, so a resumed run needs only the step."""
        step = 0
        if state := self.states.get(self.name):
            state.read_back_stock_form()
            step = state.step
        # Tensor-parallel ranks share a salt, since they must agree on a weight that they all hold.
        rank = self.group.rank if self.group else 0
        return {"seed": step << 24 | self._additions, "salt": 1 + 2 * rank + averaging}


def fp8_gradient_of(parameter: Tensor) -> Fp8Accumulator | None:
    """Return what holds a parameter's FP8 gradient, or None if it has an ordinary one."""
    accumulator: Fp8Accumulator | None = sink_of(parameter)
    return accumulator


def _all_to_all(parts: Tensor, group: Any) -> Tensor:
    if group.backend != "GLOO":
        received = paddle.empty_like(parts)
        dist.alltoall_single(received, parts, group=group)
        return received
    # gloo has no all-to-all. A scatter from each rank moves the same bytes.
    shape = [parts.shape[0] // group.nranks, *parts.shape[1:]]
    slots = [paddle.empty(shape, parts.dtype) for _ in range(group.nranks)]
    for root, slot in enumerate(slots):
        group.process_group.scatter_tensor(slot, parts, root, True)
    return paddle.concat(slots)


def _all_gather(shard: Tensor, group: Any) -> Tensor:
    gathered = paddle.empty([group.nranks * shard.shape[0], *shard.shape[1:]], shard.dtype)
    group.process_group.all_gather_into_tensor(gathered, shard, True).wait()
    return gathered


def _groups(weights: list[Tensor], data_group: Any) -> tuple[Any, Any]:
    """Return the data- and tensor-parallel groups, or None for one that has a single rank."""
    topology = fleet_topology()
    tensor_group = None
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


def _can_have_fp8_gradient(weight: Tensor | None) -> bool:
    if weight is None or weight.stop_gradient or is_small(weight):
        return False
    # Fleet sums a `sequence_parallel` gradient with a hook of its own, and `no_sync` marks an expert.
    synced_elsewhere = getattr(weight, "sequence_parallel", False) or getattr(weight, "no_sync", False)
    return not synced_elsewhere or fp8_gradient_of(weight) is not None


class Fp8Gradients:
    """The FP8 gradients of one optimizer."""

    def __init__(
        self,
        model: paddle.nn.Layer,
        parameters: list[Tensor],
        states: dict[str, ParameterState],
        group: Any,
        scaler: Any,
    ) -> None:
        if not isinstance(model, paddle.nn.Layer):
            raise TypeError(f"model is a {type(model).__name__}. It must be a paddle.nn.Layer.")
        if isinstance(model, paddle.DataParallel):
            raise ValueError("The model is already a DataParallel. Ask for FP8 gradients before wrapping it.")
        layers = model.sublayers(include_self=True)
        converted = {id(x) for layer in layers if isinstance(layer, QuantizedLinear) for x in layer.masters}
        self.weights = [
            weight for weight in parameters if id(weight) in converted and _can_have_fp8_gradient(weight)
        ]
        if not self.weights:
            raise ValueError(
                f"FP8 gradients are for converted linears' trainable weights of {MIN_PACKED_SIZE} values or "
                "more, and the optimizer has none of those."
            )
        if any(hasattr(weight, "main_grad") and not fp8_gradient_of(weight) for weight in self.weights):
            raise ValueError("The weights have a main_grad. Ask for FP8 gradients before MixPrecisionLayer.")
        self.scaler = scaler
        self._states = states
        # What a Trainer divides the other gradients by before the step.
        self.divisor = 1
        self._group, self._tensor_group = _groups(self.weights, group)
        self._attach()
        self.hide_from_data_parallel(True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Fp8Gradients:
        """A copy of a weight has lost its hook, and a process group can't be copied."""
        copied_self = memo[id(self)] = copy.copy(self)
        copied_self.weights, copied_self.scaler, copied_self._states = copy.deepcopy(
            (self.weights, self.scaler, self._states), memo
        )
        copied_self._attach()
        for weight, copied in zip(self.weights, copied_self.weights, strict=True):
            copied.no_sync = getattr(weight, "no_sync", False)
        return copied_self

    def _attach(self) -> None:
        self._gradients = [fp8_gradient_of(weight) or Fp8Accumulator(weight) for weight in self.weights]
        for accumulator in self._gradients:
            accumulator.group = self._group
            accumulator.states = self._states
            accumulator.clear(set_to_zero=False)

    def hide_from_data_parallel(self, hidden: bool) -> None:
        """Keep DataParallel from all-reducing the weights' empty `grad`s.

        It then does not broadcast those weights either, so this does.
        """
        if not self._group or self._tensor_group:
            return
        for weight in self.weights:
            weight.no_sync = hidden
            with paddle.no_grad():
                dist.broadcast(weight, self._group.ranks[0], self._group)

    def averaged(self, chosen: list[Tensor]) -> list[tuple[Tensor, Fp8Blocks]]:
        """Return each chosen weight that has a gradient on some rank, with the ranks' mean."""
        wanted = set(map(id, chosen))
        accumulators = zip(self.weights, self._gradients, strict=True)
        pairs = [(weight, accumulator) for weight, accumulator in accumulators if id(weight) in wanted]
        present = [accumulator.present for _, accumulator in pairs]
        if self._group and pairs:
            present = on_any_rank(paddle.to_tensor(present), [self._group]).tolist()
        return [(weight, accumulator.average()) for weight, accumulator in itertools.compress(pairs, present)]

    def overflowed_anywhere(self, probes: list[Tensor], found_inf: bool, expert_groups: list[Any]) -> bool:
        """Whether any rank has an overflow. Data-parallel ranks hold the same means, and are not asked."""
        values = paddle.concat([paddle.full([1], math.nan if found_inf else 0, "float32"), *probes])
        return bool(on_any_rank(~values.isfinite().all(keepdim=True), [self._tensor_group, *expert_groups]))
