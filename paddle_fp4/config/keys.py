"""Separates this package's keys from the training library's, in a config or on a command line."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from paddle_fp4.config import files, parsers
from paddle_fp4.config.errors import ConfigError, as_config_error
from paddle_fp4.config.options import OPTIONS, Keys, key_of, merge_keys, parse_keys

# The keys whose values hold recipes, and so may have colons.
_HOLD_RECIPES = ("fp4_switch_recipe", "fp4_overrides")
# Short names that are spelt nothing like their keys. They serve only to suggest the key.
_MEANT_BY = {
    "lr": "learning_rate",
    "model": "model_name_or_path",
    "model_name": "model_name_or_path",
    "model_path": "model_name_or_path",
    "steps": "max_steps",
    "epochs": "num_train_epochs",
    "backend": "fp4_comm",
}


def split_config(config: Mapping[str, Any]) -> tuple[Keys, dict[str, Any]]:
    """Return a config's FP4 keys, parsed, and its other keys as they are."""
    ours = {key: value for key, value in config.items() if key_of(str(key))}
    others = {key: value for key, value in config.items() if key not in ours}
    return parse_keys(ours), others


def split_arguments(words: Sequence[str]) -> tuple[Keys, list[str]]:
    """Return a command line's FP4 keys, parsed, and its other words. Of a repeated key, the last wins."""
    ours: Keys = {}
    others = []
    for argument in _arguments(words):
        if key_of(argument.key):
            if config := next(filter(files.is_config, argument.words[1:]), None):
                raise ConfigError(
                    f"{config} would be a value of --{argument.key}. Put the config before the keys."
                )
            ours = merge_keys(ours, parse_keys({argument.key: argument.value}))
        else:
            others += argument.words
    return ours, others


def of_command_line(words: Sequence[str]) -> Keys:
    """Return the FP4 keys of a script's arguments, over those of the config that is the first of them."""
    from_config: Keys = {}
    if words and files.is_config(words[0]):
        from_config, _ = split_config(files.read_config(words[0]))
    from_words, _ = split_arguments(words)
    return merge_keys(from_config, from_words)


def of_recipe_argument(text: str) -> Keys:
    """Return the keys in a command's `--recipe`: a recipe's text that may set any key, as in `fp8:skip=a`."""
    with as_config_error():
        name, *parts = text.strip().removesuffix(":").split(":")
        keys = {"fp4_recipe": parsers.recipe_name("recipe", name)}
        while parts:
            option, value = parsers.split_assignment(parts.pop(0), text)
            key = str(key_of(f"fp4_{option}"))
            while key in _HOLD_RECIPES and parts and _continues_recipes(value, parts[0]):
                value += ":" + parts.pop(0)
            parsed = OPTIONS[key].parse(option, value)
            if keys.setdefault(key, parsed) != parsed:
                raise ConfigError(f"recipe {text!r} sets {option} twice. Keep one.")
    return keys


def _continues_recipes(value: str, part: str) -> bool:
    """Whether the part after a colon still belongs to a value that holds recipes."""
    if value.startswith("{"):
        return "}" not in value
    option, equals, _ = part.partition("=")
    return not equals or option.strip().lower() in parsers.RECIPE_OPTIONS


def arguments_to_config(words: Sequence[str]) -> dict[str, Any]:
    """Return `--key value ...` as a config. Take the FP4 keys out first, with `split_arguments`."""
    config = {}
    for argument in _arguments(words):
        if not argument.key:
            raise ConfigError(
                f"unexpected argument {argument.words[0]!r}. Config keys are given as --key value."
            )
        config[argument.key.replace("-", "_")] = argument.value
    return config


class _Argument(NamedTuple):
    """One `--key` of a command line, and what follows it."""

    key: str  # empty for the words that come before any key
    values: list[str]
    words: list[str]  # as they were typed

    @property
    def value(self) -> str | list[str]:
        if not self.values:
            return "true"
        return self.values[0] if len(self.values) == 1 else self.values


def _arguments(words: Sequence[str]) -> list[_Argument]:
    arguments: list[_Argument] = []
    for word in words:
        if word.startswith("--"):
            key, equals, value = word.removeprefix("--").partition("=")
            arguments.append(_Argument(key, [value] if equals else [], [word]))
        elif arguments:
            arguments[-1].values.append(word)
            arguments[-1].words.append(word)
        else:
            arguments.append(_Argument("", [word], [word]))
    return arguments


def config_to_arguments(config: Mapping[str, Any], parser: argparse.ArgumentParser) -> list[str]:
    """Return a config as a command line, with keys and choices in the parser's letter case."""
    actions = parser._option_string_actions
    by_lower_case = {option.lower(): option for option in actions}
    arguments = []
    for key, value in config.items():
        if value is None:
            continue
        option = f"--{key}"
        if option not in actions:
            option = by_lower_case.get(option.lower(), option)
        items = value if isinstance(value, list | tuple) else [value]
        words = [_as_word(item, actions.get(option)) for item in items]
        # argparse would take a separate "-1e-3" for an option.
        arguments += [f"{option}={words[0]}"] if len(words) == 1 else [option, *words]
    return arguments


def _as_word(value: Any, action: argparse.Action | None) -> str:
    word = json.dumps(value) if isinstance(value, dict) else str(value).strip()
    if action is None:
        return word
    if action.type in (int, float) and isinstance(value, int | float):
        word = repr(value)  # not as it was typed, which may be 0x10
    if action.type is int and not word.isdecimal():
        with contextlib.suppress(ValueError):
            if float(word).is_integer():  # such as 300.0 or 1e4
                return str(int(float(word)))
    spellings = {str(choice).lower(): str(choice) for choice in action.choices or ()}
    if getattr(action.type, "__name__", "") == "strtobool":
        spellings = {"on": "true", "off": "false"}
    return spellings.get(word.lower(), word)


def reject_unknown_keys(words: Sequence[str], parser: argparse.ArgumentParser) -> None:
    """Raise for a key that the parser does not know, and suggest the nearest one that it or we know."""
    known = [option.removeprefix("--") for option in parser._option_string_actions if option.startswith("--")]
    for argument in _arguments(words):
        key = argument.key
        # PaddleNLP accepts the start of a key, and configs that rely on it must go on working.
        is_abbreviation = parser.allow_abbrev and any(name.startswith(key) for name in known)
        if key and key not in known and not is_abbreviation:
            nearest = _nearest_key(key, [*known, *OPTIONS])
            raise ConfigError(f"unknown key {key!r}. The nearest valid one is {nearest!r}.")


def _nearest_key(key: str, known: Sequence[str]) -> str:
    spelling = key.lower().removeprefix("flags_")
    for meant in (_MEANT_BY.get(spelling, ""), f"fp4_{spelling}"):
        if meant in known:
            return meant
    return difflib.get_close_matches(spelling, known, n=1, cutoff=0)[0]


def raise_config_error(message: str) -> NoReturn:
    """Replaces `ArgumentParser.error`, which would print the Trainer's hundreds of options."""
    raise ConfigError(message.removeprefix("argument --"))
