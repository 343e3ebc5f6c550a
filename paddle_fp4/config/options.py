"""The table of options. To add one, add a row to `Options`.

An option has three names: a variable in the environment (`FLAGS_FP4_COMM`), a key in configs and on command
lines (`fp4_comm`), and a field that the code reads (`settings.backend`). The key follows from the variable.
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from paddle_fp4.config import parsers
from paddle_fp4.config.errors import ConfigError, as_config_error
from paddle_fp4.config.parsers import RECIPES, Parser, switch

BACKENDS = ("auto", "collective", "pipelined", "peer", "mc2")
DEFAULT_TIMEOUT = 1800.0  # as Paddle's own, so that a rank may write a slow checkpoint

# The options that were given, by key, with parsed values. It is plain data, because it is written to JSON
# and pickled with a Trainer's arguments, which must load without this package.
Keys = dict[str, Any]
UNSET = ""  # as a key's value: take the default, whatever the environment says


def _row(variable: str, parse: Parser, help: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"variable": variable, "parse": parse, "help": help})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Every option's type, variable, parser, help and default. `core.settings.Settings` is built on it.

    Add rows at the end: this is also the order of `FP4Arguments`' fields.
    """

    recipe_text: str | None = _row(
        "FLAGS_FP4_RECIPE",
        parsers.main_recipe_text,
        f"the recipe: {', '.join(RECIPES)}; with any options, as in fp4:dge=0",
    )
    weight: bool | None = _row("FLAGS_FP4_WEIGHT", switch, "0 leaves weights in FP8")
    activation: bool | None = _row("FLAGS_FP4_ACTIVATION", switch, "0 leaves activations in FP8")
    dge: bool | None = _row("FLAGS_FP4_DGE", switch, "apply the differentiable gradient estimator (DGE)")
    clip: float | None = _row(
        "FLAGS_FP4_CLIP", parsers.quantile, "the quantile, in (0.5, 1], at which activations are clamped"
    )
    compensate: bool | None = _row("FLAGS_FP4_COMPENSATE", switch, "keep what the clamp cuts off")
    skip: tuple[str, ...] = _row(
        "FLAGS_FP4_SKIP", parsers.patterns, "comma-separated patterns of layers not to convert", default=()
    )
    freeze: bool = _row(
        "FLAGS_FP4_FREEZE", switch, "under LoRA, keep only the packed form of base weights", default=False
    )
    monitor: int = _row(
        "FLAGS_FP4_MONITOR", parsers.count_of("steps"), "steps between logs of each layer's SNR", default=0
    )
    backend: str | None = _row(
        "FLAGS_FP4_COMM", parsers.one_of(*BACKENDS), f"the communication backend: {', '.join(BACKENDS)}"
    )
    timeout: float = _row(
        "FLAGS_FP4_COMM_TIMEOUT", parsers.seconds, "seconds to wait for another rank", default=DEFAULT_TIMEOUT
    )
    prefer_mc2: bool = _row("FLAGS_NPU_MC2", switch, "use Ascend's fused ops where they exist", default=False)
    regather: bool = _row(
        "FLAGS_NPU_MC2_Recompute", switch, "all-gather the input again in backward", default=False
    )
    msamp_weight: bool = _row(
        "MSAMP_USE_WEIGHT_SIMULATE_FP4", switch, "select msamp, with FP4 weights", default=False
    )
    msamp_activation: bool = _row(
        "MSAMP_USE_ACTIVATION_SIMULATE_FP4", switch, "select msamp, with FP4 activations", default=False
    )
    msamp_dge: bool = _row(
        "MSAMP_USE_WEIGHT_DIFFERENTIABLE_GRADIENT_ESTIMATOR", switch, "select msamp, with DGE", default=False
    )
    keep_first: int = _row(
        "FLAGS_FP4_KEEP_FIRST", parsers.count_of("blocks"), "leading blocks left unquantized", default=0
    )
    keep_last: int = _row(
        "FLAGS_FP4_KEEP_LAST", parsers.count_of("blocks"), "final blocks left unquantized", default=0
    )
    override_texts: tuple[tuple[str, str], ...] = _row(
        "FLAGS_FP4_OVERRIDES",
        parsers.recipes_by_pattern,
        "other recipes for some layers, such as down_proj=fp8",
        default=(),
    )
    fuse: bool = _row("FLAGS_FP4_FUSE", switch, "0 runs each linear of a block by itself", default=True)
    mlp_checkpoint: int = _row(
        "FLAGS_FP4_MLP_CHECKPOINT",
        parsers.checkpoint_level,
        "0, 1 or 2: how much a fused MLP recomputes in backward",
        default=0,
    )
    switch_step: int | float | None = _row(
        "FLAGS_FP4_SWITCH_STEP", parsers.step_or_share, "the step, or share of the run, that ends the recipe"
    )
    switch_recipe_text: str | None = _row(
        "FLAGS_FP4_SWITCH_RECIPE", parsers.recipe_text, "the recipe after that step, such as off or fp4:dge=0"
    )
    reuse_weights: str = _row(
        "FLAGS_FP4_REUSE_WEIGHTS",
        parsers.mode("auto", "packed", "operands", "off", on="operands"),
        "what a Trainer keeps of a weight between micro-batches: auto, packed, operands or off",
        default="auto",
    )
    optimizer: bool = _row(
        "FLAGS_FP4_OPTIMIZER", switch, "under a Trainer, keep AdamW's state in low precision", default=False
    )
    weight_gradient: str = _row(
        "FLAGS_FP4_WEIGHT_GRADIENT",
        parsers.mode("off", "fp8", on="fp8"),
        "under a Trainer, fp8 keeps weight gradients in FP8",
        default="off",
    )
    mlp_fp8: bool = _row(
        "FLAGS_FP4_MLP_FP8", switch, "a fused MLP saves its gate and up outputs in FP8", default=False
    )
    distill: bool | str = _row(
        "FLAGS_FP4_DISTILL",
        parsers.switch_or_name,
        "under a Trainer, learn from the starting weights (1) or from this model",
        default=False,
    )
    distill_weight: float | None = _row(
        "FLAGS_FP4_DISTILL_WEIGHT", parsers.share_of_loss, "the teacher's share of the loss, in (0, 1]"
    )
    wire: int | str | None = _row(
        "FLAGS_FP4_WIRE",
        parsers.wire,
        "the bits in which ranks send partial sums and gradients: 8, 16 or auto",
    )


