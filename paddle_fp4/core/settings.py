"""All the flags, resolved into one frozen object."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import lru_cache

from paddle_fp4.core import flags
from paddle_fp4.core.recipe import Recipe, parse


@dataclass(frozen=True)
class Settings:
    """A field `x` holds the key `fp4_x`, unless `_FLAGS` names another. `flags.FLAGS` has their meanings."""

    recipe: Recipe | None = None  # with its options applied; None if no flag asks for one
    backend: str | None = None  # None is "auto", not asked for
    timeout: float = 300.0
    prefer_mc2: bool = False
    regather: bool = False
    skip: tuple[str, ...] = ()
    keep_first: int = 0
    keep_last: int = 0
    overrides: tuple[tuple[str, Recipe], ...] = ()
    fuse: bool = True
    mlp_checkpoint: int = 0
    switch_step: int | float | None = None  # a float is a share of the run
    switch_recipe: Recipe | None = None
    reuse_weights: bool = True
    optimizer: bool = False
    weight_gradient: str = "off"
    freeze: bool = False
    monitor: int = 0

    def __post_init__(self) -> None:
        if (self.switch_step is None) != (self.switch_recipe is None):
            missing = "fp4_switch_step" if self.switch_step is None else "fp4_switch_recipe"
            raise ValueError(f"{missing} is not set. A switch of recipe needs both its step and its recipe.")


_FLAGS = {field.name: f"FLAGS_FP4_{field.name.upper()}" for field in fields(Settings)} | {
    "backend": "FLAGS_FP4_COMM",
    "timeout": "FLAGS_FP4_COMM_TIMEOUT",
    "prefer_mc2": "FLAGS_NPU_MC2",
    "regather": "FLAGS_NPU_MC2_Recompute",
}


def current() -> Settings:
    """Resolve the environment as it is now, with the config's values over it."""
    flags.check_environment()
    return _resolve(tuple(map(flags.text_of, flags.FLAGS)))


# The texts are the cache's key, so that a model's layers share one object and a warning is logged once.
@lru_cache(maxsize=1)
def _resolve(texts: tuple[str, ...]) -> Settings:
    values = {field: value for field, flag in _FLAGS.items() if (value := flags.read(flag)) is not None}
    values["recipe"] = Recipe.requested()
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
