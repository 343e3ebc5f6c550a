"""`convert`: turns the linear layers of a built model, from Paddle or any library, into this package's."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from paddle.nn import Layer

from paddle_fp4.comm import resolve_wire
from paddle_fp4.config.errors import ConfigError, check_choice, check_switch
from paddle_fp4.config.options import BACKENDS
from paddle_fp4.core import selection
from paddle_fp4.core.mlp import check_level
from paddle_fp4.core.payoff import cost_notes
from paddle_fp4.core.recipe import PRESETS, Recipe, resolve
from paddle_fp4.core.selection import HEAD, Choice
from paddle_fp4.core.settings import Settings
from paddle_fp4.integrations import patches
from paddle_fp4.integrations.counterparts import conversion_target
from paddle_fp4.nn import fuse as fusion
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.names import usual_names
from paddle_fp4.nn.report import Entry, Report, count_parameters, largest_left, percent, quantized_share
from paddle_fp4.ops.select import accelerator
from paddle_fp4.paddle_api import wrap
from paddle_fp4.paddle_api.pipeline import from_every_stage, is_one_stage_of_many

_log = logging.getLogger("paddle_fp4")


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
    wire: int | str | None = None,
) -> Report:
    """Make a model's linear layers run under a recipe, in place.

    Only each layer's class changes: its parameters, hooks and state-dict keys stay. The output head and
    mixture-of-experts routers are left alone unless an override names them. An argument left at its default
    takes the value of its flag, such as `FLAGS_FP4_KEEP_LAST`, and the flags' patterns are added.

    Args:
        model: The model. Under pipeline parallelism, make the same call on every stage.
        recipe: A `Recipe` or its text, such as "fp4:dge=0". The default is the flags' recipe, or else fp4.
        skip: Patterns of the layers not to convert. A pattern is a glob that matches whole parts of a
            layer's dotted name, such as "self_attn", "layers.0" or "*_proj".
        backend: How parallel linears communicate: "auto", "collective", "pipelined", "peer" or "mc2".
        keep_first: How many blocks at the start stay unquantized.
        keep_last: How many blocks at the end stay unquantized.
        overrides: Other recipes for some layers, by pattern. The last pattern that matches wins.
        fuse: Whether the linears of a known attention or MLP layer share their work.
        mlp_checkpoint: How much a fused MLP recomputes in backward: 0, 1 or 2.
        mlp_fp8: Whether a fused MLP saves its gate and up outputs in FP8.
        wire: The bits in which parallel linears send sums and gradients: 8, 16 or "auto".

    Returns:
        A report of what became of each layer. Print it to see a table.

    Example:
        >>> model = paddle.nn.TransformerEncoderLayer(64, 4, 256)
        >>> report = fp4.convert(model, "fp4", skip=["self_attn"], overrides={"linear2": "fp8"})
        >>> report.converted
        ['linear1', 'linear2']
    """
    if not isinstance(model, Layer):
        raise TypeError(f"model is a {type(model).__name__}. It must be a paddle.nn.Layer.")
    if backend is not None:
        check_choice("backend", backend, BACKENDS)
    _check_block_count("keep_first", keep_first)
    _check_block_count("keep_last", keep_last)
    check_switch("fuse", fuse)
    check_switch("mlp_fp8", mlp_fp8)
    check_level(mlp_checkpoint, "mlp_checkpoint")
    flags = Settings.from_env()
    settings = replace(
        flags,
        recipe=(flags.recipe or PRESETS["fp4"]) if recipe is None else resolve(recipe),
        skip=_patterns(skip) + flags.skip,
        backend=backend or flags.backend,
        wire=flags.wire if wire is None else resolve_wire(wire, flags),
        keep_first=keep_first or flags.keep_first,
        keep_last=keep_last or flags.keep_last,
        overrides=flags.overrides + _overrides(overrides),
        fuse=fuse and flags.fuse,
        mlp_checkpoint=mlp_checkpoint or flags.mlp_checkpoint,
        mlp_fp8=mlp_fp8 or flags.mlp_fp8,
    )
    _convert_later_lora_layers()
    return convert_under(settings, model)


def _check_block_count(name: str, count: object) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or count < 0:
        raise ValueError(f"{name}={count!r} is not a whole number of blocks. 0 keeps none.")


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


class _Candidate(NamedTuple):
    """A layer that is, or looks like, a linear."""

    name: str  # as in the whole model
    layer: Any
    target: type[QuantizedLinear] | str  # the class that it would take, or why it can't be converted


def convert_under(settings: Settings, model: Layer) -> Report:
    """`convert`, for a caller that has its own settings. They must name a recipe."""
    assert settings.recipe is not None
    names = usual_names(model)
    candidates = _candidates(model, names)
    choices, warnings = _choose(settings, model, candidates, names.values())
    entries = _convert_all(settings, candidates, choices)
    fusion.unfuse(model)
    fusions = fusion.fuse(model, settings.mlp_checkpoint, settings.mlp_fp8) if settings.fuse else []
    has_fused_mlp = any(fused.kind == "MLP" and not fused.reason for fused in fusions)
    # A pipeline stage that converts nothing is not expected to have one.
    if not has_fused_mlp and any(entry.converted for entry in entries):
        for key, value in (("mlp_checkpoint", settings.mlp_checkpoint), ("mlp_fp8", settings.mlp_fp8)):
            if value:
                warnings.append(f"{key}={value} has no effect: no MLP is fused.")
    sized, others = count_parameters(model, names, entries, [candidate.layer for candidate in candidates])
    if settings.recipe.name != "off":
        warnings += _small_share_warning(settings, model, (*sized, *others))
    for warning in warnings:
        _log.warning("%s", warning)
    notes = cost_notes(accelerator(), (entry.recipe for entry in entries if entry.recipe))
    return Report(settings.recipe, sized, tuple(warnings), tuple(fusions), others, notes)


def convert_like(settings: Settings, model: Layer, example: Layer) -> None:
    """Convert and fuse each layer as the layer of that name in `example` is. Settings decide for the rest."""
    names = usual_names(model)
    candidates = _candidates(model, names)
    if settings.recipe is None:
        choices = {candidate.name: Choice(None, "is not in the other model") for candidate in candidates}
    else:
        choices, _ = _choose(settings, model, candidates, names.values())
    for name, layer, _ in _candidates(example, usual_names(example)):
        if isinstance(layer, QuantizedLinear):
            choices[name] = Choice(layer.recipe)
        else:
            choices[name] = Choice(None, "is not converted in the other model", turns_off=True)
    _convert_all(settings, candidates, choices)
    fusion.fuse_like(model, example, settings.fuse)


def _candidates(model: Layer, names: Mapping[str, str]) -> list[_Candidate]:
    return [
        _Candidate(names[name], layer, target)
        for name, layer in model.named_sublayers(include_self=True)
        if (target := conversion_target(layer)) is not None
    ]


def _needs_every_stage(settings: Settings) -> bool:
    """With no blocks to count and no patterns to look for, a pipeline stage can decide without the others."""
    return bool(
        settings.keep_first or settings.keep_last or settings.overrides or set(settings.skip) - {HEAD}
    )


def _choose(
    settings: Settings, model: Layer, candidates: list[_Candidate], layer_names: Iterable[str]
) -> tuple[dict[str, Choice], list[str]]:
    """Return each linear's choice, and warnings about the settings."""
    linears, layers = [candidate.name for candidate in candidates], list(layer_names)
    if _needs_every_stage(settings):
        stages = from_every_stage(model, (linears, layers))
        linears = [name for stage_linears, _ in stages for name in stage_linears]
        layers = [name for _, stage_layers in stages for name in stage_layers]
    choices = selection.choose(settings, linears, layers)
    return choices, selection.warnings_about(settings, choices, layers)


