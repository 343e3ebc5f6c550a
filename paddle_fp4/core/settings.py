"""`Settings`: the options, resolved once by a public entry point and then passed down."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from paddle_fp4.config import options
from paddle_fp4.config.errors import ConfigError, as_config_error
from paddle_fp4.core.recipe import Recipe, parse


@dataclass(frozen=True, kw_only=True)
class Settings(options.Options):
    """A field for each row of `Options`, and the recipes that those rows describe."""

    recipe: Recipe | None = None  # None if no option asks for one
    overrides: tuple[tuple[str, Recipe], ...] = ()
    switch_recipe: Recipe | None = None

    @staticmethod
    def parse(keys: Mapping[str, object] | None = None) -> Settings:
        """Return the settings of a config's keys. The environment fills in those that it leaves out."""
        return _settings_of(options.with_environment(options.parse_keys(keys or {})))

    @staticmethod
    def from_env() -> Settings:
        """Return the settings for a layer or a function that a script calls with no config."""
        return _settings_of(options.default_keys())


def _settings_of(keys: options.Keys) -> Settings:
    return _build(**options.fields_of(keys))


# Cached, so that a model's layers share one object and a warning is logged once.
@lru_cache(maxsize=1)
def _build(**fields: Any) -> Settings:
    given = options.Options(**fields)
    with as_config_error():
        recipe = Recipe.requested(given)
    overrides = tuple((pattern, _recipe("fp4_overrides", text)) for pattern, text in given.override_texts)
    switch_recipe = None
    if given.switch_recipe_text is not None:
        switch_recipe = _recipe("fp4_switch_recipe", given.switch_recipe_text)
    if (given.switch_step is None) != (switch_recipe is None):
        missing = "fp4_switch_step" if given.switch_step is None else "fp4_switch_recipe"
        raise ConfigError(f"{missing} is not set. A switch of recipe needs both its step and its recipe.")
    return Settings(**fields, recipe=recipe, overrides=overrides, switch_recipe=switch_recipe)


def _recipe(key: str, text: str) -> Recipe:
    try:
        return parse(text)
    except ValueError as error:
        raise ConfigError(f"{key}: {error}") from None
