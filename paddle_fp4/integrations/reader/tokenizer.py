"""Loads a model's tokenizer as a server would use it, and checks that two models have the same one."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries.rows import Library
from paddle_fp4.integrations import model_files

BYTE_VOCABULARY = 256
_SAMPLE = (
    "The quick brown Fox doesn't jump over 1234567 lazy dogs, and thereafter it returns information.\n"
    "def main(args): return [x ** 2 for x in range(10)]\n训练一个模型 привет"
)
_SPARE_TOKEN = re.compile("reserved|unused|placeholder", re.IGNORECASE)  # Later releases rename these.


class Tokenizer(NamedTuple):
    encode: Callable[[str], Sequence[int]]  # adds no special tokens
    prompt_start: tuple[int, ...]  # the special tokens that a server puts before each prompt
    vocabulary: Callable[[], Mapping[Any, int]]


BYTES = Tokenizer(
    lambda text: text.encode(errors="replace"), (), lambda: {bytes([byte]): byte for byte in range(256)}
)


def find(folders: Iterable[Path], library: Library, vocab_size: int | None) -> Tokenizer | None:
    """The tokenizer in the first folder that has one. With none, a model of 256 tokens reads bytes."""
    for folder in folders:
        if (folder / "tokenizer.json").is_file():
            return _from_json(folder / "tokenizer.json")
        if model_files.has_tokenizer(folder):
            return _from_library(folder, library)
    return BYTES if vocab_size == BYTE_VOCABULARY else None


def require(folders: Sequence[Path], library: Library, vocab_size: int) -> Tokenizer:
    if tokenizer := find(folders, library, vocab_size):
        return tokenizer
    raise ConfigError(
        f"{folders[0]} has no tokenizer: expected tokenizer.json, tokenizer.model or vocab.json"
    )


def _from_json(path: Path) -> Tokenizer:
    text = files.read_text(path)
    try:
        fast = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # It raises no narrower class.
        raise ConfigError(f"cannot read {path}: {error}. Is the file whole?") from None
    # The file keeps the truncation and padding of its last use, and the BPE dropout of its training.
    fast.no_truncation()
    fast.no_padding()
    if isinstance(fast.model, tokenizers.models.BPE):
        fast.model.dropout = None
    return _from_encoder(
        lambda text, special: fast.encode(text, add_special_tokens=special).ids, fast.get_vocab
    )


def _from_library(folder: Path, library: Library) -> Tokenizer:
    auto = importlib.import_module(f"{library.package}.transformers").AutoTokenizer
    try:
        return of_library(auto.from_pretrained(str(folder), trust_remote_code=False))
    except Exception as error:  # Each class fails in its own way.
        raise ConfigError(f"{library.title} cannot read the tokenizer in {folder}: {error}") from None


def of_library(tokenizer: Any) -> Tokenizer:
    """Wrap a tokenizer of PaddleNLP, PaddleFormers or transformers."""
    return _from_encoder(
        lambda text, special: tokenizer(text, add_special_tokens=special)["input_ids"], tokenizer.get_vocab
    )


def _from_encoder(encode: Callable[[str, bool], list[int]], vocabulary: Callable[[], Any]) -> Tokenizer:
    """`encode` takes a text and whether to add special tokens. The difference shows how a prompt starts."""
    plain, with_special = encode(_SAMPLE, False), encode(_SAMPLE, True)
    starts = (i for i in range(len(with_special)) if with_special[i : i + len(plain)] == plain)
    prompt_start = tuple(with_special[: next(starts, 0)])
    return Tokenizer(lambda text: encode(text, False), prompt_start, vocabulary)


def byte_letters() -> list[str]:
    """How a byte-level BPE writes each byte: a printable one as itself, and the others from U+0100 on."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) >= 256)
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]


def _tokens_by_id(tokenizer: Tokenizer) -> dict[int, str]:
    letters, tokens = byte_letters(), {}
    for token, number in tokenizer.vocabulary().items():
        text = "".join(letters[byte] for byte in token) if isinstance(token, bytes) else str(token)
        if not (text.startswith(("<", "[")) and _SPARE_TOKEN.search(text)):
            tokens[number] = text
    return tokens


def check_same(ours: Tokenizer, theirs: Tokenizer, other_model: str) -> None:
    """Raise if two tokenizers differ. Either may have added tokens at ids that the other does not use."""
    our_tokens, their_tokens = _tokens_by_id(ours), _tokens_by_id(theirs)
    rule = "Its predictions can be compared only under the same tokenizer."
    for number in sorted(our_tokens.keys() & their_tokens.keys()):
        if our_tokens[number] != their_tokens[number]:
            raise ConfigError(
                f"{other_model} has another tokenizer: its token {number} is {their_tokens[number]!r}, "
                f"and the model's is {our_tokens[number]!r}. {rule}"
            )
    if list(ours.encode(_SAMPLE)) != list(theirs.encode(_SAMPLE)):
        raise ConfigError(
            f"{other_model} has another tokenizer: it splits the same text into other tokens. {rule}"
        )
