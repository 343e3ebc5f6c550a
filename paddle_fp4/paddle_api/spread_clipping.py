"""Makes a clip by norm count the experts of all ranks, so that every rank clips by the same factor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.hybrid_parallel_optimizer import (
    HybridParallelClipGrad,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_utils import GroupShardedClipGrad
from paddle.nn import ClipGradByGlobalNorm, ClipGradByNorm
from paddle.nn import clip as paddle_clip

from paddle_fp4.paddle_api import expect_attributes, wrap
from paddle_fp4.paddle_api.spread import is_spread, spread_of

Pairs = list[tuple[Tensor, Tensor]]

# The clips that see only this rank's experts. A library's own clip for mixtures sees them all.
_LOCAL_CLIPS = (ClipGradByGlobalNorm, ClipGradByNorm, HybridParallelClipGrad, GroupShardedClipGrad)
# Replaces an infinite norm. Its square overflows too, so the clip acts alike, but gives 0 and not NaN.
_HUGE_NORM = 1e30


def finite_norm(norm: Tensor) -> Tensor:
    """Return a norm that can be passed to a clip in place of a gradient."""
    return paddle.where(norm.isinf(), paddle.full_like(norm, _HUGE_NORM), norm)


def clip_factor(norm: Tensor, clipped: Tensor) -> Tensor:
    """Return the factor by which a clip has multiplied a norm."""
    return paddle.where(norm <= 0, paddle.ones_like(norm), clipped / norm)


def multiply_in_place(gradient: Tensor, factor: Tensor) -> None:
    if gradient.place.is_cpu_place():  # which has no `multiply` for float16
        gradient.scale_(factor)
    else:  # `scale` would wait for the device to read the factor
        gradient.multiply_(factor.astype(gradient.dtype).reshape([]))


def clip_over_all_ranks(clip: Any, pairs: Pairs) -> Pairs:
    """Return `clip(pairs)` as it would be in one process that held all the experts."""
    return _clip_shares(clip, pairs, clip) if isinstance(clip, _LOCAL_CLIPS) else clip(pairs)


@functools.cache
def wrap_clips() -> None:
    """Fleet reads the user's clip and never calls it, so each of its own classes has to be wrapped too."""
    expect_attributes(paddle_clip, "_squared_l2_norm")
    for cls in _LOCAL_CLIPS:
        wrap(cls, "_dygraph_clip", _clip_or_refuse)


def _clip_or_refuse(stock: Callable[[Any, Pairs], Pairs], clip: Any, pairs: Pairs) -> Pairs:
    allowed = isinstance(clip, ClipGradByNorm) or getattr(clip, "counts_spread_experts", False)
    if not allowed and (shares := _shares(pairs)):
        parameter, _ = shares[0]
        raise ValueError(
            f"paddle.nn.ClipGradByGlobalNorm counts only this rank's share of the experts in "
            f"{parameter.name}, so the ranks would clip differently and their shared weights would "
            "drift apart. Give the optimizer paddle_fp4.ClipGradByGlobalNorm instead."
        )
    return _clip_shares(clip, pairs, functools.partial(stock, clip))


def _shares(pairs: Pairs) -> Pairs:
    """Return the pairs that are to be clipped and hold only this rank's experts."""
    return [
        (parameter, gradient)
        for parameter, gradient in pairs
        if gradient is not None and is_spread(parameter) and getattr(parameter, "need_clip", True)
    ]


def _clip_shares(clip: Any, pairs: Pairs, run_clip: Callable[[Pairs], Pairs]) -> Pairs:
    """Clip with each share replaced by an ordinary weight, whose gradient is the norm over all experts."""
    if not (shares := _shares(pairs)):
        return run_clip(pairs)
    with paddle.no_grad():
        norms = _norms_over_all_ranks(clip, shares)
        stand_ins = {
            id(parameter): (_stand_in(parameter, norms[id(parameter)]), norms[id(parameter)].clone())
            for parameter, _ in shares
        }
        originals = [(parameter, gradient) for parameter, gradient in pairs if gradient is not None]
        replaced = [stand_ins.get(id(parameter), (parameter, gradient)) for parameter, gradient in originals]
        results = []
        for (parameter, gradient), (_, clipped) in zip(originals, run_clip(replaced), strict=True):
            if id(parameter) in stand_ins:
                factor = clip_factor(norms[id(parameter)], clipped)
                # Of Paddle's clips, only the global ones write into the gradients.
                clipped = gradient.clone() if isinstance(clip, ClipGradByNorm) else gradient
                multiply_in_place(clipped, factor)
            results.append((parameter, clipped))
        return results


def _norms_over_all_ranks(clip: Any, shares: Pairs) -> dict[int, Tensor]:
    """Return each gradient's norm by its parameter's id, with one all-reduce for each expert group."""
    by_spread: dict[Any, dict[int, Tensor]] = {}
    for parameter, gradient in shares:
        by_spread.setdefault(spread_of(parameter), {})[id(parameter)] = gradient
    norms: dict[int, Tensor] = {}
    for spread, gradients in by_spread.items():
        local_squares = map(paddle_clip._squared_l2_norm, gradients.values())
        squares = paddle.concat([square.astype("float32").reshape([1]) for square in local_squares])
        paddle.distributed.all_reduce(squares, group=spread.expert_group)
        if isinstance(clip, HybridParallelClipGrad):  # which adds them up over the sharding group again
            squares /= spread.shares_in(clip._hcg.get_sharding_parallel_group())
        norms.update(zip(gradients, finite_norm(squares.sqrt()).split(len(gradients)), strict=True))
    return norms


def _stand_in(parameter: Tensor, norm: Tensor) -> Tensor:
    """Return what a clip takes for a parameter that is replicated over the tensor-parallel ranks."""
    stand_in = norm.clone()
    stand_in.stop_gradient = stand_in.is_distributed = False
    if hasattr(parameter, "unslice"):  # sharding stage 3 has left it whole
        stand_in.unslice = True
    return stand_in
