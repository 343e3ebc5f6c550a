"""Refuses a tokenizer whose vocabulary is too large for the model that it is exported with."""

from __future__ import annotations

import contextlib

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.exporting.tokenizer_files import TIKTOKEN_LINE
from paddle_fp4.integrations.model_files import ModelFiles

# Some released models have special tokens past their embedding, which ordinary text never yields. Most list
# them apart from the vocabulary, where they are not counted, but some put a few into it.
_SPARE_TOKENS = 64


def check_fits(found: ModelFiles, vocab_size: int) -> None:
    """Raise if the tokenizer would turn ordinary text into tokens that the model has no embedding for."""
    # In the order in which transformers prefers them.
    names = ["tokenizer.json", "tokenizer.model", "sentencepiece.bpe.model", "vocab.json"]
    names += [name for name in found.sources if name.endswith(".tiktoken")]
    name = next((name for name in names if name in found.sources), None)
    if name is not None and (size := _count_tokens(found, name)) > vocab_size + _SPARE_TOKENS:
        raise ConfigError(
            f"{found.sources[name]} has {size:,} tokens, and the model has vocab_size={vocab_size}, so it is "
            "another model's tokenizer. Give the one that this model was trained with as --tokenizer."
        )


def _count_tokens(found: ModelFiles, name: str) -> int:
    """The tokens in a vocabulary file, without the added ones. It is 0 where the form is not known."""
    if name.endswith(".json"):
        stored = files.read_stored(found.sources[name])
        if name == "vocab.json":
            return len(stored)
        model = stored.get("model")
        return len(model.get("vocab") or ()) if isinstance(model, dict) else 0
    data = found.contents[name]
    if TIKTOKEN_LINE.match(data):
        return len(data.splitlines())
    # A tokenizer with its own code may keep anything under this name, and needs no sentencepiece.
    with contextlib.suppress(ImportError, RuntimeError):
        import sentencepiece

        return int(sentencepiece.SentencePieceProcessor(model_proto=data).get_piece_size())
    return 0
