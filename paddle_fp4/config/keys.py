"""Separates this package's flags from the rest of a PaddleNLP config or command line."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError, as_config_error
from paddle_fp4.core import flags


def _flag_name(key: str) -> str | None:
    with as_config_error():
        return flags.flag_name(key)


def split_config(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A config's flags, under their environment names, and its other keys. A null leaves a flag unset."""
    names = {key: _flag_name(str(key)) for key in config}
    ours = files.unique(
        (name, config[key]) for key, name in names.items() if name and config[key] is not None
    )
    return ours, {key: config[key] for key, name in names.items() if name is None}


def split_arguments(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """A command line's flags, of which the last of a name wins, and its other words."""
    ours: dict[str, Any] = {}
    others = []
    for key, values, words in _options(arguments):
        name = _flag_name(key) if key else None
        if name is None:
            others += words
        else:
            ours[name] = _option_value(values)
    return ours, others


def of_command_line(arguments: Sequence[str]) -> dict[str, Any]:
    """The flags in a script's arguments, over those in the config that is the first of them."""
    has_config = arguments and files.is_config(arguments[0])
    from_config = split_config(files.read_config(arguments[0]))[0] if has_config else {}
    return from_config | split_arguments(arguments)[0]


def arguments_to_config(arguments: Sequence[str]) -> dict[str, Any]:
    """`--key value ...` as a config."""
    config = {}
    for key, values, words in _options(arguments):
        if not key:
            raise ConfigError(f"unexpected argument {words[0]!r}. Config keys are given as --key value.")
        config[_flag_name(key) or key.replace("-", "_")] = _option_value(values)
    return config


def _options(arguments: Sequence[str]) -> list[tuple[str, list[str], list[str]]]:
    """Each `--key` with its values and the words as they were typed; words before any key have key ''."""
    options: list[tuple[str, list[str], list[str]]] = []
    for word in arguments:
        if word.startswith("--"):
            key, equals, value = word[2:].partition("=")
            options.append((key, [value] if equals else [], [word]))
        elif options:
            options[-1][1].append(word)
            options[-1][2].append(word)
        else:
            options.append(("", [word], [word]))
    return options


def _option_value(values: list[str]) -> Any:
    if not values:
        return "true"
    return values[0] if len(values) == 1 else values


def config_to_arguments(config: Mapping[str, Any], parser: argparse.ArgumentParser) -> list[str]:
    """A config as a command line, with keys and choices in the letter case that the parser declares."""
    actions = parser._option_string_actions
    by_lower_case = {option.lower(): option for option in actions}
    arguments = []
    for key, value in config.items():
        if value is None:
            continue
        option = f"--{key}" if f"--{key}" in actions else by_lower_case.get(f"--{key.lower()}", f"--{key}")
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
    if action.type is int:
        with contextlib.suppress(ValueError):
            # Such as 300.0 or 1e4.
            return str(int(float(word))) if not word.isdecimal() and float(word).is_integer() else word
    spellings = {str(choice).lower(): str(choice) for choice in action.choices or ()}
    if getattr(action.type, "__name__", "") == "strtobool":
        spellings = {"on": "true", "off": "false"}
    return spellings.get(word.lower(), word)


def reject_unknown_keys(arguments: Sequence[str], parser: argparse.ArgumentParser) -> None:
    known = [option[2:] for option in parser._option_string_actions if option.startswith("--")]
    for key, _, _ in _options(arguments):
        # PaddleNLP accepts the start of a key, and configs that rely on it must go on working.
        if key and not any(name.startswith(key) if parser.allow_abbrev else name == key for name in known):
            candidates = known + [name.removeprefix("FLAGS_").lower() for name in flags.FLAGS]
            nearest = difflib.get_close_matches(key.lower().removeprefix("flags_"), candidates, 1, cutoff=0)
            raise ConfigError(f"unknown key {key!r}. The nearest valid one is {nearest[0]!r}.")


def raise_config_error(message: str) -> NoReturn:
    """Stands in for `ArgumentParser.error`, which would print the Trainer's hundreds of options."""
    raise ConfigError(message.removeprefix("argument --"))
