"""Turns a built model's linear layers into this package's, in place."""

from __future__ import annotations

import functools
import logging
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import paddle
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.nn import Layer

from paddle_fp4 import comm
from paddle_fp4.config.errors import check_switch
from paddle_fp4.core.mlp import check_level
from paddle_fp4.core.payoff import cost_notes
from paddle_fp4.core.protocols import FLOAT_DTYPES
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.selection import HEAD, Choice, Selection
from paddle_fp4.core.settings import Settings
from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.integrations import libraries
from paddle_fp4.nn import fuse as fusion
from paddle_fp4.nn import incubate, layers
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.names import usual_names
from paddle_fp4.nn.report import Entry, Report, largest_left, percent, quantized_share
from paddle_fp4.nn.weights import weigh
from paddle_fp4.ops.select import accelerator
from paddle_fp4.paddle_api.pipeline import from_every_stage, is_one_stage_of_many

_log = logging.getLogger("paddle_fp4")

# A linear's usual name, the layer, and what `conversion_target` says of it.
_Linear = tuple[str, Layer, type[QuantizedLinear] | str]

COUNTERPARTS: dict[type, type[QuantizedLinear]] = {
    paddle.nn.Linear: layers.Linear,
    paddle.incubate.nn.FusedLinear: incubate.FusedLinear,
    meta_parallel.ColumnParallelLinear: layers.ColumnParallelLinear,
    meta_parallel.RowParallelLinear: layers.RowParallelLinear,
    sequence_parallel_utils.ColumnSequenceParallelLinear: layers.ColumnSequenceParallelLinear,
    sequence_parallel_utils.RowSequenceParallelLinear: layers.RowSequenceParallelLinear,
}


def convert(
    model: Layer,
    recipe: Recipe | str | None = None,
    skip: Iterable[str] | str | None = (),
    backend: str | None = None,
    *,
    keep_first: int = 0,
    keep_last: int = 0,
    overrides: Mapping[str, Recipe | str] | None = None,
    fuse: bool = True,
    mlp_checkpoint: int = 0,
    mlp_fp8: bool = False,
) -> Report:
    """Change each linear's class. Its parameters, hooks and state keys stay.

    A pattern in `skip` or `overrides` is a glob that matches whole parts of a layer's dotted name, such as
    "self_attn", "layers.0" or "*_proj". The output head is left alone unless an override names it.
    `keep_first` and `keep_last` leave that many blocks unquantized. `fuse` runs the linears of known
    attention and MLP layers together. The flags add their patterns, and set what is left at its default.
    """
    if not isinstance(model, Layer):
        raise TypeError(f"model is a {type(model).__name__}. It must be a paddle.nn.Layer.")
    check_switch("fuse", fuse)
    check_switch("mlp_fp8", mlp_fp8)
    check_level(mlp_checkpoint, "mlp_checkpoint")
    flags = Settings.from_env()
    settings = replace(
        flags,
        backend=comm.resolve_backend(backend, flags),
        fuse=fuse and flags.fuse,
        mlp_checkpoint=mlp_checkpoint or flags.mlp_checkpoint,
        mlp_fp8=mlp_fp8 or flags.mlp_fp8,
    )
    selection = Selection(resolve(recipe), _patterns(skip), keep_first, keep_last, _overrides(overrides))
    pkgutil.resolve_name(f"paddle_fp4.{libraries.AFTER_CONVERT}")()
    return convert_under(settings, model, selection)


def convert_under(settings: Settings, model: Layer, selection: Selection) -> Report:
    """`convert` for a caller that has its own settings. Their patterns are added to the selection's."""
    selection = selection.with_settings(settings)
    names = usual_names(model)
    linears = _linears(model, names)
    choices, warnings = _choose(model, selection, [name for name, _, _ in linears], list(names.values()))
    entries = _apply_all(linears, choices, settings)
    fusion.unfuse(model)
    fusions = fusion.fuse(model, settings.mlp_checkpoint, settings.mlp_fp8) if settings.fuse else []
    # A pipeline stage that converts nothing has no MLP to speak of.
    converts = any(entry.converted for entry in entries)
    if converts and not any(part.kind == "MLP" and not part.reason for part in fusions):
        asked = {"mlp_checkpoint": settings.mlp_checkpoint, "mlp_fp8": settings.mlp_fp8}
        warnings += [
            f"{key}={value} has no effect: no MLP is fused." for key, value in asked.items() if value
        ]
    sized, others = weigh(model, names, entries, [layer for _, layer, _ in linears])
    if selection.recipe.name != "off":
        warnings += _warn_of_small_share(model, selection, (*sized, *others))
    for warning in warnings:
        _log.warning("%s", warning)
    notes = cost_notes(accelerator(), (entry.recipe for entry in entries if entry.recipe))
    return Report(selection.recipe, sized, tuple(warnings), tuple(fusions), others, notes)


def convert_like(settings: Settings, model: Layer, example: Layer, selection: Selection | None) -> None:
    """Convert and fuse each layer as its namesake in `example` is. `selection` decides for the others."""
    names = usual_names(model)
    linears = _linears(model, names)
    choices = {name: Choice(None, "has no namesake") for name, _, _ in linears}
    if selection is not None:
        choices, _ = _choose(model, selection.with_settings(settings), list(choices), list(names.values()))
    for name, layer, _ in _linears(example, usual_names(example)):
        is_ours = isinstance(layer, QuantizedLinear)
        choices[name] = Choice(layer.recipe) if is_ours else Choice(None, "is not converted there", kept=True)
    _apply_all(linears, choices, settings)
    fusion.fuse_like(model, example, settings.fuse)


