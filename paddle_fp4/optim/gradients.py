"""Weight gradients kept in FP8 from backward until the step, and averaged over ranks in that form."""

from __future__ import annotations

import math
import weakref
from typing import Any

import paddle
from paddle import Tensor
from paddle import distributed as dist
from paddle.distributed import fleet

from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.optim import blocks
from paddle_fp4.optim.blocks import Blocks
from paddle_fp4.optim.state import SMALL, is_small


class KeptGradient:
    """A weight's `_fp8_gradient`. As with fleet's `main_grad`, a hook fills it and leaves `grad` empty."""

    def __init__(self, weight: Tensor) -> None:
        self.total: Blocks | None = None
        self.size = math.prod(weight.shape)
        self.group: Any = None
        # With the rank, these seed the rounding, so that a resumed run needs nothing but the step.
        self.step = self.additions = 0

        # Python never collects a cycle that runs through a tensor.
        owner = weakref.ref(weight)

        def clear_gradient(set_to_zero: bool = True) -> None:
            self.take()
            Tensor.clear_gradient(owner(), set_to_zero)

        weight.clear_gradient = clear_gradient
        weight._register_grad_hook(self._add)

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of a weight has no hook."""

    @property
    def block_count(self) -> int:
        return blocks.block_count(self.size, self.group.nranks if self.group else 1)

    def take(self) -> Blocks | None:
        total, self.total, self.additions = self.total, None, 0
        return total

    def take_mean(self) -> Blocks:
        """Each rank sums its share of all ranks' blocks in float32, and hands that share round."""
        size, seed = self.group.nranks, self._seed(exchange=True)
        own = self.take() or blocks.zeros(self.block_count)
        parts = Blocks(*(_all_to_all(tensor, self.group) for tensor in own))
        share = blocks.pack(None, parts, self.block_count // size, alpha=1 / size, **seed)
        return Blocks(*(_all_gather(tensor, self.group) for tensor in share))

    def _add(self, gradient: Tensor | None) -> None:
        if gradient is not None and gradient._is_initialized():
            with paddle.no_grad():
                self.total = blocks.pack(gradient, self.total, self.block_count, **self._seed())
            self.additions += 1
            gradient._clear_data()

    def _seed(self, exchange: bool = False) -> dict[str, int]:
        # Tensor-parallel ranks share a salt, since they must agree on a weight that they all hold.
        rank = self.group.rank if self.group else 0
        return {"seed": self.step << 24 | self.additions, "salt": 1 + 2 * rank + exchange}


def kept_gradient(parameter: Tensor) -> KeptGradient | None:
    return getattr(parameter, "_fp8_gradient", None)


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


def _on_any_rank(flags: Tensor, group: Any) -> list[bool]:
    flags = flags.astype("int32")
    if group:
        dist.all_reduce(flags, dist.ReduceOp.MAX, group)
    return [bool(flag) for flag in flags.tolist()]


def _groups(weights: list[Tensor], data_group: Any) -> tuple[Any, Any]:
    """Return the data- and tensor-parallel groups, or None for one that has a single rank."""
    topology, tensor_group = getattr(fleet.fleet, "_hcg", None), None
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

    def __init__(self, model: paddle.nn.Layer, parameters: list[Tensor], group: Any, scaler: Any) -> None:
        if not isinstance(model, paddle.nn.Layer):
            raise TypeError(f"model is a {type(model).__name__}. It must be a paddle.nn.Layer.")
        if isinstance(model, paddle.DataParallel):
            raise ValueError("The model is already a DataParallel. Ask for FP8 gradients before wrapping it.")
        layers = model.sublayers(include_self=True)
        converted = {id(layer.weight) for layer in layers if isinstance(layer, QuantizedLinear)}
        self.weights = [weight for weight in parameters if id(weight) in converted and _eligible(weight)]
        if not self.weights:
            raise ValueError(
                f"FP8 gradients are for converted linears' trainable weights of {SMALL} values or more, "
                "and the optimizer has none of those."
            )
        if any(hasattr(weight, "main_grad") and not kept_gradient(weight) for weight in self.weights):
            raise ValueError("The weights have a main_grad. Ask for FP8 gradients before MixPrecisionLayer.")
        self.scaler = scaler
        self._group, self._tensor_group = _groups(self.weights, group)
        self._kept = [kept_gradient(weight) or KeptGradient(weight) for weight in self.weights]
        for weight, kept in zip(self.weights, self._kept, strict=True):
            weight._fp8_gradient, kept.group = kept, self._group
            kept.take()
        self.hide_from_data_parallel(True)

    def hide_from_data_parallel(self, hidden: bool) -> None:
        """It would all-reduce zeros for the weights. It won't broadcast hidden ones either, so this does."""
        for weight in self.weights if self._group and not self._tensor_group else ():
            weight.no_sync = hidden
            with paddle.no_grad():
                dist.broadcast(weight, self._group.ranks[0], self._group)

    def take(self) -> list[tuple[Tensor, Blocks]]:
        """Return each weight that has a gradient on some rank, with the ranks' mean, and start afresh."""
        present = [kept.total is not None for kept in self._kept]
        if self._group:
            present = _on_any_rank(paddle.to_tensor(present), self._group)
        return [
            (weight, total)
            for weight, kept, has_one in zip(self.weights, self._kept, present, strict=True)
            if has_one and (total := kept.take_mean() if self._group else kept.take())
        ]

    def overflowed_anywhere(self, witnesses: list[Tensor], known: bool) -> bool:
        """Data-parallel ranks hold the same means, so only tensor-parallel ones need asking."""
        values = paddle.concat([paddle.full([1], math.nan if known else 0, "float32"), *witnesses])
        return _on_any_rank(~values.isfinite().all(keepdim=True), self._tensor_group)[0]
