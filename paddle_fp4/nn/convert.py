"""Turns a built model's linear layers into this package's, in place."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import paddle
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.nn import Layer

from paddle_fp4 import comm
from paddle_fp4.core import flags
from paddle_fp4.core.protocols import FLOAT_DTYPES
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.nn import layers
from paddle_fp4.nn.base import QuantizedLinear

COUNTERPARTS: dict[type, type[QuantizedLinear]] = {
    paddle.nn.Linear: layers.Linear,
    meta_parallel.ColumnParallelLinear: layers.ColumnParallelLinear,
    meta_parallel.RowParallelLinear: layers.RowParallelLinear,
    sequence_parallel_utils.ColumnSequenceParallelLinear: layers.ColumnSequenceParallelLinear,
    sequence_parallel_utils.RowSequenceParallelLinear: layers.RowSequenceParallelLinear,
}


def register_counterpart(cls: type, target: type[QuantizedLinear]) -> None:
    """Teach `convert` a class whose `forward` is not Paddle's. Subclasses that keep that `forward` follow."""
    COUNTERPARTS[cls] = target


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str  # the class's name before conversion
    converted: bool
    reason: str  # why not; empty if converted


@dataclass(frozen=True)
class Report:
    recipe: Recipe
    entries: tuple[Entry, ...]

    @property
    def converted(self) -> list[str]:
        return [entry.name for entry in self.entries if entry.converted]

    def __str__(self) -> str:
        lines = [
            f"Converted {len(self.converted)} of {len(self.entries)} linear layers to {self.recipe.name}:"
        ]
        name_width = max((len(entry.name) for entry in self.entries), default=0)
        kind_width = max((len(entry.kind) for entry in self.entries), default=0)
        for entry in self.entries:
            fate = "converted" if entry.converted else f"left alone: {entry.reason}"
            lines.append(f"  {entry.name:{name_width}}  {entry.kind:{kind_width}}  {fate}")
        return "\n".join(lines)


def convert(
    model: Layer,
    recipe: Recipe | str | None = None,
    skip: Iterable[str] | str | None = ("lm_head",),
    backend: str | None = None,
) -> Report:
    """Change each linear's class. Its parameters, hooks and state keys stay.

    A `skip` pattern is a glob that matches whole parts of a layer's dotted name, such as "lm_head",
    "layers.0" or "*_gate". FLAGS_FP4_SKIP adds to them.
    """
    if not isinstance(model, Layer):
        raise TypeError(f"model is a {type(model).__name__}. It must be a paddle.nn.Layer.")
    patterns = [skip] if isinstance(skip, str) else list(skip or ())
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip={skip!r} must hold strings: patterns of layer names.")
    patterns += flags.read("FLAGS_FP4_SKIP") or ()
    recipe, backend = resolve(recipe), comm.resolve_backend(backend)

    entries = []
    for name, layer in list(model.named_sublayers(include_self=True)):
        target = _target(layer)
        if target is None:
            continue
        for pattern in patterns:
            if fnmatchcase(f".{name}.", f"*.{pattern}.*"):
                target = f"matches the skip pattern {pattern!r}"
        if "packed_weight" in layer._sub_layers and layer.recipe != recipe:
            target = f"is frozen under {layer.recipe.name}"
        reason = target if isinstance(target, str) else ""
        entries.append(Entry(name, type(layer).__name__, not reason, reason))
        if not isinstance(target, str):
            layer.__class__ = target
            layer.configure(recipe, backend)
    return Report(recipe, tuple(entries))


def _target(layer: Layer) -> type[QuantizedLinear] | str | None:
    """Return the class that a layer becomes, the reason why it can't, or None if it is no linear."""
    cls = type(layer)
    if isinstance(layer, QuantizedLinear):
        return cls
    known = next((base for base in cls.__mro__ if base in COUNTERPARTS), None)
    if known is None:
        looks_linear = "Linear" in cls.__name__ and layer._parameters
        return "is not a class that can be converted" if looks_linear else None
    if cls.forward is not known.forward or "forward" in vars(layer):  # type: ignore[attr-defined]
        return "has its own forward, which would be lost"
    if getattr(layer, "weight", None) is None or dtype_name(layer.weight.dtype) not in FLOAT_DTYPES:
        return f"has no weight in {', '.join(FLOAT_DTYPES)}"
    target = COUNTERPARTS[known]
    return target if issubclass(target, cls) else _joined(target, cls)


def _joined(ours: type, theirs: type) -> type[QuantizedLinear]:
    """Return a class with our `forward` and the other methods of a user's subclass."""
    return type(theirs.__name__, (ours, theirs), {"__module__": theirs.__module__})