def _linears(model: Layer, names: Mapping[str, str]) -> list[_Linear]:
    return [
        (names[name], layer, target)
        for name, layer in model.named_sublayers(include_self=True)
        if (target := conversion_target(layer)) is not None
    ]


def _apply_all(linears: list[_Linear], choices: Mapping[str, Choice], settings: Settings) -> list[Entry]:
    """If any layer refuses, none has changed."""
    for name, layer, target in linears:
        if not (isinstance(target, str) or choices[name].reason):
            target.check_convertible(name, layer)
    return [_apply(name, layer, target, choices[name], settings) for name, layer, target in linears]


def _warn_of_small_share(model: Layer, selection: Selection, entries: tuple[Entry, ...]) -> list[str]:
    whose = "this pipeline stage's" if is_one_stage_of_many(model) else "the"
    if _needs_every_stage(selection):
        whose, entries = "the", sum(from_every_stage(model, entries), ())
    if not any(entry.size for entry in entries) or (share := quantized_share(entries)) >= 0.5:
        return []
    return [f"Only {percent(share)} of {whose} matrix parameters are quantized. {largest_left(entries)}"]


def _patterns(skip: Iterable[str] | str | None) -> tuple[str, ...]:
    patterns = (skip,) if isinstance(skip, str) else tuple(skip or ())
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip={skip!r} must hold strings: patterns of layer names.")
    return patterns


def _overrides(overrides: Mapping[str, Recipe | str] | None) -> tuple[tuple[str, Recipe], ...]:
    if overrides is None:
        return ()
    if not isinstance(overrides, Mapping) or not all(
        isinstance(pattern, str) and isinstance(recipe, Recipe | str) for pattern, recipe in overrides.items()
    ):
        raise TypeError(
            f'overrides={overrides!r} must map patterns to recipes, as in {{"down_proj": "fp8"}}.'
        )
    return tuple((pattern, resolve(recipe)) for pattern, recipe in overrides.items())


def _needs_every_stage(selection: Selection) -> bool:
    """With nothing to count or to look for, a pipeline stage can decide without the others."""
    return bool(
        selection.keep_first or selection.keep_last or selection.overrides or set(selection.skip) - {HEAD}
    )


def _choose(
    model: Layer, selection: Selection, linears: list[str], names: list[str]
) -> tuple[dict[str, Choice], list[str]]:
    if _needs_every_stage(selection):
        stages = from_every_stage(model, (linears, names))
        linears, names = ([name for stage in stages for name in stage[i]] for i in (0, 1))
    choices = selection.choose(linears, names)
    return choices, selection.warnings(choices, names)


def _apply(
    name: str, layer: Any, target: type[QuantizedLinear] | str, choice: Choice, settings: Settings
) -> Entry:
    kind, reason, ours = type(layer).__name__, choice.reason, isinstance(layer, QuantizedLinear)
    if ours and layer.packed_weight is not None and layer.recipe != choice.recipe:
        reason = f"is frozen under {layer.recipe.name}"
    elif choice.kept and ours:
        layer.configure("off", settings=settings)
    elif not reason and isinstance(target, str):
        reason = target
    elif not reason:
        layer.__class__ = target
        layer.configure(choice.recipe, settings=settings)
        layer.is_overridden = choice.override is not None
        return Entry(name, kind, True, "", layer.recipe, choice.override)
    return Entry(name, kind, False, reason, layer.recipe if ours else None)


def conversion_target(layer: Layer) -> type[QuantizedLinear] | str | None:
    """Return the class that a layer becomes, the reason why it can't, or None if it is no linear."""
    cls = type(layer)
    if isinstance(layer, QuantizedLinear):
        return cls
    known, target = next(
        ((base, found) for base in cls.__mro__ if (found := _counterpart(base))), (cls, None)
    )
    if target is None:
        looks_linear = "Linear" in cls.__name__ and layer.parameters(include_sublayers=False)
        return "is not a class that can be converted" if looks_linear else None
    if not libraries.keeps_forward(cls, known) or "forward" in vars(layer):
        return "has its own forward, which would be lost"
    for name in target.weight_names:
        if getattr(layer, name, None) is None or dtype_name(getattr(layer, name).dtype) not in FLOAT_DTYPES:
            return f"has no {name} in {', '.join(FLOAT_DTYPES)}"
    if reason := target.why_not(layer):
        return reason
    return target if issubclass(target, cls) else _joined(target, cls)  # type: ignore[arg-type]


def _counterpart(cls: type) -> type[QuantizedLinear] | None:
    name = libraries.LINEARS.get(libraries.dotted_name(cls))
    return COUNTERPARTS.get(cls) if name is None else pkgutil.resolve_name(f"paddle_fp4.{name}")


@functools.cache
def _joined(ours: type, theirs: type) -> type[QuantizedLinear]:
    """Return a class with our `forward` and the other methods of a user's subclass."""

    # Pickle would look this class up by its name, and find the user's.
    def reduce(layer: Layer, protocol: int) -> tuple[Any, ...]:
        return _new_joined, (ours, theirs), layer.__getstate__()

    return type(theirs.__name__, (ours, theirs), {"__module__": theirs.__module__, "__reduce_ex__": reduce})


def _new_joined(ours: type, theirs: type) -> QuantizedLinear:
    return object.__new__(_joined(ours, theirs))
