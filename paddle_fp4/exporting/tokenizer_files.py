"""Translates the tokenizer files of Paddle's libraries into those that transformers reads."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries import PADDLENLP, saver_of
from paddle_fp4.core.writing import json_bytes
from paddle_fp4.integrations.model_files import ModelFiles, read_json
from paddle_fp4.integrations.model_files.kinds import TOKENIZER_CONFIG
from paddle_fp4.integrations.reader.tokenizer import byte_letters

_TOKENIZER_JSON, _TOKENIZER_MODEL = "tokenizer.json", "tokenizer.model"
_GENERIC_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}
TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")

# Llama 3's tiktoken file has neither its rule for splitting text nor its special tokens.
_LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3_NAMED = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
_LLAMA_3_SPECIAL_TOKENS = 256


def byte_tokenizer() -> dict[str, bytes]:
    """The tokenizer of the models that `train` makes: each token is a byte of UTF-8."""
    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in enumerate(byte_letters())}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return {_TOKENIZER_JSON: tokenizer.to_str().encode(), TOKENIZER_CONFIG: json_bytes(_GENERIC_CLASS)}


def translate(found: ModelFiles) -> None:
    """Translate the tokenizer among the files, in place."""
    contents = found.contents
    saved = json.loads(contents.get(TOKENIZER_CONFIG, b"{}"))
    config = saved | _changed_special_tokens(found, saved)
    if not config.get("auto_map"):  # A tokenizer with its own code reads its own files.
        config |= _translate_vocabulary(found, config)
    if saved and config != saved:
        contents[TOKENIZER_CONFIG] = json_bytes(config)


def _changed_special_tokens(found: ModelFiles, config: Mapping[str, Any]) -> dict[str, Any]:
    """PaddleNLP saves a changed end or padding token only in a file that transformers ignores."""
    path = found.sources.get("special_tokens_map.json")
    if path is None:
        return {}
    saver = saver_of(read_json(path.with_name("config.json")))
    if saver is not PADDLENLP and config.get("tokenizer_class") != "Llama3Tokenizer":
        return {}
    roles = {role: _text(token) for role, token in files.read_stored(path).items()}
    return {role: text for role, text in roles.items() if text != _text(config.get(role))}


def _text(token: Any) -> Any:
    if isinstance(token, list):
        return [_text(each) for each in token]
    return token.get("content") if isinstance(token, dict) else token


def _translate_vocabulary(found: ModelFiles, config: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the vocabulary file, and return the keys that the tokenizer's config then needs."""
    contents = found.contents
    if "sentencepiece.bpe.model" in contents:  # PaddleNLP's name for Llama's
        contents[_TOKENIZER_MODEL] = contents.pop("sentencepiece.bpe.model")
        # PaddleNLP starts a word after each special token, which transformers calls legacy.
        return {} if _TOKENIZER_JSON in contents else {"legacy": config.get("legacy", True)}
    has_only_tiktoken = _TOKENIZER_JSON not in contents and TIKTOKEN_LINE.match(
        contents.get(_TOKENIZER_MODEL, b"")
    )
    if config.get("tokenizer_class") == "Llama3Tokenizer":
        if has_only_tiktoken:
            ranks = _read_ranks(contents.pop(_TOKENIZER_MODEL), found.sources[_TOKENIZER_MODEL])
            contents[_TOKENIZER_JSON] = _llama_3_tokenizer(ranks, config).to_str().encode()
        begin, end = _llama_3_special_tokens()[:2]
        return _GENERIC_CLASS | {
            "bos_token": config.get("bos_token") or begin,
            "eos_token": config.get("eos_token") or end,
        }
    if has_only_tiktoken and not config.get("added_tokens_decoder"):
        raise ConfigError(
            f"{found.sources[_TOKENIZER_MODEL]} is a tiktoken file, which has no special tokens. "
            f"Give a folder with the model's {_TOKENIZER_JSON} as --tokenizer."
        )
    return {}


def _read_ranks(data: bytes, source: object) -> dict[str, int]:
    """Each token, in ByteLevel's letters, and its id."""
    letters, ranks = byte_letters(), {}
    for number, line in enumerate(data.splitlines(), 1):
        try:
            if line:
                token, rank = line.split()
                ranks["".join(letters[byte] for byte in base64.b64decode(token))] = int(rank)
        except ValueError:
            raise ConfigError(
                f"{source}, line {number}: not a token and its rank. Is the file whole?"
            ) from None
    return ranks


def _llama_3_special_tokens() -> list[str]:
    reserved = (f"reserved_special_token_{number}" for number in range(_LLAMA_3_SPECIAL_TOKENS))
    return [f"<|{_LLAMA_3_NAMED.get(place) or next(reserved)}|>" for place in range(_LLAMA_3_SPECIAL_TOKENS)]


def _added_tokens(config: Mapping[str, Any]) -> list[str]:
    """The special tokens in the order in which PaddleNLP numbers them, since it saves them without ids."""
    roles = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
    tokens = [*map(config.get, roles), *(config.get("additional_special_tokens") or ())]
    return list(dict.fromkeys(text for text in _text(tokens) if isinstance(text, str)))


def _llama_3_tokenizer(ranks: dict[str, int], config: Mapping[str, Any]) -> Tokenizer:
    """A fast tokenizer that gives the same ids as PaddleNLP's `Llama3Tokenizer`."""
    # tiktoken joins any two neighbours that make a token, the lowest ranked first.
    merges = []
    for token in sorted(ranks, key=ranks.__getitem__):
        halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        merges += [(left, right) for left, right in halves if left in ranks and right in ranks]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(_LLAMA_3_WORDS), "isolated")
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    tokenizer.decoder = decoders.ByteLevel()

    special = _llama_3_special_tokens()
    special += [token for token in _added_tokens(config) if token not in special]
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    begin, end = special[:2]
    template = [begin, "$A"] if config.get("add_bos_token", True) else ["$A"]
    if config.get("add_eos_token"):
        template.append(end)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=template,
        pair=template + [piece.replace("$A", "$B") for piece in template],
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in (begin, end)],
    )
    return tokenizer
