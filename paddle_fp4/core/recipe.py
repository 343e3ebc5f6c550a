"""Recipes: how a linear's input, weight and output gradient are quantized, as data."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from paddle_fp4.config.errors import check_choice, check_clip, check_switch
from paddle_fp4.config.options import Options, default_keys, fields_of
from paddle_fp4.config.parsers import RECIPE_OPTIONS, RECIPES, join_recipe, split_recipe
from paddle_fp4.core.formats import Spec

_log = logging.getLogger("paddle_fp4")


@dataclass(frozen=True)
class Scheme:
    """How each operand is quantized. A tuple's specs are applied in turn; an empty one does nothing."""

    input: tuple[Spec, ...] = ()
    weight: tuple[Spec, ...] = ()
    gradient: Spec | None = None
    transpose_weight: bool = False  # quantize [out, in], so that blocks lie along `in`
    hadamard: bool = False  # balance, rotate and quantize the weight gradient's operands along tokens
    dge: bool = False


_FP8 = Spec("e4m3", "tensor")
_FP8_DELAYED = replace(_FP8, delayed=True)
# Its scale is a power of two from a sample of the rows, so that the cast reads the gradient only once.
_GRADIENT = Spec("e5m2", "tensor", "sampled")
_GRADIENT_DELAYED = Spec("e5m2", "tensor", delayed=True)
_MSAMP = Spec("e2m1", "token", "pow2", "nearest_up")
_MSAMP_INPUT = replace(_FP8_DELAYED, saturates=True)
_MSAMP_GRADIENT = replace(_GRADIENT_DELAYED, saturates=True)
_MXFP4 = Spec("mxfp4", "block", "floor")
# The tensor's scale is a power of two. So tokens, shards and a server round alike under different ones.
_NVFP4 = Spec("nvfp4", "block", "pow2")
_NVFP4_GRADIENT = Spec("nvfp4", "block", rounding="stochastic")
# Scales of four significant bits, so that a server holds the weight exactly as NVFP4.
_FP4_WEIGHT = Spec("e2m1", "channel", "rounded_up")


class _Preset(NamedTuple):
    scheme: Scheme
    fp8_input: tuple[Spec, ...] = (_FP8,)  # replaces the scheme's input under `activation=False`
    fp8_weight: tuple[Spec, ...] = (_FP8,)  # replaces its weight under `weight=False`


_PRESET_SCHEMES = {
    "fp4": _Preset(
        Scheme(input=(Spec("e2m1", "token"),), weight=(_FP4_WEIGHT,), gradient=_GRADIENT),
        fp8_input=(Spec("e4m3", "token"),),
        fp8_weight=(Spec("e4m3", "channel"),),
    ),
    "fp8": _Preset(Scheme(gradient=_GRADIENT_DELAYED), fp8_input=(_FP8_DELAYED,)),
    "msamp": _Preset(
        Scheme(input=(_MSAMP, _MSAMP_INPUT), weight=(_MSAMP, _FP8), gradient=_MSAMP_GRADIENT),
        fp8_input=(_MSAMP_INPUT,),
    ),
    "mxfp4": _Preset(Scheme(input=(_MXFP4,), weight=(_MXFP4,), gradient=_GRADIENT, transpose_weight=True)),
    "nvfp4": _Preset(
        Scheme(
            input=(_NVFP4,),
            weight=(replace(_NVFP4, granularity="tile"),),
            gradient=_NVFP4_GRADIENT,
            hadamard=True,
        )
    ),
    "nvfp4_qat": _Preset(
        Scheme(
            input=(replace(_NVFP4, records_amax=True),),
            weight=(replace(_NVFP4, scaling="mse"),),
            transpose_weight=True,
        )
    ),
    "off": _Preset(Scheme(), fp8_input=(), fp8_weight=()),
}
# The recipes that can clamp outliers and apply DGE. Both need e2m1 with one scale per row or column.
_CLAMPING = ("fp4", "msamp")


