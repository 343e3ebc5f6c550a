"""Turns passages into training windows that depend on the seed alone, never on the parallel degree."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import paddle

from paddle_fp4.cli.inputs import Passage
from paddle_fp4.nlp.errors import ConfigError

IGNORED = -100
HELD_OUT_WINDOWS = 64

Encode = Callable[[str], Sequence[int]]


def tokenize(passages: Sequence[Passage], encode: Encode) -> np.ndarray:
    """Two rows: the tokens, and the same with IGNORED wherever a token is not to be predicted."""
    parts = []
    for passage in passages:
        tokens = np.array(list(encode(passage.text)), "int32")
        parts.append(np.stack([tokens, tokens if passage.is_target else np.full_like(tokens, IGNORED)]))
    return np.concatenate(parts, axis=1)


class Windows(paddle.io.Dataset):
    def __init__(self, stream: np.ndarray, starts: np.ndarray, length: int) -> None:
        self._stream, self._starts, self._length = stream, starts, length

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        start = self._starts[index]
        tokens, targets = self._stream[:, start : start + self._length + 1].astype("int64")
        # PaddleNLP's pretraining losses expect the labels already shifted.
        return {"input_ids": tokens[:-1], "labels": targets[1:]}


def split_windows(
    stream: np.ndarray, source: str, length: int, batch: int, steps: int, seed: int
) -> tuple[Windows, Windows]:
    """Random training windows, and whole batches of held-out windows from the text's last tenth."""
    tokens = stream.shape[1]
    if tokens < 2 * (length + 1):
        raise ConfigError(
            f"{source} is too short: it has {tokens} tokens, and max_seq_length={length} needs "
            f"{2 * (length + 1)}. Give more text, or lower max_seq_length."
        )
    boundary = tokens - max(tokens // 10, length + 1)
    # A longer run begins with the same draws, so a resumed run may be extended.
    draws = np.random.default_rng(seed).random(steps * batch)
    training = (draws * (boundary - length)).astype("int64")
    batches = max(1, min(HELD_OUT_WINDOWS, (tokens - boundary) // length) // batch)
    held_out = np.linspace(boundary, tokens - length - 1, batches * batch).astype("int64")
    return Windows(stream, training, length), Windows(stream, held_out, length)
