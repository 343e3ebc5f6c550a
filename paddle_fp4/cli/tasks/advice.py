"""Ranks kinds of layer and blocks by the loss that skipping them recovers, and suggests which to skip."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import takewhile
from typing import Any

from paddle_fp4.core.settings import Settings

# Layers that read the same input run as one GEMM, here and in vLLM, but only if they have the same recipe.
_FUSED_KINDS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def block_and_kind(name: str) -> tuple[str, str]:
    """A layer's block and kind: `layers.3` and `down_proj`."""
    parts = name.split(".")
    number = next(index for index, part in enumerate(parts) if part.isdecimal())
    return ".".join(parts[number - 1 : number + 1]), parts[-1]


class LossAttribution:
    """Each linear's share of the loss that quantization adds, and of all the linears' FLOPs."""

    def __init__(self, added_losses: Mapping[str, float], sizes: Mapping[str, int]) -> None:
        self._added_losses, self._sizes = added_losses, sizes
        self._total_loss, self._total_size = sum(added_losses.values()), sum(sizes.values())
        self.blocks: dict[str, set[str]] = defaultdict(set)  # first to last
        self.kinds: dict[str, set[str]] = defaultdict(set)
        for name in sizes:
            block, kind = block_and_kind(name)
            self.blocks[block].add(name)
            self.kinds[kind].add(name)

    def shares(self, names: Collection[str]) -> dict[str, float]:
        return {
            "loss_share": sum(self._added_losses[name] for name in sorted(names)) / self._total_loss,
            "flops_share": sum(self._sizes[name] for name in names) / self._total_size,
        }

    def _loss_per_flop(self, names: Collection[str]) -> float:
        shares = self.shares(names)
        return shares["loss_share"] / shares["flops_share"]

    def ranked(self, groups: Mapping[str, set[str]]) -> list[dict[str, Any]]:
        order = sorted(groups, key=lambda key: -self._loss_per_flop(groups[key]))
        return [{"name": key, **self.shares(groups[key])} for key in order]

    def suggest(self, skipped: set[str], budget: float, settings: Settings) -> dict[str, Any]:
        """The FP4 keys that skip the best kinds and blocks. Layers already `skipped` count in `budget`."""
        chosen = self._choose(skipped, budget)
        blocks = list(self.blocks)

        def kept(order: list[str], already: int) -> list[str]:
            return order[:already] + list(takewhile(chosen.__contains__, order[already:]))

        first, last = kept(blocks, settings.keep_first), kept(blocks[::-1], settings.keep_last)
        skip = [*settings.skip, *(key for key in (*self.kinds, *blocks) if key in chosen - {*first, *last})]
        keys = {"fp4_skip": tuple(skip), "fp4_keep_first": len(first), "fp4_keep_last": len(last)}
        return {key: value for key, value in keys.items() if value}

    def _choose(self, skipped: set[str], budget: float) -> set[str]:
        """Greedily choose the kinds and blocks that recover the most loss per FLOP."""
        patterns = self.kinds | self.blocks
        fused = [kinds for kinds in _FUSED_KINDS if set(kinds) <= self.kinds.keys()]
        options = fused + [(key,) for key in patterns if not any(key in kinds for kinds in fused)]
        chosen: set[str] = set()
        while True:
            gains = {keys: set().union(*(patterns[key] for key in keys)) - skipped for keys in options}
            fitting = [
                keys
                for keys, new in gains.items()
                if new and self.shares(skipped | new)["flops_share"] <= budget
            ]
            if not fitting:
                return chosen
            best = max(fitting, key=lambda keys: self._loss_per_flop(gains[keys]))
            chosen |= set(best)
            skipped = skipped | gains[best]
