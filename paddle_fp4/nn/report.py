"""`convert`'s report: what became of each layer that holds a matrix, and how that is printed."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from paddle.nn import Layer

from paddle_fp4.core.recipe import Recipe, describe
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.fuse import Fusion


@dataclass(frozen=True)
class Entry:
    """What became of one layer."""

    name: str  # as in the whole model, also under pipeline parallelism
    kind: str  # the class's name before conversion
    converted: bool
    reason: str  # why not; empty if converted
    recipe: Recipe | None = None  # what the layer runs now; None for a layer that is not this package's
    override: str | None = None  # the pattern that chose that recipe
    size: int = field(default=0, compare=False)  # its matrix parameters on this rank; a tied one counts once
    beside: bool = False  # it is a matrix that a converted layer holds beside its weight, as LoRA's are

    @property
    def quantized(self) -> bool:
        return self.recipe is not None and self.recipe.name != "off"


@dataclass(frozen=True)
class Report:
    """What `convert` did to a model. Print it to see a table."""

    recipe: Recipe  # for the layers that no override matches
    entries: tuple[Entry, ...]  # one for each linear
    warnings: tuple[str, ...] = ()
    fusions: tuple[Fusion, ...] = ()
    others: tuple[Entry, ...] = ()  # one for each other matrix, such as an embedding
    notes: tuple[str, ...] = ()  # one for each recipe that is slower than no quantization on this device

    @property
    def converted(self) -> list[str]:
        """The names of the converted layers."""
        return [entry.name for entry in self.entries if entry.converted]

    @property
    def quantized_share(self) -> float:
        """The share of this rank's matrix parameters that is quantized, from 0 to 1."""
        return quantized_share((*self.entries, *self.others))

    def __str__(self) -> str:
        entries = sorted((*self.others, *self.entries), key=lambda one: (one.converted, one.override is None))
        total = sum(entry.size for entry in entries)
        recipe = describe(self.recipe)
        lines = [
            f"Quantized {percent(self.quantized_share)} of {total:,} matrix parameters.",
            f"Converted {len(self.converted)} of {len(self.entries)} linear layers to {recipe}:",
            *_table(_grouped(map(_row, entries)), total),
        ]
        if self.fusions:
            fused = [_Row(one.name, one.kind, "fused") for one in self.fusions if not one.reason]
            unfused = [
                _Row(one.name, one.kind, f"not fused: {one.reason}") for one in self.fusions if one.reason
            ]
            lines.append(f"Fused {len(fused)} of {len(self.fusions)} groups of linears:")
            lines += _table(_grouped(unfused + fused))
        return "\n".join([*lines, *self.notes])


def count_parameters(
    model: Layer, names: Mapping[str, str], entries: Sequence[Entry], linears: Sequence[Layer]
) -> tuple[tuple[Entry, ...], tuple[Entry, ...]]:
    """Count the matrix parameters: all that have two or more axes.

    Returns the entries of the `linears` with their sizes filled in, and an entry for each other matrix.
    """
    sizes = {id(layer): 0 for layer in linears}
    counted = set()
    others = []
    # Quantized layers go first, so that a tied weight counts as quantized if any of its owners quantizes it.
    converted = [layer for layer in linears if isinstance(layer, QuantizedLinear)]
    for layer in sorted(converted, key=lambda layer: layer.recipe.name == "off"):
        for weight, params in zip(layer.masters, layer.linear_params(), strict=True):
            if weight is None or id(weight) not in counted:
                sizes[id(layer)] += math.prod(params.shape)
                counted.add(id(weight))
    for name, layer in model.named_sublayers(include_self=True):
        own = layer.named_parameters(include_sublayers=False)
        matrices = {key: matrix for key, matrix in own if matrix.ndim > 1 and id(matrix) not in counted}
        counted.update(map(id, matrices.values()))
        own_sizes = {key: math.prod(matrix.shape) for key, matrix in matrices.items()}
        if isinstance(layer, QuantizedLinear):
            if not _has_computed_weight(layer):
                others += [_entry_beside_weight(names[name], key, size) for key, size in own_sizes.items()]
        elif id(layer) in sizes:
            sizes[id(layer)] = sum(own_sizes.values())
        elif matrices:
            kind, size = type(layer).__name__, sum(own_sizes.values())
            others.append(
                Entry(names[name], kind, converted=False, reason="is not a linear layer", size=size)
            )
    sized = (replace(entry, size=sizes[id(layer)]) for entry, layer in zip(entries, linears, strict=True))
    return tuple(sized), tuple(others)