class Option(NamedTuple):
    field: str
    variable: str
    parse: Parser
    help: str


def _normalized(spelling: str) -> str:
    return spelling.strip().lower().replace("-", "_").removeprefix("flags_")


# The table's rows, by key.
OPTIONS = {
    _normalized(field.metadata["variable"]): Option(field.name, **field.metadata)
    for field in dataclasses.fields(Options)
}
VARIABLES = {option.variable: key for key, option in OPTIONS.items()}


def is_ours(spelling: str) -> bool:
    """Whether a name is one of our keys, or a misspelling that `key_of` would report."""
    return _normalized(spelling).startswith(("fp4_", "npu_mc2", "msamp_use_"))


def key_of(spelling: str) -> str | None:
    """Return an option's key, given any spelling of it or of its variable. Return None if it is not ours."""
    key = _normalized(spelling)
    if key in OPTIONS:
        return key
    if not is_ours(spelling):
        return None
    (nearest,) = difflib.get_close_matches(key, OPTIONS, n=1, cutoff=0)
    raise ConfigError(
        f"{spelling!r} is not a known flag. Did you mean {nearest!r} ({OPTIONS[nearest].variable})?"
    )


def parse_keys(given: Mapping[str, object]) -> Keys:
    """Check and parse options, under any spellings. None counts as not given, and "" as `UNSET`."""
    keys: Keys = {}
    for spelling, value in given.items():
        key = key_of(spelling)
        if key is None:
            raise ConfigError(f"{spelling!r} is not a known flag. It may be: {', '.join(OPTIONS)}.")
        if value is None:
            continue
        with as_config_error():
            parsed = OPTIONS[key].parse(spelling, value) if parsers.as_text(value) else UNSET
        if parsed == ():  # a list with nothing but commas
            parsed = UNSET
        if keys.setdefault(key, parsed) != parsed:
            raise ConfigError(f"{key} is set twice, to different values. Keep one.")
    for key, value in _options_in_recipe(keys).items():
        if keys.get(key, UNSET) not in (UNSET, value):
            raise ConfigError(
                f"fp4_recipe={keys['fp4_recipe']} and {key}={keys[key]} set one option to different values. "
                "Keep one."
            )
    return keys


