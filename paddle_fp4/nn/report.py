"""What `convert` did to each linear, and how that is shown."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from paddle_fp4.core.recipe import Recipe, describe
from paddle_fp4.nn.fuse import Fusion


@dataclass(frozen=True)
class Entry:
    name: str  # as in the whole model, also under pipeline parallelism
    kind: str  # the class's name before conversion
    converted: bool
    reason: str  # why not; empty if converted
    recipe: Recipe | None = None  # what the layer runs now; None for a layer that is not this package's
    override: str | None = None  # the pattern that chose that recipe


@dataclass(frozen=True)
class Report:
    recipe: Recipe
    entries: tuple[Entry, ...]
    warnings: tuple[str, ...] = ()
    fusions: tuple[Fusion, ...] = ()

    @property
    def converted(self) -> list[str]:
        return [entry.name for entry in self.entries if entry.converted]

    def __str__(self) -> str:
        entries = sorted(self.entries, key=lambda entry: (entry.converted, entry.override is None))
        title = f"Converted {len(self.converted)} of {len(entries)} linear layers to {describe(self.recipe)}:"
        lines = [title, *_table((entry.name, entry.kind, _fate(entry)) for entry in entries)]
        if self.fusions:
            fusions = sorted(self.fusions, key=lambda part: not part.reason)
            lines.append(
                f"Fused {sum(not part.reason for part in fusions)} of {len(fusions)} groups of linears:"
            )
            lines += _table(
                (part.name, part.kind, f"not fused: {part.reason}" if part.reason else "fused")
                for part in fusions
            )
        return "\n".join(lines)


def _fate(entry: Entry) -> str:
    recipe = "" if entry.recipe is None else describe(entry.recipe)
    if not entry.converted:
        return f"left alone: {entry.reason}" + (f" (it runs {recipe})" if recipe else "")
    return (
        "converted" if entry.override is None else f"converted to {recipe} by the override {entry.override!r}"
    )


def _table(rows: Iterable[tuple[str, str, str]]) -> list[str]:
    """One line for all the rows whose names differ only in their numbers."""
    groups = defaultdict(list)
    for name, kind, fate in rows:
        parts = name.split(".")
        groups[tuple(None if part.isdecimal() else part for part in parts), kind, fate].append(parts)
    cells = [
        (f"{len(names)} x", ".".join(map(_span, zip(*names, strict=True))), kind, fate)
        for (_, kind, fate), names in groups.items()
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        f"  {n:>{widths[0]}} {name:{widths[1]}}  {kind:{widths[2]}}  {fate}" for n, name, kind, fate in cells
    ]


def _span(parts: tuple[str, ...]) -> str:
    """One part of several names, such as {0-2,5}."""
    if len(set(parts)) == 1:
        return parts[0]
    numbers = enumerate(sorted(set(map(int, parts))))
    runs = [[n for _, n in run] for _, run in itertools.groupby(numbers, lambda pair: pair[1] - pair[0])]
    return "{" + ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) + "}"
