"""All the flags, resolved into one frozen object."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import lru_cache

from paddle_fp4.config.errors import ConfigError, as_config_error
from paddle_fp4.core import flags
from paddle_fp4.core.agreement import DEFAULT_TIMEOUT
from paddle_fp4.core.recipe import Recipe, parse


@dataclass(frozen=True)
class Settings:
    """A field `x` holds the key `fp4_x`, unless `_FLAGS` names another. `flags.FLAGS` has their meanings."""

    recipe: Recipe | None = None  # with its options applied; None if no flag asks for one
    backend: str | None = None  # None is "auto", not asked for
    timeout: float = DEFAULT_TIMEOUT
    prefer_mc2: bool = False
    regather: bool = False
    skip: tuple[str, ...] = ()
    keep_first: int = 0
    keep_last: int = 0
    overrides: tuple[tuple[str, Recipe], ...] = ()
    fuse: bool = True
    mlp_checkpoint: int = 0
    mlp_fp8: bool = False
    switch_step: int | float | None = None  # a float is a share of the run
    switch_recipe: Recipe | None = None
    reuse_weights: str = "auto"
    optimizer: bool = False
    weight_gradient: str = "off"
    freeze: bool = False
    monitor: int = 0
    distill: bool | str = False  # True for the starting weights, or a model's folder or name
    distill_weight: float | None = None

    def __post_init__(self) -> None:
        if (self.switch_step is None) != (self.switch_recipe is None):
            missing = "fp4_switch_step" if self.switch_step is None else "fp4_switch_recipe"
            raise ValueError(f"{missing} is not set. A switch of recipe needs both its step and its recipe.")

    @staticmethod
    def parse(keys: Mapping[str, object] | None = None) -> Settings:
        """Put a config's keys over the environment. None leaves a key to it, and "" unsets the key."""
        with as_config_error():
            return _resolve(frozenset((flags.environment() | texts_of(keys or {})).items()))

    @staticmethod
    def default() -> Settings:
        """For a layer or a function that a script calls by itself, with no config."""
        return _resolve(frozenset(flags.defaults().items()))


_FLAGS = {field.name: f"FLAGS_FP4_{field.name.upper()}" for field in fields(Settings)} | {
    "backend": "FLAGS_FP4_COMM",
    "timeout": "FLAGS_FP4_COMM_TIMEOUT",
    "prefer_mc2": "FLAGS_NPU_MC2",
    "regather": "FLAGS_NPU_MC2_Recompute",
}


def texts_of(keys: Mapping[str, object]) -> dict[str, str]:
    """Check a config's flags, and return them as the environment would hold them."""
    texts = {}
    with as_config_error():
        for key, value in keys.items():
            name = flags.flag_name(key)
            if name is None:
                raise ConfigError(f"{key!r} is not a known flag. It may be: {', '.join(flags.FLAGS)}.")
            if value is None:
                continue
            if isinstance(value, Mapping):
                value = json.dumps(dict(value), default=str)
            texts[name] = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()
            if texts[name]:
                flags.FLAGS[name].parse(key, texts[name])
    return texts


def share_with_paddlenlp(keys: Mapping[str, object]) -> None:
    """PaddleNLP reads two of the variables itself as it is imported, and takes only 0 or 1."""
    with as_config_error():
        values = flags.values_of(flags.environment() | texts_of(keys))
    for name in ("FLAGS_NPU_MC2", "FLAGS_NPU_MC2_Recompute"):
        if name in values:
            os.environ[name] = str(int(values[name]))
        else:
            os.environ.pop(name, None)


# Cached, so that a model's layers share one object and a warning is logged once.
@lru_cache(maxsize=1)
def _resolve(texts: frozenset[tuple[str, str]]) -> Settings:
    given = flags.values_of(dict(sorted(texts)))
    values = {field: given[flag] for field, flag in _FLAGS.items() if flag in given}
    values["recipe"] = Recipe.requested(given)
    values["overrides"] = tuple(
        (pattern, _parse("fp4_overrides", text)) for pattern, text in values.get("overrides", ())
    )
    if "switch_recipe" in values:
        values["switch_recipe"] = _parse("fp4_switch_recipe", values["switch_recipe"])
    return Settings(**values)


def _parse(key: str, text: str) -> Recipe:
    try:
        return parse(text)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