def _recipe_has_options(keys: Keys) -> bool:
    return ":" in keys.get("fp4_recipe", "")


def _options_in_recipe(keys: Keys) -> Keys:
    """Return the keys that the text of `fp4_recipe` stands for: `fp4_dge` for `fp4:dge=0`."""
    if not _recipe_has_options(keys):
        return {}
    _, options = parsers.split_recipe(keys["fp4_recipe"])
    return {f"fp4_{option}": value for option, value in options.items()}


def spelled_out(keys: Keys) -> Keys:
    """Return the same keys with only a name in `fp4_recipe`, and its options as keys of their own."""
    if not _recipe_has_options(keys):
        return keys
    name, _ = parsers.split_recipe(keys["fp4_recipe"])
    return keys | {"fp4_recipe": name} | _options_in_recipe(keys)


def merge_keys(*sources: Keys) -> Keys:
    """Return the keys of several sources, of which a later one overrides an earlier one.

    That also holds for a recipe's option, whether a source sets it in `fp4_recipe` or as a key of its own.
    """
    merged: Keys = {}
    for source in sources:
        for key in _options_in_recipe(source):
            merged.pop(key, None)
        if _recipe_has_options(merged):
            name, options = parsers.split_recipe(merged["fp4_recipe"])
            remaining = {option: value for option, value in options.items() if f"fp4_{option}" not in source}
            merged["fp4_recipe"] = parsers.join_recipe(name, remaining)
        merged |= source
    return merged


def with_environment(keys: Keys) -> Keys:
    """Return the keys, and the environment's values for those that they leave out."""
    variables = {}
    for name in os.environ:
        if name in VARIABLES:
            if VARIABLES[name] not in keys:
                variables[name] = os.environ[name]
        elif name.upper().startswith("FLAGS_FP4_"):
            variable = OPTIONS[str(key_of(name))].variable
            raise ConfigError(f"The variable {name} is not read. Write it as {variable}.")
        elif name.lower().removeprefix("flags_") in OPTIONS:
            warn_of_unread_variables(keys)
    return merge_keys(parse_keys(variables), keys)


def unread_variables(keys: Keys) -> list[str]:
    """Return a warning for each variable that is named like a key, if nothing else sets that key.

    It is no error, since a launch script may keep a value there to pass it on.
    """
    warnings = []
    for name in os.environ:
        key = _normalized(name)
        if (
            key in OPTIONS
            and key not in keys
            and OPTIONS[key].variable not in os.environ
            and os.environ[name]
        ):
            warnings.append(f"The variable {name} is not read. Write it as {OPTIONS[key].variable}.")
    return warnings


def warn_of_unread_variables(keys: Keys) -> None:
    for warning in unread_variables(keys):
        _warn_once(warning)


@functools.cache
def _warn_once(warning: str) -> None:
    logging.getLogger("paddle_fp4").warning(warning)


_script_keys: ContextVar[Keys] = ContextVar("the keys that a script was started with")


@contextmanager
def script_started_with(keys: Keys) -> Iterator[None]:
    """Add the keys of `paddle-fp4 run`'s command line and config to `default_keys`, while its script runs."""
    token = _script_keys.set(keys)
    try:
        yield
    finally:
        _script_keys.reset(token)


def default_keys() -> Keys:
    """Return the keys for a caller that has no config: the running script's, over the environment's."""
    return with_environment(_script_keys.get({}))


def fields_of(keys: Keys) -> dict[str, Any]:
    """Return the keys as arguments for `Options`, whose values are immutable."""
    fields = {}
    for key, value in keys.items():
        if value != UNSET:
            fields[OPTIONS[key].field] = tuple(value.items()) if isinstance(value, dict) else value
    return fields


def share_with_paddlenlp(keys: Keys) -> None:
    """Set the two variables that PaddleNLP reads itself as it is imported. It takes only 0 or 1."""
    keys = with_environment(keys)
    for key in ("npu_mc2", "npu_mc2_recompute"):
        variable, value = OPTIONS[key].variable, keys.get(key, UNSET)
        if value == UNSET:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = str(int(value))
