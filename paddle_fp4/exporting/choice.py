"""Decides each layer's recipe, from how it was trained and from what the caller asks."""

from __future__ import annotations

from collections import Counter

from paddle_fp4.core import flags
from paddle_fp4.core.recipe import PRESETS, Recipe, describe
from paddle_fp4.core.selection import Selection
from paddle_fp4.exporting.trained import Trained
from paddle_fp4.nlp import config
from paddle_fp4.nlp.errors import ConfigError

OFF = PRESETS["off"]


def recipe_flags(recipe: Recipe | str | None) -> dict[str, str]:
    if not isinstance(recipe, Recipe | str | None):
        raise TypeError(f"recipe={recipe!r} is not a recipe. It may be a Recipe or: {', '.join(PRESETS)}.")
    try:
        return (
            {}
            if recipe is None
            else flags.recipe_flags(describe(recipe) if isinstance(recipe, Recipe) else recipe)
        )
    except ValueError as error:
        raise ConfigError(str(error)) from None


def choose_recipes(model: Trained, asked: dict[str, str]) -> tuple[dict[str, Recipe], list[str]]:
    """Each linear's recipe, `off` for one that stays unquantized; and warnings of idle patterns."""
    trained = None if model.recipes is None else {n: model.recipes.get(n, OFF) for n in model.linears}
    if trained is not None and not asked:
        return trained, []
    with config.exported(asked):
        settings = config.current()
    if settings.recipe is None:
        raise ConfigError("the model does not record a recipe. Choose one, as in --recipe nvfp4.")
    selection = Selection(settings.recipe).with_settings(settings)
    choices = selection.choose(model.linears)
    spared = _spared(model, settings.recipe)
    recipes = {
        name: (choice.recipe or OFF)
        if choice.override or not choice.recipe
        else spared.get(name, choice.recipe)
        for name, choice in choices.items()
    }
    return recipes, selection.warnings(choices)


def _spared(model: Trained, asked: Recipe) -> dict[str, Recipe]:
    """The layers that training left alone or gave another recipe. `asked` replaces only its main one."""
    if not model.recipes or asked == OFF:
        return {}
    names = Counter(recipe.name for recipe in model.recipes.values())
    main = asked.name if asked.name in names else names.most_common(1)[0][0]
    found = {name: model.recipes.get(name) for name in model.linears}
    return {name: recipe or OFF for name, recipe in found.items() if recipe is None or recipe.name != main}
