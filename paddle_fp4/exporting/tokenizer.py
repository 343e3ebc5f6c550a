"""Brings a model's tokenizer and its settings for generation into the export."""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.exporting.chat import JINJA_FILE

_VOCABULARIES = {
    **{name: name for name in ("tokenizer.json", "tokenizer.model", "vocab.json")},
    "sentencepiece.bpe.model": "tokenizer.model",  # PaddleNLP's name for Llama's
}
_COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
# From a source's file name to the export's.
TOKENIZER_FILES = _VOCABULARIES | {name: name for name in (*_COMPANIONS, JINJA_FILE)}
# PaddleNLP's other keys mean nothing to transformers.
_GENERATION_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _VOCABULARIES)


def copy_tokenizer(source: Path, target: Path) -> None:
    for name, exported in TOKENIZER_FILES.items():
        if (source / name).is_file():
            shutil.copyfile(source / name, target / exported)


def write_byte_tokenizer(target: Path) -> None:
    """The tokenizer of the models that `train` makes: each token is a byte of UTF-8."""
    # ByteLevel writes a printable byte as itself, and the others in order from U+0100.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) >= 256)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    (target / "tokenizer.json").write_text(tokenizer.to_str())
    (target / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def read_generation_config(folders: Iterable[Path]) -> dict[str, Any]:
    paths = (folder / "generation_config.json" for folder in folders)
    return next((files.read_config(path) for path in paths if path.is_file()), {})


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_holds_numbers, value))
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def generation_config(config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The settings as transformers reads them, and warnings."""
    exported = {key: config[key] for key in _GENERATION_KEYS if config.get(key) is not None}
    for key, value in exported.items():
        if key != "stop_strings" and not _holds_numbers(value):
            raise ConfigError(f"the model's generation_config.json has {key}={value!r}. It must be a number.")
    stops = exported.get("eos_token_id")
    if not isinstance(stops, list):
        return exported, []
    # PaddleNLP also takes a list of sequences.
    sequences = [stop if isinstance(stop, list) else [stop] for stop in stops]
    exported["eos_token_id"] = [tokens[0] for tokens in sequences if len(tokens) == 1]
    left = [tokens for tokens in sequences if len(tokens) > 1]
    return exported, [
        f"The stop sequence {each} is left out: transformers stops at one token." for each in left
    ]
