"""A parser for each type of option.

A parser takes the option's name, for its errors, and the value: text from a command line or the environment,
or whatever JSON, YAML or a script gave. It returns plain data that JSON can hold, and accepts its own result.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paddle_fp4.config.errors import check_choice, check_clip

Parser = Callable[[str, Any], Any]

RECIPES = ("fp4", "fp8", "msamp", "mxfp4", "nvfp4", "nvfp4_qat", "off")
SWITCHES = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(("0", "false", "off", "no"), False)


def as_text(value: object) -> str:
    """Return a value as it would be typed on a command line: a list with commas, and a mapping as JSON."""
    if isinstance(value, Mapping):
        return json.dumps(dict(value), default=str)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return ",".join(map(str, value))
    return str(value).strip()


def _word(value: object) -> str:
    """Return a value in lower case, for a look-up. Some programs write the number 1 as 1.0."""
    return as_text(value).lower().removesuffix(".0")


def one_of(*choices: str) -> Parser:
    def parse(name: str, value: object) -> str:
        check_choice(name, _word(value), choices)
        return _word(value)

    return parse


def switch(name: str, value: object) -> bool:
    check_choice(name, _word(value), SWITCHES)
    return SWITCHES[_word(value)]


def mode(*choices: str, on: str) -> Parser:
    """One of the choices, or a switch, which stands for the choice `on` or for "off"."""

    def parse(name: str, value: object) -> str:
        if _word(value) in SWITCHES:
            return on if switch(name, value) else "off"
        return str(one_of(*choices)(name, value))

    return parse


def switch_or_name(name: str, value: object) -> bool | str:
    return SWITCHES.get(_word(value), as_text(value))


def count_of(unit: str) -> Parser:
    def parse(name: str, value: object) -> int:
        if not re.fullmatch(r"\+?\d+(_\d{3})*", _word(value)):
            raise ValueError(
                f"{name}={as_text(value)!r} is not a whole number of {unit}. It may be 0 or more."
            )
        return int(_word(value))

    return parse


def checkpoint_level(name: str, value: object) -> int:
    return int(one_of("0", "1", "2")(name, value))


def wire(name: str, value: object) -> int | str:
    word = one_of("8", "16", "auto")(name, value)
    return word if word == "auto" else int(word)


def _number(name: str, value: object, rule: str) -> float:
    try:
        return float(as_text(value))
    except ValueError:
        raise ValueError(f"{name}={as_text(value)!r} is not a number. It may be {rule}.") from None


def quantile(name: str, value: object) -> float:
    number = _number(name, value, "a quantile in (0.5, 1]")
    check_clip(number, name)
    return number


def seconds(name: str, value: object) -> float:
    number = _number(name, value, "a positive number of seconds")
    if not 0 < number < math.inf:
        raise ValueError(f"{name}={value} is not a positive number of seconds.")
    return number


def share_of_loss(name: str, value: object) -> float:
    share = _number(name, value, "a share in (0, 1]")
    if not 0 < share <= 1:
        raise ValueError(f"{name}={value} is outside (0, 1]. At 1 the loss is the teacher's alone.")
    return share


def step_or_share(name: str, value: object) -> int | float:
    """A step, as an int, or a share of the run, as a float."""
    rule = "a step above 0, or a share of the run between 0 and 1, such as 0.9 or 90%"
    text = as_text(value)
    if text.endswith("%"):
        number = _number(name, text.removesuffix("%"), rule) / 100
    else:
        number = _number(name, text, rule)
        # "1.0" is refused: it could mean the first step or the whole run.
        if text == "1" or (number > 1 and number.is_integer()):
            return int(number)
    if not 0 < number < 1:
        raise ValueError(f"{name}={text} is out of range. It may be {rule}.")
    return number


_BRACKETED = re.compile(r"\[((?:[^\[\]]|\[[^\[\]]*\])*)\],?")


def patterns(name: str, value: object) -> tuple[str, ...]:
    """Patterns with commas or spaces between them, or a list as a config writes it: `["a", "b"]`."""
    text = as_text(value)
    bracketed = _BRACKETED.fullmatch(text)
    # With neither quotes nor commas, the brackets are a glob's, as in [0-3].
    if bracketed and re.search("[\"',]|^$", bracketed[1]):
        text = bracketed[1]
    return tuple(re.findall(r"[^\s,\"']+", text))


def recipe_name(name: str, value: object) -> str:
    word = as_text(value).lower()
    if word == "false":  # as a library's YAML reader gives a bare `off`
        return "off"
    check_choice(name, word, RECIPES)
    return word


# What may follow a recipe's name in its text, as in `fp4:clip=0.97:dge=0`.
RECIPE_OPTIONS: dict[str, Parser] = {
    "weight": switch,
    "activation": switch,
    "dge": switch,
    "clip": quantile,
    "compensate": switch,
}


def split_recipe(text: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the parsed options in a recipe's text."""
    name, *assignments = text.strip().removesuffix(":").split(":")
    name = recipe_name("recipe", name)
    options: dict[str, Any] = {}
    for assignment in assignments:
        option, value = split_assignment(assignment, text)
        if option not in RECIPE_OPTIONS:
            raise ValueError(
                f"option={option!r} is not known. It may be: {', '.join(RECIPE_OPTIONS)}. "
                f"If you mean the key fp4_{option}, set it by itself, outside the recipe's text."
            )
        parsed = RECIPE_OPTIONS[option](option, value)
        if options.setdefault(option, parsed) != parsed:
            raise ValueError(f"recipe {text!r} sets {option} twice. Keep one.")
    return name, options


def split_assignment(assignment: str, text: str) -> tuple[str, str]:
    """Return the name and the value in one `name=value` of a recipe's text."""
    name, equals, value = assignment.partition("=")
    if not equals:
        raise ValueError(f"recipe {text!r}: options are written name=value, as in fp4:clip=0.97:dge=0")
    return name.strip().lower(), value.strip()


def join_recipe(name: str, options: Mapping[str, bool | float]) -> str:
    """Return the text that `split_recipe` takes apart into this name and these options."""
    # Every digit is kept, since a checkpoint's record must give back the very same recipe.
    assignments = [f"{option}={float(value)}".removesuffix(".0") for option, value in options.items()]
    return ":".join([name, *assignments])


def recipe_text(name: str, value: object) -> str:
    try:
        return join_recipe(*split_recipe(as_text(value)))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def main_recipe_text(name: str, value: object) -> str:
    """A recipe's text. Most are only a name, and a wrong one is reported as the option's own value."""
    return recipe_text(name, value) if ":" in as_text(value) else recipe_name(name, value)


def recipes_by_pattern(name: str, value: object) -> dict[str, str]:
    """A mapping from patterns of layer names to recipes. As text, it is JSON or `pattern=recipe,...`."""
    try:
        if isinstance(value, Mapping):
            pairs = list(value.items())
        elif as_text(value).startswith("{"):
            pairs = json.loads(as_text(value), object_pairs_hook=list)
        else:
            items = (item.split("=", 1) for item in patterns(name, value))
            pairs = [(pattern, recipe) for pattern, recipe in items]
    except (ValueError, RecursionError):
        raise ValueError(
            f"{name}={value!r} does not map layer names to recipes. "
            'Write it as {"down_proj": "fp8"} or as down_proj=fp8,layers.0=off.'
        ) from None
    recipes: dict[str, str] = {}
    for pattern, recipe in pairs:
        # The last pattern that matches wins, so a repeated one moves to the end.
        recipes.pop(str(pattern).strip(), None)
        recipes[str(pattern).strip()] = recipe_text(name, recipe)
    return recipes
