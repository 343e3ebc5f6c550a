"""Reads the FP4 keys of a library's own command, as in `paddleformers-cli train CONFIG key=value`.

The command merges the config and its arguments before the parser sees them. That loses which of the two set a
key, whether it was set twice, and how a number was written. So our keys are read again from their sources.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paddle_fp4.config import files, keys
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.options import Keys, is_ours, key_of, merge_keys, parse_keys


def names_in(words: Sequence[str]) -> list[str]:
    """Return the keys that the arguments after the config set, with any dashes before them removed."""
    return [word.partition("=")[0].lstrip("-") for word in words]


def read(stock: Callable[[], Mapping[str, Any]], path: str, words: Sequence[str]) -> dict[str, Any]:
    """Return what `stock`, the library's reader, makes of the other keys, and ours by our own rules."""
    # The library takes the last of its own repeated keys, and configs rely on that.
    ours, _ = keys.split_config(files.read_config(path, may_repeat=lambda key: not is_ours(key)))
    for name, word in zip(names_in(words), words, strict=True):
        if key := key_of(name):
            ours = _overridden(ours, key, word)
    try:
        merged = stock()
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"{path} is not {error.encoding.upper()} text, and this command reads no other. Save it as UTF-8."
        ) from None
    return {name: value for name, value in merged.items() if not is_ours(str(name))} | ours


def _overridden(earlier: Keys, key: str, word: str) -> Keys:
    name, equals, text = word.partition("=")
    if word.startswith("-") or not equals:
        raise ConfigError(f"{word!r}: after its config, this command takes keys as {key}=VALUE.")
    value = files.parse_yaml_value(name, text)
    if value is None:
        return {other: kept for other, kept in earlier.items() if other != key}
    return merge_keys(earlier, parse_keys({name: value}))
