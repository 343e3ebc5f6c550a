"""Decides each layer's recipe, from how it was trained and from what the caller asks."""

from __future__ import annotations

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.settings import Settings
from paddle_fp4.core import flags
from paddle_fp4.core.recipe import PRESETS, Recipe, describe
from paddle_fp4.core.selection import Selection
from paddle_fp4.exporting.trained import Trained

OFF = PRESETS["off"]


def recipe_flags(recipe: Recipe | str | None) -> dict[str, str]:
    if not isinstance(recipe, Recipe | str | None):
        raise TypeError(f"recipe={recipe!r} is not a recipe. It may be a Recipe or: {', '.join(PRESETS)}.")
    if recipe is None:
        return {}
    try:
        return flags.recipe_flags(describe(recipe) if isinstance(recipe, Recipe) else recipe)
    except ValueError as error:
        raise ConfigError(str(error)) from None


def choose_recipes(model: Trained, asked: dict[str, str]) -> tuple[dict[str, Recipe], list[str]]:
    """Each linear's recipe, `off` for one that stays unquantized; and warnings of idle patterns."""
    trained = None if model.recipes is None else {n: model.recipes.get(n, OFF) for n in model.linears}
    if trained is not None and not asked:
        return trained, []
    settings = Settings.parse(asked)
    if settings.recipe is None:
        raise ConfigError("the model does not record a recipe. Choose one, as in --recipe nvfp4.")
    selection = Selection(settings.recipe).with_settings(settings)
    choices = selection.choose(model.linears)
    recipes = {name: choice.recipe or OFF for name, choice in choices.items()}
    if trained is not None and settings.recipe != OFF:
        # The recipe that is asked for replaces only training's main one.
        for name in model.overridden | (trained.keys() - (model.recipes or {})):
            if choices[name].recipe and not choices[name].override:
                recipes[name] = trained[name]
    return recipes, selection.warnings(choices)