@dataclass(frozen=True)
class Recipe:
    """How a layer quantizes its input, weight and output gradient. Get one from `preset` or `from_env`.

    Wherever a recipe is asked for, its text will do too, such as "fp4" or "fp4:clip=0.97:dge=0".

    Attributes:
        name: "fp4", "fp8", "msamp", "mxfp4", "nvfp4", "nvfp4_qat" or "off".
        weight: Whether the weight has 4 bits. If not, it is in FP8, except under "off".
        activation: The same for the input.
        dge: Whether the weight's gradient is multiplied by the differentiable gradient estimator.
        clip: The quantile, in (0.5, 1], at which the input is clamped. None clamps nothing.
        compensate: Whether the outliers that the clamp cuts off are kept, and added back.

    Example:
        >>> layer = fp4.Linear(64, 64, recipe=fp4.Recipe.preset("nvfp4"))
        >>> layer.recipe.name
        'nvfp4'
    """

    name: str
    weight: bool
    activation: bool
    dge: bool
    clip: float | None
    compensate: bool

    def __post_init__(self) -> None:
        check_choice("recipe", self.name, RECIPES)
        for option in ("weight", "activation", "dge", "compensate"):
            check_switch(option, getattr(self, option))
        if self.clip is not None:
            check_clip(self.clip)
        if self.dge and not (self.weight and self.name in _CLAMPING):
            raise ValueError(
                f"dge=True needs FP4 weights scaled by channel, which {self.name!r} with "
                f"weight={self.weight} does not have. Use fp4 or msamp with weight on, or turn dge off."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Drop a pickle's cached scheme: equal recipes share programs, so their schemes must match."""
        vars(self).update({name: value for name, value in state.items() if name != "scheme"})

    @classmethod
    def preset(cls, name: str = "fp4", **overrides: Any) -> Recipe:
        """Return a named recipe, with any of its options changed.

        Args:
            name: "fp4", "fp8", "msamp", "mxfp4", "nvfp4", "nvfp4_qat" or "off".
            **overrides: Values for `weight`, `activation`, `dge`, `clip` and `compensate`. One that does not
                apply to the recipe is logged and ignored, except `dge=True`, which is an error.

        Returns:
            The recipe.

        Example:
            >>> fp4.Recipe.preset("fp4", clip=0.97, dge=False).clip
            0.97
        """
        check_choice("recipe", name, RECIPES)
        given = {key.removeprefix("flags_").removeprefix("fp4_"): value for key, value in overrides.items()}
        for option in given:
            check_choice("option", option, RECIPE_OPTIONS)
        has_4_bits = bool(_PRESET_SCHEMES[name].scheme.input)
        clamps = name in _CLAMPING
        defaults: dict[str, Any] = {
            "weight": has_4_bits,
            "activation": has_4_bits,
            "dge": bool(clamps and given.get("weight", True)),
            "clip": 0.99 if clamps else None,
            "compensate": name == "fp4",
        }
        recipe = cls(name, **(defaults | given))
        applies = {"weight": has_4_bits, "activation": has_4_bits, "clip": clamps, "compensate": clamps}
        unused = {option: defaults[option] for option in applies if not applies[option]}
        # Only a warning: one config often serves several recipes, the baseline among them.
        for option, default in unused.items():
            if getattr(recipe, option) != default:
                _log.warning("%s=%s has no effect under the recipe %s.", option, given[option], name)
        return replace(recipe, **unused)

    @classmethod
    def requested(cls, options: Options) -> Recipe | None:
        """Return the recipe that these options ask for, or None if they ask for none."""
        name, changes = split_recipe(options.recipe_text) if options.recipe_text else (None, {})
        changes |= {key: getattr(options, key) for key in RECIPE_OPTIONS if getattr(options, key) is not None}
        msamp = {
            "weight": options.msamp_weight,
            "activation": options.msamp_activation,
            "dge": options.msamp_dge,
        }
        if any(msamp.values()):
            if name in (None, "msamp"):
                return cls.preset("msamp", **(msamp | changes))
            _log.warning("FLAGS_FP4_RECIPE=%s is used, so the MSAMP_USE_* variables have no effect.", name)
        if name is None and not changes:
            return None
        return cls.preset(name or "fp4", **changes)

    @classmethod
    def from_env(cls) -> Recipe:
        """Return the recipe that the environment asks for, in `FLAGS_FP4_RECIPE`, `FLAGS_FP4_DGE` and so on.

        Under `paddle-fp4 run`, the script's command line and config override the environment.

        Returns:
            That recipe, or fp4 if none is asked for.

        Example:
            >>> layer = fp4.Linear(64, 64)
            >>> layer.recipe == fp4.Recipe.from_env()
            True
        """
        return cls.requested(Options(**fields_of(default_keys()))) or cls.preset()

    @cached_property
    def scheme(self) -> Scheme:
        """The specs that a layer's steps follow under this recipe."""
        preset = _PRESET_SCHEMES[self.name]
        input_specs = preset.scheme.input if self.activation else preset.fp8_input
        weight_specs = preset.scheme.weight if self.weight else preset.fp8_weight
        if self.activation and self.name in _CLAMPING:
            first, *rest = input_specs
            input_specs = (replace(first, clip=self.clip, compensate=self.compensate), *rest)
        return replace(preset.scheme, input=input_specs, weight=weight_specs, dge=self.dge)


PRESETS = {name: Recipe.preset(name) for name in RECIPES}


def parse(text: str) -> Recipe:
    """Return the recipe that a text such as `fp4:dge=0` names. Other options are the preset's."""
    name, options = split_recipe(text)
    return Recipe.preset(name, **options)


def describe(recipe: Recipe) -> str:
    """Return the shortest text that `parse` turns into this recipe."""
    changes = {}
    for option in RECIPE_OPTIONS:
        value = getattr(recipe, option)
        if value != getattr(PRESETS[recipe.name], option):
            changes[option] = 1 if value is None else value  # clip=1 clamps nothing, like None
    return join_recipe(recipe.name, changes)


def resolve(recipe: Recipe | str | None) -> Recipe:
    """Return the recipe that a public `recipe=` argument stands for. None reads the environment."""
    if recipe is None:
        return Recipe.from_env()
    if isinstance(recipe, str):
        return parse(recipe)
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe={recipe!r} is not a recipe. It may be a Recipe or: {', '.join(PRESETS)}.")
    return recipe
