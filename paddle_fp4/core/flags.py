"""The flags: their names, their meaning, and how their values are read from the environment."""

from __future__ import annotations

import difflib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from paddle_fp4.core.formats import check_choice, check_clip

RECIPES = ("fp4", "fp8", "msamp", "mxfp4", "nvfp4", "off")
BACKENDS = ("auto", "collective", "pipelined", "peer", "mc2")

SWITCHES = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(("0", "false", "off", "no"), False)


def _switch(name: str, text: str) -> bool:
    check_choice(name, text.lower(), SWITCHES)
    return SWITCHES[text.lower()]


def _one_of(choices: tuple[str, ...]) -> Callable[[str, str], str]:
    def parse(name: str, text: str) -> str:
        check_choice(name, text.lower(), choices)
        return text.lower()

    return parse


def _recipe(name: str, text: str) -> str:
    # YAML reads a bare `off` as false.
    return _one_of(RECIPES)(name, "off" if text.lower() == "false" else text)


def _number(name: str, text: str, rule: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{name}={text!r} is not a number. It may be {rule}.") from None


def _clip(name: str, text: str) -> float:
    clip = _number(name, text, "a quantile in (0.5, 1]")
    check_clip(clip, name)
    return clip


def _seconds(name: str, text: str) -> float:
    seconds = _number(name, text, "a positive number of seconds")
    if not 0 < seconds < math.inf:
        raise ValueError(f"{name}={text} is not a positive number of seconds.")
    return seconds


def _steps(name: str, text: str) -> int:
    if not text.removesuffix(".0").isdecimal():
        raise ValueError(f"{name}={text!r} is not a whole number of steps. 0 turns it off.")
    return int(text.removesuffix(".0"))


def _patterns(name: str, text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


@dataclass(frozen=True)
class Flag:
    parse: Callable[[str, str], Any]  # (the flag's name, its text) -> its value
    help: str


FLAGS = {
    "FLAGS_FP4_RECIPE": Flag(_recipe, f"the recipe: {', '.join(RECIPES)}"),
    "FLAGS_FP4_WEIGHT": Flag(_switch, "0 leaves weights in FP8"),
    "FLAGS_FP4_ACTIVATION": Flag(_switch, "0 leaves activations in FP8"),
    "FLAGS_FP4_DGE": Flag(_switch, "apply the differentiable gradient estimator to weight gradients"),
    "FLAGS_FP4_CLIP": Flag(_clip, "the quantile, in (0.5, 1], at which activations are clamped"),
    "FLAGS_FP4_COMPENSATE": Flag(_switch, "keep what the clamp cuts off"),
    "FLAGS_FP4_SKIP": Flag(_patterns, "comma-separated patterns of layer names to leave alone"),
    "FLAGS_FP4_FREEZE": Flag(_switch, "under a Trainer, keep only the packed form of frozen weights"),
    "FLAGS_FP4_MONITOR": Flag(_steps, "under a Trainer, log each layer's SNR every so many steps"),
    "FLAGS_FP4_COMM": Flag(_one_of(BACKENDS), f"the communication backend: {', '.join(BACKENDS)}"),
    "FLAGS_FP4_COMM_TIMEOUT": Flag(_seconds, "seconds to wait for another rank"),
    "FLAGS_NPU_MC2": Flag(_switch, "use Ascend's fused MC2 ops where they exist"),
    "FLAGS_NPU_MC2_Recompute": Flag(_switch, "gather the input again in backward instead of keeping it"),
    "MSAMP_USE_WEIGHT_SIMULATE_FP4": Flag(_switch, "select msamp, with FP4 weights"),
    "MSAMP_USE_ACTIVATION_SIMULATE_FP4": Flag(_switch, "select msamp, with FP4 activations"),
    "MSAMP_USE_WEIGHT_DIFFERENTIABLE_GRADIENT_ESTIMATOR": Flag(_switch, "select msamp, with DGE"),
}


def _bare(key: str) -> str:
    return key.strip().lower().replace("-", "_").removeprefix("flags_")


_NAMES = {_bare(name): name for name in FLAGS}


def flag_name(key: str) -> str | None:
    """Return the variable that a config key stands for, or None if the key is someone else's."""
    bare = _bare(key)
    if bare in _NAMES:
        return _NAMES[bare]
    if not bare.startswith(("fp4_", "npu_mc2", "msamp_use_")):
        return None
    (nearest,) = difflib.get_close_matches(bare, _NAMES, n=1, cutoff=0)
    raise ValueError(f"{key!r} is not a known flag. Did you mean {nearest!r} ({_NAMES[nearest]})?")


def read(name: str) -> Any:
    """Return a flag's value, or None if its variable is unset or empty."""
    text = os.environ.get(name, "").strip()
    return FLAGS[name].parse(name, text) if text else None


def check_environment() -> None:
    """Refuse a misspelt variable, which would otherwise be ignored."""
    for key in os.environ:
        if key.upper().startswith("FLAGS_FP4_") and key not in FLAGS:
            raise ValueError(f"The variable {key} is not read. Write it as {flag_name(key)}.")


def export(values: Mapping[str, object]) -> None:
    """Put config values in the environment, over what is there. Nothing is set unless all are valid."""
    texts = {}
    for key, value in values.items():
        name = flag_name(key)
        if name is None:
            raise ValueError(f"{key!r} is not a known flag. It may be: {', '.join(_NAMES)}.")
        if value is None:
            continue
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip()
        parsed = FLAGS[name].parse(key, text)
        # PaddleNLP and Paddle read the NPU flags too, as integers.
        texts[name] = str(int(parsed)) if isinstance(parsed, bool) else text
    os.environ.update(texts)
