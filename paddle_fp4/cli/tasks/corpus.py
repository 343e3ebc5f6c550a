"""Tokenizes the text and cuts it into sequences. They depend on the seed, never on the parallel layout."""

from __future__ import annotations

import math
import tempfile
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from paddle_fp4.cli.inputs import Passage
from paddle_fp4.config.errors import ConfigError

IGNORED = -100  # the label of a token that the model is not to predict
HELD_OUT_WINDOWS = 64

Encode = Callable[[str], Sequence[int]]


def check_length(length: int, limit: int) -> None:
    if length > limit:
        raise ConfigError(f"a sequence of {length} tokens is over this model's limit of {limit}")


class Window(NamedTuple):
    """A stretch of tokens."""

    tokens: np.ndarray
    labels: np.ndarray  # the same, with IGNORED for those that are not targets


@dataclass(frozen=True)
class Corpus:
    """A text's tokens, and which of them are targets, for the model to predict."""

    tokens: np.ndarray
    target_spans: np.ndarray  # [spans, 2]: the start and the end of each run of targets
    prompt_start: tuple[int, ...] = ()  # the special tokens that a server puts before each prompt

    def window(self, start: int, stop: int) -> Window:
        tokens = np.array(self.tokens[start:stop], "int64")
        # A target has an odd number of span edges at or before it.
        edges_before = np.searchsorted(
            self.target_spans.ravel(), start + np.arange(len(tokens)), side="right"
        )
        return Window(tokens, np.where(edges_before % 2, tokens, IGNORED))

    def prompt(self, start: int, length: int) -> Window:
        """A window of up to `length` tokens: those that start a prompt, then the text from `start`."""
        text = self.window(start, start + self.text_length(length))
        special = np.array(self.prompt_start, "int64")
        return Window(
            tokens=np.concatenate([special, text.tokens]),
            labels=np.concatenate([np.full_like(special, IGNORED), text.labels]),
        )

    def text_length(self, length: int) -> int:
        """How many of a prompt's `length` tokens are left for the text."""
        if length <= len(self.prompt_start):
            raise ConfigError(
                f"a sequence of {length} token(s) has no room for text after the tokens that start a prompt."
            )
        return length - len(self.prompt_start)

    def starts(self, first: int, stop: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The ranges, within `first` to `stop`, where a window may start and still predict a target."""
        span_starts, span_ends = self.target_spans.T
        ends = np.clip(span_ends - 1, first, stop)
        previous_ends = np.concatenate([[first], ends[:-1]])
        return np.clip(span_starts - length, previous_ends, ends), ends


def tokenize(
    passages: Iterable[Passage],
    encode: Encode,
    limit: float = math.inf,
    prompt_start: tuple[int, ...] = (),
    vocab_size: float = math.inf,
) -> Corpus:
    """Tokenize until there are `limit` tokens. They go to a memory-mapped file, so any size fits."""
    edges, count, dtype = array("q"), 0, "uint8"
    with tempfile.TemporaryFile() as file:
        for passage in passages:
            tokens = encode(passage.text)
            if isinstance(tokens, bytes):
                file.write(tokens)
            else:
                _check_vocabulary([*prompt_start, *tokens], vocab_size)
                dtype = "uint32"
                file.write(np.array(tokens, dtype).tobytes())
            is_in_span = len(edges) % 2 == 1
            if len(tokens) and passage.is_target != is_in_span:
                edges.append(count)
            count += len(tokens)
            if count >= limit:
                break
        if len(edges) % 2:
            edges.append(count)
        file.flush()
        stream = np.memmap(file, dtype, "r") if count else np.empty(0, dtype)
    return Corpus(stream, np.frombuffer(edges, "int64").reshape(-1, 2), prompt_start)


def _check_vocabulary(tokens: Sequence[int], vocab_size: float) -> None:
    largest = max(tokens, default=0)
    if largest >= vocab_size:
        raise ConfigError(
            f"the tokenizer gives token {largest}, and the model has vocab_size={vocab_size}. "
            "Is it this model's tokenizer?"
        )


@dataclass(frozen=True)
class Windows:
    """A dataset of sequences, each with at least one target."""

    corpus: Corpus
    starts: np.ndarray
    length: int

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        tokens, targets = self.corpus.prompt(self.starts[index], self.length + 1)
        # The window starts at a random place, so its first token can't be predicted.
        targets[len(self.corpus.prompt_start)] = IGNORED
        # PaddleNLP's pretraining losses expect the labels already shifted.
        return {"input_ids": tokens[:-1], "labels": targets[1:]}

    def count_targets(self, first: int, stop: int) -> int:
        return sum(np.count_nonzero(self[index]["labels"] != IGNORED) for index in range(first, stop))


def split_windows(
    corpus: Corpus, source: str, length: int, batch: int, steps: int, seed: int
) -> tuple[Windows, Windows]:
    """Random training windows, and whole batches of held-out windows from the text's last tenth."""
    tokens = len(corpus.tokens)
    if tokens < 2 * (length + 1):
        raise ConfigError(
            f"{source} is too short: it has {tokens} tokens, and max_seq_length={length} needs "
            f"{2 * (length + 1)}. Give more text, or lower max_seq_length."
        )
    boundary = tokens - max(tokens // 10, length + 1)

    def choose(part: str, first: int, stop: int, draw: Callable[[int], np.ndarray]) -> Windows:
        text_tokens = corpus.text_length(length)
        begins, ends = corpus.starts(first, stop - text_tokens, text_tokens)
        totals = np.cumsum(ends - begins)
        if not totals.any():
            raise ConfigError(
                f'the {part} part of {source} has nothing to predict: it is all "src". Give more records.'
            )
        picks = draw(totals[-1]).astype("int64")
        ranges = np.searchsorted(totals, picks, side="right")
        return Windows(corpus, ends[ranges] - (totals[ranges] - picks), length)

    # A longer run begins with the same draws, so a resumed run may be extended.
    draws = np.random.default_rng(seed).random(steps * batch)
    held_out = max(1, min(HELD_OUT_WINDOWS, (tokens - boundary) // length) // batch) * batch
    return (
        choose("training", 0, boundary, lambda count: draws * count),
        choose("held-out", boundary, tokens, lambda count: np.linspace(0, count - 1, held_out)),
    )