def _convert_all(
    settings: Settings, candidates: list[_Candidate], choices: Mapping[str, Choice]
) -> list[Entry]:
    # All are checked first, so that an error leaves the model as it was.
    for name, layer, target in candidates:
        if not (isinstance(target, str) or choices[name].reason):
            target.check_convertible(name, layer)
    return [_convert_one(settings, candidate, choices[candidate.name]) for candidate in candidates]


def _convert_one(settings: Settings, candidate: _Candidate, choice: Choice) -> Entry:
    name, layer, target = candidate
    kind, reason = type(layer).__name__, choice.reason
    was_converted = isinstance(layer, QuantizedLinear)
    if was_converted:
        own = layer.fp4_config
        settings = replace(settings, backend=settings.backend or own.backend, wire=settings.wire or own.wire)
    if was_converted and layer.packed_weight is not None and layer.recipe != choice.recipe:
        reason = f"is frozen under {layer.recipe.name}"
    elif was_converted and choice.turns_off:
        layer.configure(PRESETS["off"], settings)
    elif not reason and isinstance(target, str):
        reason = target
    elif not reason:
        layer.__class__ = target
        layer.configure(choice.recipe, settings)
        layer.is_overridden = choice.override is not None
        return Entry(name, kind, converted=True, reason="", recipe=layer.recipe, override=choice.override)
    return Entry(name, kind, converted=False, reason=reason, recipe=layer.recipe if was_converted else None)


def _small_share_warning(settings: Settings, model: Layer, entries: tuple[Entry, ...]) -> list[str]:
    whose = "this pipeline stage's" if is_one_stage_of_many(model) else "the"
    if _needs_every_stage(settings):
        whose = "the"
        entries = tuple(entry for stage in from_every_stage(model, entries) for entry in stage)
    share = quantized_share(entries)
    if share >= 0.5 or not any(entry.size for entry in entries):
        return []
    return [f"Only {percent(share)} of {whose} matrix parameters are quantized. {largest_left(entries)}"]


@functools.cache
def _convert_later_lora_layers() -> None:
    """Keep a model quantized when a `LoRAModel` puts its own layers in place of the converted ones."""
    patches.patch_libraries(
        {"peft.lora.lora_model": lambda module: wrap(module.LoRAModel, "__init__", _add_adapters)}
    )


def _add_adapters(stock: Callable[..., None], lora_model: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    before = {name: layer for name, layer in model.named_sublayers() if isinstance(layer, QuantizedLinear)}
    stock(lora_model, model, *args, **kwargs)
    for name, layer in model.named_sublayers():
        if name in before and not isinstance(layer, QuantizedLinear):
            _convert_replacement(before[name], layer, name)


def _convert_replacement(old: QuantizedLinear, layer: Any, name: str) -> None:
    target, config = conversion_target(layer), old.fp4_config
    if not isinstance(target, type):
        raise ConfigError(
            f"LoRA has replaced the converted {name} with a {type(layer).__name__}, which can't be "
            "converted. Build the LoRAModel first, and then call convert, whose report says why."
        )
    settings = Settings(
        backend=config.backend,
        wire=config.wire,
        prefer_mc2=config.prefer_mc2,
        regather=config.regather,
        timeout=config.timeout,
    )
    layer.__class__ = target
    layer.configure(old.recipe, settings)
    layer.is_overridden = old.is_overridden
