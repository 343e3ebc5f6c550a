"""What the commands read: text, models, lists of recipes and small values."""

from __future__ import annotations

import argparse
import atexit
import functools
import itertools
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.keys import of_recipe_argument
from paddle_fp4.config.parsers import RECIPES
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.core.settings import Settings

_PASSAGE = 1 << 16  # Characters. A tokenizer needs hundreds of bytes for each.
_COPY = ".passages"  # the suffix of a pipe's copy, which has a passage on each line


class Passage(NamedTuple):
    text: str
    is_target: bool = True  # False for a prompt, which the model reads but does not learn.


def read_passages(path: str | None) -> Iterator[Passage]:
    """A text file, a JSON Lines file of `{"text"}` or `{"src", "tgt"}`, or by default Python's reference.

    The file is read as the passages are taken, and long ones are cut up, so that memory stays small.
    """
    if path is None:
        from pydoc_data.topics import topics

        # Neighbouring topics repeat each other; held-out text must not also be training text.
        paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
        yield Passage("\n\n".join(paragraphs))
    elif path.endswith(_COPY):
        yield from (Passage(*json.loads(line)) for line in _lines(files.read_pieces(path)) if line)
    else:
        yield from _parse(path, files.read_pieces(path), _is_named_json(path))


def _is_named_json(path: str) -> bool:
    return path.lower().endswith((".jsonl", ".json"))


def _parse(path: str, pieces: Iterable[str], is_json: bool) -> Iterator[Passage]:
    if not is_json:
        yield from map(Passage, _cut_between_words(pieces))
        return
    for number, line in enumerate(_lines(pieces), 1):
        for text, is_target in _read_record(line, f"{path}, line {number}") if line.strip() else ():
            parts = (text[start : start + _PASSAGE] for start in range(0, len(text), _PASSAGE))
            yield from (Passage(part, is_target) for part in _cut_between_words(parts))


def rereadable(path: str | None) -> str | None:
    """A path at which the ranks can read the text. A pipe gives it only once, so that is copied."""
    if path is None or not os.path.exists(path):
        return path
    is_descriptor = os.path.abspath(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/self/"))
    return _copy(path) if is_descriptor or not os.path.isfile(path) else path


@functools.cache
def _copy(path: str) -> str:
    pieces = files.read_pieces(path)
    start = next(pieces, "")
    # A pipe's name seldom tells its format.
    is_json = _is_named_json(path) or (not Path(path).suffix and bool(re.match(r'\s*\{\s*"', start)))
    with tempfile.NamedTemporaryFile("w", prefix="paddle-fp4-", suffix=_COPY, delete=False) as copy:
        atexit.register(Path(copy.name).unlink, missing_ok=True)
        for passage in _parse(path, itertools.chain([start], pieces), is_json):
            print(json.dumps(passage), file=copy)
    return copy.name


def check_text(path: str | None) -> str:
    """Read the text through, so that a fault in it shows before any rank starts. Returns its checksum."""
    checksum, blank = 0, True
    for passage in read_passages(rereadable(path)):
        checksum = zlib.crc32(passage.text.encode(errors="replace"), checksum)
        blank = blank and not passage.text.strip()
    if blank:
        raise ConfigError(f"{path} is empty. Give a file of text.")
    return f"{checksum:08x}"


def _cut_between_words(pieces: Iterable[str]) -> Iterator[str]:
    """The same text, cut only between a word and a space where it can be, as tokenizers do themselves."""
    text = ""
    for piece in filter(None, pieces):
        if len(text) >= _PASSAGE:
            words = re.match(r".*\w(?= )", text, re.DOTALL)
            cut = words.end() if words else len(text)
            yield text[:cut]
            text = text[cut:]
        text += piece
    yield text


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    unfinished: list[str] = []
    for piece in pieces:
        *lines, rest = piece.split("\n")
        for line in lines:
            line, unfinished = "".join([*unfinished, line]), []
            yield line
        unfinished.append(rest)
    yield "".join(unfinished)


def _read_record(line: str, place: str) -> list[Passage]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    fields = {key.lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    if isinstance(fields.get("src"), str) and isinstance(fields.get("tgt"), str):
        return [Passage(fields["src"] + "\n", is_target=False), Passage(fields["tgt"] + "\n\n")]
    if isinstance(fields.get("text"), str):
        return [Passage(fields["text"] + "\n\n")]
    raise ConfigError(
        f'{place}: expected one JSON object a line, with "text" or with "src" and "tgt" strings'
    )


def parse_recipes(text: str) -> dict[str, dict[str, Any]]:
    """`off,fp4:clip=0.97:dge=0` as each variant's flags, by its label.

    `skip` and `overrides` take lists, which run on until a comma is followed by a recipe's name.
    """
    labels: list[str] = []
    for part in filter(None, text.replace(" ", "").split(",")):
        is_recipe = part.partition(":")[0].lower() in RECIPES
        if labels and not is_recipe and re.search(r":(skip=[^:]*$|overrides=)", labels[-1], re.IGNORECASE):
            labels[-1] += f",{part}"
        else:
            labels.append(part)
    if not labels:
        raise ConfigError("--recipes is empty. Give names such as off,fp4.")
    # Layer names keep their case.
    labels = [re.sub(r"(?i)^.*?(:skip=|:overrides=|$)", lambda start: start[0].lower(), x) for x in labels]
    variants = {label: of_recipe_argument(label) for label in labels}
    for variant in variants.values():
        # A switch's other half may come from the config.
        recipe_of({key: value for key, value in variant.items() if not key.startswith("fp4_switch_")})
    return variants


def recipe_of(values: Mapping[str, Any]) -> Recipe:
    """The recipe that these flags select, over those in the environment."""
    return Settings.parse(values).recipe or Recipe.preset("fp4")


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def check_plot_path(path: Path | None, overwrite: bool) -> None:
    if path is not None and path.exists() and (path.is_dir() or not overwrite):
        raise ConfigError(f"{path} exists. Choose another name, or pass --overwrite to replace a file.")
