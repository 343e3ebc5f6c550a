"""Gradient clipping that reads FP8 gradients, and rewrites none.

Paddle's clip is shown norms in the gradients' place. What it does to a norm becomes a factor, which the
step's kernel applies. So fleet's clips, which sum the norm over ranks, serve as they are.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.optim import blocks
from paddle_fp4.optim.blocks import Blocks
from paddle_fp4.paddle_api.optimizer import innermost_clip

# All that a clip by global norm asks of a parameter.
_MARKS = ("need_clip", "is_distributed", "is_firstly_shared", "no_sync", "unslice")
# Shown for an infinite norm. Its square overflows too, so the clip acts alike, but gives 0 and not NaN.
_OVERFLOWING = 1e30


@dataclass
class Update:
    parameter: Tensor
    gradient: Tensor | Blocks
    factor: Tensor | None = None  # undoes the loss scale, and clips


def clips_by_norm(clip: Any) -> bool:
    return type(innermost_clip(clip)) in (paddle.nn.ClipGradByGlobalNorm, paddle.nn.ClipGradByNorm)


def _squares(gradients: list[Tensor | Blocks]) -> list[Tensor]:
    """Vectors are joined first, since a call costs more than their arithmetic."""
    vectors: dict[Any, list[Tensor]] = {}
    others = []
    for gradient in gradients:
        if isinstance(gradient, Blocks) or len(gradient.shape) != 1:
            others.append(gradient)
        else:
            vectors.setdefault(gradient.dtype, []).append(gradient)
    return [blocks.squares(each) for each in (*others, *map(paddle.concat, vectors.values()))]


class Clipping:
    """One step of one parameter group."""

    def __init__(self, clip: Any, updates: list[Update]) -> None:
        self._clip, self.updates = clip, updates

    @cached_property
    def _pools(self) -> list[list[Update]]:
        """The updates that the clip would treat alike, which can share a norm."""
        apart = type(innermost_clip(self._clip)) is paddle.nn.ClipGradByNorm
        pools: dict[Hashable, list[Update]] = {}
        for update in self.updates:
            marks = id(update.factor), *(getattr(update.parameter, mark, None) for mark in _MARKS)
            pools.setdefault(id(update) if apart else marks, []).append(update)
        return list(pools.values())

    @cached_property
    def _norms(self) -> list[Tensor]:
        norms = []
        for pool in self._pools:
            norm = paddle.concat(_squares([update.gradient for update in pool])).sum(keepdim=True).sqrt()
            norms.append(norm if pool[0].factor is None else norm * pool[0].factor)
        return norms

    def witnesses(self) -> list[Tensor]:
        """Return vectors that are finite only if the gradients are, with no more reading than need be."""
        if clips_by_norm(self._clip):
            return self._norms
        gradients = [update.gradient for update in self.updates]
        scales = [each.scales for each in gradients if isinstance(each, Blocks)]
        return scales + _squares([each for each in gradients if not isinstance(each, Blocks)])

    def apply(self) -> None:
        """The clip is called even with no gradients, since other ranks may wait for this one's norm."""
        if clips_by_norm(self._clip):
            norms = [
                paddle.where(norm.isinf(), paddle.full_like(norm, _OVERFLOWING), norm) for norm in self._norms
            ]
            shown = [(pool[0].parameter, norm.clone()) for pool, norm in zip(self._pools, norms, strict=True)]
            for pool, norm, (_, clipped) in zip(self._pools, norms, self._clip(shown), strict=True):
                factor = paddle.where(norm <= 0, paddle.ones_like(norm), clipped / norm)
                factor = factor if pool[0].factor is None else factor * pool[0].factor
                for update in pool:
                    update.factor = factor
        elif self._clip is not None:
            pairs = self._clip([(update.parameter, update.gradient) for update in self.updates])
            for update, (_, gradient) in zip(self.updates, pairs, strict=True):
                update.gradient = gradient
