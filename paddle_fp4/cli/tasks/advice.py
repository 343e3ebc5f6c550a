"""Ranks kinds of layer and blocks by the loss that sparing them wins back, and chooses among them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import takewhile
from typing import Any

from paddle_fp4.core.settings import Settings

# Kinds that read one input run as one GEMM, here and in vLLM, as long as they have one recipe.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def place_of(name: str) -> tuple[str, str]:
    """A layer's block and kind: `layers.3` and `down_proj`."""
    parts = name.split(".")
    number = next(index for index, part in enumerate(parts) if part.isdecimal())
    return ".".join(parts[number - 1 : number + 1]), parts[-1]


class Ledger:
    """Each linear's share of the lost loss, and of the linears' FLOPs."""

    def __init__(self, harms: Mapping[str, float], sizes: Mapping[str, int]) -> None:
        self._harms, self._sizes = harms, sizes
        self._total_harm, self._total_size = sum(harms.values()), sum(sizes.values())
        self.blocks: dict[str, set[str]] = defaultdict(set)  # first to last
        self.kinds: dict[str, set[str]] = defaultdict(set)
        for name in sizes:
            block, kind = place_of(name)
            self.blocks[block].add(name)
            self.kinds[kind].add(name)

    def shares(self, names: Collection[str]) -> dict[str, float]:
        return {
            "loss_share": sum(self._harms[name] for name in sorted(names)) / self._total_harm,
            "flops_share": sum(self._sizes[name] for name in names) / self._total_size,
        }

    def _worth(self, names: Collection[str]) -> float:
        loss, flops = self.shares(names).values()
        return loss / flops

    def ranked(self, groups: Mapping[str, set[str]]) -> list[dict[str, Any]]:
        order = sorted(groups, key=lambda key: -self._worth(groups[key]))
        return [{"name": key, **self.shares(groups[key])} for key in order]

    def suggest(self, spared: set[str], budget: float, settings: Settings) -> dict[str, Any]:
        """The flags that spare the best kinds and blocks, until `budget` of the FLOPs are unquantized."""
        chosen = self._choose(spared, budget)
        blocks = list(self.blocks)

        def kept(order: list[str], already: int) -> list[str]:
            return order[:already] + list(takewhile(chosen.__contains__, order[already:]))

        first, last = kept(blocks, settings.keep_first), kept(blocks[::-1], settings.keep_last)
        skip = [*settings.skip, *(key for key in (*self.kinds, *blocks) if key in chosen - {*first, *last})]
        keys = {"fp4_skip": tuple(skip), "fp4_keep_first": len(first), "fp4_keep_last": len(last)}
        return {key: value for key, value in keys.items() if value}

    def _choose(self, spared: set[str], budget: float) -> set[str]:
        patterns = self.kinds | self.blocks
        joined = [kinds for kinds in _SIBLINGS if set(kinds) <= self.kinds.keys()]
        options = joined + [(key,) for key in patterns if not any(key in kinds for kinds in joined)]
        chosen: set[str] = set()
        while True:
            gains = {keys: set().union(*(patterns[key] for key in keys)) - spared for keys in options}
            fitting = [
                k for k, new in gains.items() if new and self.shares(spared | new)["flops_share"] <= budget
            ]
            if not fitting:
                return chosen
            best = max(fitting, key=lambda keys: self._worth(gains[keys]))
            chosen, spared = chosen | set(best), spared | gains[best]
