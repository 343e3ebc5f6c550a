"""Gradient clipping that reads FP8 gradients, and counts the experts of all ranks.

Paddle's clip is passed each gradient's norm in place of the gradient. The factor by which it scales that norm
goes to the step's kernel. So fleet's clips, which sum the norm over ranks, work unchanged.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.optim import blocks
from paddle_fp4.optim.blocks import Fp8Blocks
from paddle_fp4.paddle_api.optimizer import innermost_clip
from paddle_fp4.paddle_api.spread import is_spread
from paddle_fp4.paddle_api.spread_clipping import clip_factor, clip_over_all_ranks, finite_norm

# The attributes of a parameter that Paddle's clips by global norm look at.
_CLIP_ATTRIBUTES = ("need_clip", "is_distributed", "is_firstly_shared", "no_sync", "unslice")


class ClipGradByGlobalNorm(paddle.nn.ClipGradByGlobalNorm):
    """Paddle's clip of the same name, with a norm that counts the experts of all ranks.

    Use it with any optimizer when a model's experts are spread over an `expert_group`.

    Args:
        clip_norm: The largest global norm of the gradients. Above it, all are scaled down by one factor.
        *args: The other arguments of `paddle.nn.ClipGradByGlobalNorm`.
        **kwargs: The same, by name.

    Example:
        >>> experts = fp4.GroupedLinear(4, 32, 32)
        >>> clip = fp4.ClipGradByGlobalNorm(1.0)
        >>> optimizer = fp4.AdamW(1e-3, parameters=experts.parameters(), grad_clip=clip)
    """

    counts_spread_experts = True  # read by paddle_api/spread_clipping.py, also through fleet's wrappers

    def __init__(self, clip_norm: float, *args: Any, **kwargs: Any) -> None:
        super().__init__(clip_norm, *args, **kwargs)


@dataclass
class Update:
    """One parameter's part in a step."""

    parameter: Tensor
    gradient: Tensor | Fp8Blocks
    factor: Tensor | None = None  # multiplies the gradient in the kernel, to undo the loss scale and to clip
    gradient_factor: Tensor | None = None  # the part of `factor` that stock Paddle writes into the gradient


def clips_by_norm(clip: Any) -> bool:
    kinds = ClipGradByGlobalNorm, paddle.nn.ClipGradByGlobalNorm, paddle.nn.ClipGradByNorm
    return type(innermost_clip(clip)) in kinds


def _squares(gradients: list[Tensor | Fp8Blocks]) -> list[Tensor]:
    """Return sums of squares that add up to the gradients' total. Vectors are joined first, to save calls."""
    vectors: dict[Any, list[Tensor]] = {}
    others = []
    for gradient in gradients:
        if isinstance(gradient, Fp8Blocks) or len(gradient.shape) != 1:
            others.append(gradient)
        else:
            vectors.setdefault(gradient.dtype, []).append(gradient)
    return [blocks.squares(each) for each in (*others, *map(paddle.concat, vectors.values()))]


class Clipping:
    """Clips one parameter group's gradients in one step."""

    def __init__(self, clip: Any, parameters: list[Tensor], updates: list[Update]) -> None:
        self.updates = updates
        self._clip = clip
        self._group_parameters = parameters
        self._is_global = type(innermost_clip(clip)) is not paddle.nn.ClipGradByNorm

    @cached_property
    def _pools(self) -> list[list[Update]]:
        """The updates, in pools that the clip would treat alike. One norm stands for each pool."""
        pools: dict[Hashable, list[Update]] = {}
        for update in self.updates:
            key: Hashable
            if self._is_global and not is_spread(update.parameter):
                attributes = (getattr(update.parameter, name, None) for name in _CLIP_ATTRIBUTES)
                key = (id(update.factor), *attributes)
            else:
                key = id(update)
            pools.setdefault(key, []).append(update)
        return list(pools.values())

    @cached_property
    def _norms(self) -> list[Tensor]:
        norms = []
        for pool in self._pools:
            norm = paddle.concat(_squares([update.gradient for update in pool])).sum(keepdim=True).sqrt()
            norms.append(norm if pool[0].factor is None else norm * pool[0].factor)
        return norms

    def overflow_probes(self) -> list[Tensor]:
        """Return short vectors that are finite only if the gradients are: the norms, if a clip needs them."""
        if clips_by_norm(self._clip):
            return self._norms
        gradients = [update.gradient for update in self.updates]
        scales = [each.scales for each in gradients if isinstance(each, Fp8Blocks)]
        return scales + _squares([each for each in gradients if not isinstance(each, Fp8Blocks)])

    def apply(self) -> None:
        """Run the clip, even with no gradients: other ranks may be waiting for this rank's norm."""
        if clips_by_norm(self._clip):
            self._clip_norms()
        elif self._clip is not None:
            pairs = self._clip([(update.parameter, update.gradient) for update in self.updates])
            for update, (_, gradient) in zip(self.updates, pairs, strict=True):
                update.gradient = gradient

    def _clip_norms(self) -> None:
        norms = {
            id(pool[0].parameter): finite_norm(norm)
            for pool, norm in zip(self._pools, self._norms, strict=True)
        }
        pairs = []
        for parameter in self._group_parameters:
            if id(parameter) in norms:
                pairs.append((parameter, norms[id(parameter)].clone()))
            elif is_spread(parameter):  # the other ranks' experts may have a gradient, and wait for this norm
                pairs.append((parameter, paddle.zeros([1], "float32")))
        clipped = {id(parameter): norm for parameter, norm in clip_over_all_ranks(self._clip, pairs)}
        for pool in self._pools:
            first = pool[0]
            factor = clip_factor(norms[id(first.parameter)], clipped[id(first.parameter)])
            factor = factor if first.factor is None else factor * first.factor
            for update in pool:
                update.factor = factor
                if self._is_global:
                    update.gradient_factor = factor
