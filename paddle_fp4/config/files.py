"""Reads text files and JSON or YAML configs as editors really save them."""

from __future__ import annotations

import codecs
import collections
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from paddle_fp4.config.errors import ConfigError

CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
MAX_CONFIG_BYTES = 1 << 20
MAX_STORED_BYTES = 1 << 28  # A record takes a few hundred bytes for each of up to 100,000 linears.
MAX_CONFIG_DEPTH = 32
_PIECE_LENGTH = 1 << 16  # characters
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and the bytes that did not decode


def read_text(path: str | Path, max_bytes: int | None = None) -> str:
    """The text of a file, with no byte-order mark and with `\\n` line ends."""
    too_large = f"{path} is over the limit of {max_bytes or 0:,} bytes. Is it the right file?"
    # Each byte of the text takes at most four in the file, as a UTF-16 line end does.
    if max_bytes is not None and os.path.isfile(path) and os.path.getsize(path) > 4 * max_bytes + 2:
        raise ConfigError(too_large)
    pieces, size = [], 0
    for piece in read_pieces(path):
        pieces.append(piece)
        size += len(piece.encode())
        if max_bytes is not None and size > max_bytes:
            raise ConfigError(too_large)
    return "".join(pieces)


def read_pieces(path: str | Path) -> Iterator[str]:
    """`read_text` in pieces, for a file of any size. It is UTF-8, unless its first bytes declare UTF-16."""
    line = 1
    try:
        with open(path, "rb") as raw:
            encoding = "utf-16" if raw.peek()[:2] in (codecs.BOM_LE, codecs.BOM_BE) else "utf-8-sig"
            file = io.TextIOWrapper(raw, encoding, "surrogateescape")
            while piece := file.read(_PIECE_LENGTH):
                if bad := _NOT_TEXT.search(piece):
                    line += piece.count("\n", 0, bad.start())
                    raise ConfigError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.")
                yield piece
                line += piece.count("\n")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path} is broken UTF-16. Save it as UTF-8.") from None


def is_config(argument: str) -> bool:
    """Whether a word of a command line names a config file."""
    return not argument.startswith("-") and argument.lower().endswith(CONFIG_SUFFIXES)


def read_config(
    path: str | Path, max_bytes: int = MAX_CONFIG_BYTES, may_repeat: Callable[[str], bool] = lambda key: False
) -> dict[str, Any]:
    """The keys and values of a JSON or YAML config. Of a key that `may_repeat`, the last value counts."""
    suffix = Path(path).suffix.lower()
    if suffix not in CONFIG_SUFFIXES:
        raise ConfigError(f"{path} is not a config: its name must end in {', '.join(CONFIG_SUFFIXES)}")
    text = read_text(path, max_bytes)
    try:
        if suffix == ".json":
            config = json.loads(text, object_pairs_hook=lambda pairs: unique(pairs, may_repeat))
        else:
            config = _Loader(text, may_repeat).get_single_data()
        _check_size(config, max_bytes)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: broken JSON: {error.msg}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: broken YAML: {error.problem}") from None
    except RecursionError:
        raise ConfigError(f"{path}: {_TOO_DEEP}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"{path}: {error}") from None
    if not isinstance(config, dict):
        raise ConfigError(f'{path} must hold keys and values, such as {{"fp4_recipe": "fp4"}}')
    return {str(key).strip(): value for key, value in config.items()}


def read_stored(path: str | Path) -> dict[str, Any]:
    """A JSON file that a program wrote. It may name every layer or token, so it can be large."""
    return read_config(path, MAX_STORED_BYTES)


def parse_yaml_value(key: str, text: str) -> Any:
    """One value, read as it would be in a YAML config."""
    try:
        return _Loader(text, lambda key: False).get_single_data()
    except (ValueError, yaml.YAMLError):
        raise ConfigError(
            f"{key}={text} is not one YAML value. Quote text, as in {key}=\"'*_proj'\"."
        ) from None


_TOO_DEEP = f"nested more than {MAX_CONFIG_DEPTH} levels deep"


def unique(
    pairs: Iterable[tuple[str, Any]], may_repeat: Callable[[str], bool] = lambda key: False
) -> dict[str, Any]:
    """Like `dict`, but a key that is repeated with another value is an error."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value and not may_repeat(key):
            raise ConfigError(f"{key} is set twice, to different values. Keep one.")
        mapping[key] = value
    return mapping


def _check_size(config: Any, limit: int) -> None:
    """Refuse a config that is too deep or too large. YAML aliases can make a small file endless."""
    level, values = [config], 0
    for _ in range(MAX_CONFIG_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        values += sum(map(len, containers))
        if values > limit:
            raise ValueError(f"its aliases expand to over {limit:,} values")
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    raise ValueError(_TOO_DEEP)


class _Spelled:
    """A number whose `str` is as it was typed, since `0100` or `1.10` may be a folder's name."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


class _Int(_Spelled, int): ...


class _Float(_Spelled, float): ...


# YAML 1.1 also takes 2024_01_05 and 12:30 for numbers.
_NOT_A_NUMBER = re.compile(r":|_(?!\d{3}(?!\d))")


class _Loader(yaml.SafeLoader):
    """Keeps `off`, `no` and dates as text: `off` is a recipe's name, and `no` a Trainer strategy's."""

    def __init__(self, text: str, may_repeat: Callable[[str], bool]) -> None:
        super().__init__(text)
        self._may_repeat = may_repeat
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        # Checked as it is read: the scanner slows down with depth.
        self._depth += 1
        if self._depth > MAX_CONFIG_DEPTH + 1:
            raise ValueError(_TOO_DEEP)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        is_word = tag.endswith(":bool") and not re.fullmatch("true|false", value, re.IGNORECASE)
        is_name = tag.endswith((":int", ":float")) and _NOT_A_NUMBER.search(value)
        return self.DEFAULT_SCALAR_TAG if is_word or is_name or tag.endswith(":timestamp") else tag

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        if type(value) not in (int, float) or str(value) == node.value:
            return value
        # In YAML 1.1 a leading zero would mean octal.
        decimal = re.fullmatch(r"[-+]?[\d_]+", node.value)
        number = _Int(node.value if decimal else value) if isinstance(value, int) else _Float(value)
        number.spelling = node.value
        return number

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        # PyYAML would take the last of a repeated key in silence.
        pairs = [(key.value, value) for key, value in node.value if key.id == "scalar" and key.value != "<<"]
        counts = collections.Counter(key for key, _ in pairs)
        unique(((key, _written(value)) for key, value in pairs if counts[key] > 1), self._may_repeat)
        return node


def _written(node: yaml.Node) -> str:
    return node.value if isinstance(node, yaml.ScalarNode) else yaml.serialize(node)