def _has_computed_weight(layer: QuantizedLinear) -> bool:
    """Whether a hook computes the weight from the layer's parameters, as `weight_norm` does."""
    weight = layer.masters[0]
    return weight is not None and not any(weight is parameter for parameter in layer.parameters())


def _entry_beside_weight(layer_name: str, key: str, size: int) -> Entry:
    name = f"{layer_name}.{key}".removeprefix(".")
    reason = "lies beside a converted weight"
    return Entry(name, "Parameter", converted=False, reason=reason, size=size, beside=True)


def quantized_share(entries: Sequence[Entry]) -> float:
    total = sum(entry.size for entry in entries)
    return sum(entry.size for entry in entries if entry.quantized) / (total or 1)


def percent(share: float) -> str:
    """Format a share. Only none and all are shown as 0.0% and 100.0%."""
    if 0 < share < 1:
        share = min(max(share, 0.001), 0.999)
    return f"{share:.1%}"


def largest_left(entries: Sequence[Entry]) -> str:
    """Return a sentence on the kind of layer that has the most unquantized parameters."""
    row = max(_grouped(_row(entry) for entry in entries if not entry.quantized), key=lambda row: row.size)
    share = percent(row.size / sum(entry.size for entry in entries))
    return f"The largest part of the rest is {row.name or row.kind}, with {share} ({row.outcome})."


class _Row(NamedTuple):
    name: str
    kind: str
    outcome: str
    size: int = 0
    layers: int = 1


def _row(entry: Entry) -> _Row:
    recipe = "" if entry.recipe is None else describe(entry.recipe)
    if entry.beside:
        outcome = f"not quantized: {entry.reason}"
    elif not entry.converted:
        outcome = f"left alone: {entry.reason}" + (f" (it runs {recipe})" if recipe else "")
    elif entry.override is None:
        outcome = "converted"
    else:
        outcome = f"converted to {recipe} by the override {entry.override!r}"
    return _Row(entry.name, entry.kind, outcome, entry.size)


def _grouped(rows: Iterable[_Row]) -> list[_Row]:
    """Merge the rows whose names differ only in their numbers."""
    groups = defaultdict(list)
    for row in rows:
        without_numbers = tuple(None if part.isdecimal() else part for part in row.name.split("."))
        groups[without_numbers, row.kind, row.outcome].append(row)
    merged = []
    for (_, kind, outcome), group in groups.items():
        columns = zip(*(row.name.split(".") for row in group), strict=True)
        name = ".".join(map(_as_ranges, columns))
        merged.append(_Row(name, kind, outcome, sum(row.size for row in group), len(group)))
    return merged


def _as_ranges(parts: tuple[str, ...]) -> str:
    """Write the same part of several names as one, such as {0-2,5}."""
    if len(set(parts)) == 1:
        return parts[0]
    numbers = set(map(int, parts))
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    ranges = [
        str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)
    ]
    return "{" + ",".join(ranges) + "}"


def _table(rows: Sequence[_Row], total: int = 0) -> list[str]:
    """Return the rows as aligned lines. With a `total`, each line gives its share of that."""
    count_width = max((len(str(row.layers)) for row in rows), default=0)
    name_width = max((len(row.name) for row in rows), default=0)
    kind_width = max((len(row.kind) for row in rows), default=0)
    lines = []
    for row in rows:
        share = f"{percent(row.size / total):>6}  " if total else ""
        layers = f"{row.layers:>{count_width}} x {row.name:{name_width}}"
        lines.append(f"  {layers}  {row.kind:{kind_width}}  {share}{row.outcome}")
    return lines
