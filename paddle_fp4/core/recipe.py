"""Recipes: what happens to each operand of a linear layer, as data."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from paddle_fp4.config.errors import check_choice, check_clip, check_switch
from paddle_fp4.config.options import Options, default_keys, fields_of
from paddle_fp4.config.parsers import RECIPE_OPTIONS, RECIPES, join_recipe, split_recipe
from paddle_fp4.core.formats import Spec

_log = logging.getLogger("paddle_fp4")


@dataclass(frozen=True)
class Scheme:
    """Each tuple is a chain: a value goes through every spec in turn. An empty one leaves it as it is."""

    input: tuple[Spec, ...] = ()
    weight: tuple[Spec, ...] = ()
    gradient: Spec | None = None
    transpose_weight: bool = False  # quantize [out, in], so that blocks lie along `in`
    hadamard: bool = False  # balance, rotate and quantize the weight gradient's operands along tokens
    dge: bool = False


_FP8 = Spec("e4m3", "tensor")
_FP8_DELAYED = replace(_FP8, delayed=True)
# A power of two, found from a sample of the rows so that the cast reads the gradient once.
_GRADIENT = Spec("e5m2", "tensor", "sampled")
_GRADIENT_DELAYED = Spec("e5m2", "tensor", delayed=True)
_MSAMP = Spec("e2m1", "token", "pow2", "nearest_up")
_MSAMP_INPUT = replace(_FP8_DELAYED, saturates=True)
_MSAMP_GRADIENT = replace(_GRADIENT_DELAYED, saturates=True)
_MXFP4 = Spec("mxfp4", "block", "floor")
# With a power of two for the tensor's scale, tokens, shards and a server need not agree on one.
_NVFP4 = Spec("nvfp4", "block", "pow2")
_NVFP4_GRADIENT = Spec("nvfp4", "block", rounding="stochastic")
# Scales of four significant bits, so that a server holds the weight exactly as NVFP4.
_FP4_WEIGHT = Spec("e2m1", "channel", "rounded_up")

# For each recipe: its scheme, then the input's and the weight's chain when that operand is left in FP8.
_SCHEMES: dict[str, tuple[Scheme, tuple[Spec, ...], tuple[Spec, ...]]] = {
    "fp4": (
        Scheme((Spec("e2m1", "token"),), (_FP4_WEIGHT,), _GRADIENT),
        (Spec("e4m3", "token"),),
        (Spec("e4m3", "channel"),),
    ),
    "fp8": (Scheme(gradient=_GRADIENT_DELAYED), (_FP8_DELAYED,), (_FP8,)),
    "msamp": (Scheme((_MSAMP, _MSAMP_INPUT), (_MSAMP, _FP8), _MSAMP_GRADIENT), (_MSAMP_INPUT,), (_FP8,)),
    "mxfp4": (Scheme((_MXFP4,), (_MXFP4,), _GRADIENT, transpose_weight=True), (_FP8,), (_FP8,)),
    "nvfp4": (
        Scheme((_NVFP4,), (replace(_NVFP4, granularity="tile"),), _NVFP4_GRADIENT, hadamard=True),
        (_FP8,),
        (_FP8,),
    ),
    "nvfp4_qat": (
        Scheme(
            (replace(_NVFP4, records_amax=True),),
            (replace(_NVFP4, scaling="mse"),),
            transpose_weight=True,
        ),
        (_FP8,),
        (_FP8,),
    ),
    "off": (Scheme(), (), ()),
}
# Clamping and DGE belong to e2m1 with one scale a row or column.
_CLAMPING = ("fp4", "msamp")


@dataclass(frozen=True)
class Recipe:
    """A frozen description of a layer's quantization. Get one from `preset` or `from_env`."""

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
        """Drop a pickle's cached scheme. Equal recipes share their plans, so they must have the same one."""
        vars(self).update({name: value for name, value in state.items() if name != "scheme"})

    @classmethod
    def preset(cls, name: str = "fp4", **overrides: Any) -> Recipe:
        """Return a named recipe, with any of weight, activation, dge, clip and compensate changed."""
        check_choice("recipe", name, RECIPES)
        given = {key.removeprefix("flags_").removeprefix("fp4_"): value for key, value in overrides.items()}
        for option in given:
            check_choice("option", option, RECIPE_OPTIONS)
        four_bit, clamps = bool(_SCHEMES[name][0].input), name in _CLAMPING
        base = cls(name, four_bit, four_bit, False, 0.99 if clamps else None, name == "fp4")
        recipe = replace(base, **{"dge": bool(clamps and given.get("weight", True)), **given})
        idle = [] if four_bit else ["weight", "activation"]
        idle += [] if clamps else ["clip", "compensate"]
        # Only a warning: one config often serves several recipes, the baseline among them.
        for option in idle:
            if getattr(recipe, option) != getattr(base, option):
                _log.warning("%s=%s has no effect under the recipe %s.", option, given[option], name)
        return replace(recipe, **{option: getattr(base, option) for option in idle})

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
        """Return the recipe that the flags ask for, or else fp4."""
        return cls.requested(Options(**fields_of(default_keys()))) or cls.preset()

    @cached_property
    def scheme(self) -> Scheme:
        scheme, fp8_input, fp8_weight = _SCHEMES[self.name]
        chain = scheme.input if self.activation else fp8_input
        if self.activation and self.name in _CLAMPING:
            chain = (replace(chain[0], clip=self.clip, compensate=self.compensate), *chain[1:])
        return replace(scheme, input=chain, weight=scheme.weight if self.weight else fp8_weight, dge=self.dge)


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
    """Interpret a `recipe=` argument. Only None reads the flags."""
    if recipe is None:
        return Recipe.from_env()
    if isinstance(recipe, str):
        return parse(recipe)
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe={recipe!r} is not a recipe. It may be a Recipe or: {', '.join(PRESETS)}.")
    return recipe
