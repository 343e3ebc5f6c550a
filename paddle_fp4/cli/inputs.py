"""Reads and checks what the commands are given: training text, lists of recipes and small values."""

from __future__ import annotations

import argparse
import atexit
import functools
import itertools
import json
import logging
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

_PASSAGE_LENGTH = 1 << 16  # in characters. A tokenizer needs hundreds of bytes for each.
_COPY_SUFFIX = ".passages"  # of a pipe's copy, which has one passage per line
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_UNPACKERS = {".gz": "zcat", ".bz2": "bzcat", ".xz": "xzcat", ".zst": "zstdcat", ".zip": "unzip -p"}
_RECORD_START = re.compile(r'\s*\{\s*"')


class Passage(NamedTuple):
    """A piece of the text, short enough to tokenize at once."""

    text: str
    is_target: bool = True  # False for a prompt, which the model reads but does not learn.


def read_passages(path: str | None) -> Iterator[Passage]:
    """Read a text file, or JSON Lines of `{"text"}` or `{"src", "tgt"}`. None reads Python's reference.

    The file is read lazily and long records are cut up, so that a large one takes little memory.
    """
    if path is None:
        from pydoc_data.topics import topics

        # Neighbouring topics repeat each other; held-out text must not also be training text.
        paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
        yield Passage("\n\n".join(paragraphs))
    elif path.endswith(_COPY_SUFFIX):
        yield from (Passage(*json.loads(line)) for line in _lines(files.read_pieces(path)) if line)
    else:
        yield from _parse(path)


def _parse(path: str, is_pipe: bool = False) -> Iterator[Passage]:
    suffix = Path(path).suffix.lower()
    if suffix in _UNPACKERS:
        raise ConfigError(f"{path} is compressed. Unpack it, or give it as <({_UNPACKERS[suffix]} {path}).")
    rest = files.read_pieces(path)
    start = next(rest, "")
    pieces = itertools.chain([start], rest)
    has_records = _RECORD_START.match(start)
    # A pipe's name seldom tells its format.
    is_json = path.lower().endswith(_JSON_SUFFIXES) or (is_pipe and not suffix and has_records)
    if not is_json:
        if has_records:
            logging.getLogger("paddle_fp4").warning(
                f"{path} starts like JSON, but is read as plain text, with its braces and keys. "
                "To read it as records, end its name in .jsonl."
            )
        yield from map(Passage, _cut_between_words(pieces))
        return
    for number, line in enumerate(_lines(pieces), 1):
        if not line.strip():
            continue
        for text, is_target in _read_record(line, f"{path}, line {number}"):
            parts = (text[start : start + _PASSAGE_LENGTH] for start in range(0, len(text), _PASSAGE_LENGTH))
            yield from (Passage(part, is_target) for part in _cut_between_words(parts))


def rereadable(path: str | None) -> str | None:
    """A path at which every rank can read the text. A pipe can be read only once, so it is copied."""
    if path is None or not os.path.exists(path):
        return path
    is_descriptor = os.path.abspath(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/self/"))
    return _copy_of_pipe(path) if is_descriptor or not os.path.isfile(path) else path


@functools.cache
def _copy_of_pipe(path: str) -> str:
    with tempfile.NamedTemporaryFile("w", prefix="paddle-fp4-", suffix=_COPY_SUFFIX, delete=False) as copy:
        atexit.register(Path(copy.name).unlink, missing_ok=True)
        for passage in _parse(path, is_pipe=True):
            print(json.dumps(passage), file=copy)
    return copy.name


def check_text(path: str | None) -> str:
    """Read all of the text, so that a bad line is reported before any rank starts. Returns its checksum."""
    checksum, blank = 0, True
    for passage in read_passages(rereadable(path)):
        checksum = zlib.crc32(passage.text.encode(errors="replace"), checksum)
        blank = blank and not passage.text.strip()
    if blank:
        raise ConfigError(f"{path} is empty. Give a file of text.")
    return f"{checksum:08x}"


def _cut_between_words(pieces: Iterable[str]) -> Iterator[str]:
    """Cut the text into passages between a word and a space, where a tokenizer would also split it."""
    text = ""
    for piece in filter(None, pieces):
        if len(text) >= _PASSAGE_LENGTH:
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
            yield "".join([*unfinished, line])
            unfinished = []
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
        f'{place}: expected one JSON object per line, with "text" or with "src" and "tgt" strings'
    )


def parse_recipes(text: str) -> dict[str, dict[str, Any]]:
    """`off,fp4:clip=0.97:dge=0` as each variant's FP4 keys, by its label.

    `skip` and `overrides` take lists, which continue until a comma is followed by a recipe's name.
    """
    # A space beside punctuation means nothing. Between two names, it stands for a comma.
    compact = re.sub(r"\s+(?=[:=%}\]])|(?<=[:={\[])\s+", "", text)
    labels: list[str] = []
    for part in compact.replace(",", " ").split():
        is_recipe = part.partition(":")[0].lower() in RECIPES
        if labels and not is_recipe and re.search(r":(skip=[^:]*$|overrides=)", labels[-1], re.IGNORECASE):
            labels[-1] += f",{part}"
        else:
            labels.append(part)
    if not labels:
        raise ConfigError("--recipes is empty. Give names such as off,fp4.")
    # Lower the case up to the first list: layer names are case-sensitive.
    labels = [re.sub(r"(?i)^.*?(:skip=|:overrides=|$)", lambda start: start[0].lower(), x) for x in labels]
    variants = {label: of_recipe_argument(label) for label in labels}
    for variant in variants.values():
        # Checked without the switch keys, one of which may be in the config.
        recipe_of({key: value for key, value in variant.items() if not key.startswith("fp4_switch_")})
    return variants


def recipe_of(values: Mapping[str, Any]) -> Recipe:
    """The recipe that these FP4 keys and the environment select. The commands' default is `fp4`."""
    return Settings.parse(values).recipe or Recipe.preset("fp4")


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def check_plot_path(path: Path | None, overwrite: bool) -> None:
    if path is not None and path.exists() and (path.is_dir() or not overwrite):
        raise ConfigError(f"{path} exists. Choose another name, or pass --overwrite to replace a file.")
