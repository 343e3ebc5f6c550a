"""State that lives on the device and is saved with a model: amax histories and rounding seeds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import paddle

from paddle_fp4.config.errors import check_choice
from paddle_fp4.core.formats import FP8_FORMATS
from paddle_fp4.core.quantize import History
from paddle_fp4.paddle_api.kernels import assign
from paddle_fp4.paddle_api.layers import ExactBuffers, buffers_of
from paddle_fp4.paddle_api.recompute import same_under_recompute
from paddle_fp4.paddle_api.tensors import copy_into


def _check_count(name: str, value: object, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise ValueError(f"{name}={value!r} is not a whole number from {low} to {high}.")


class AmaxRecord(ExactBuffers):
    """Amaxes that a cast advances. As int32 bits they survive checkpoint code that casts floats."""

    def for_forward(self) -> tuple[paddle.Tensor, bool]:
        """Return a copy of the history, or under `recompute` the first run's, and whether it is that."""
        return same_under_recompute(self, lambda: assign(buffers_of(self)["amax_bits"]))

    def advance(self, history: paddle.Tensor) -> None:
        # In place, since a state dict or a captured graph may hold the buffer.
        copy_into(buffers_of(self)["amax_bits"], history, False)


class RunningAmax(AmaxRecord):
    """An input's largest amax in training, from which an export takes a server's scale."""

    def __init__(self) -> None:
        super().__init__()
        self.keep("amax_bits", paddle.zeros([1], "int32"))

    @property
    def value(self) -> float:
        """Over all experts, if it has one for each. It is 0 until there has been an input."""
        return float(self.amax_bits.numpy().view("float32").max())


class DelayedScaler(AmaxRecord):
    """Takes a tensor's FP8 scale from the largest of its last `history` amaxes, times `2 ** margin`.

    Until the history is full the current amax is used. In eval mode the history stays as it is.
    """

    def __init__(self, format: str, history: int = 16, margin: int = 0) -> None:
        check_choice("format", format, FP8_FORMATS, " for delayed scaling")
        _check_count("history", history, 1, 4096)
        _check_count("margin", margin, 0, 126)
        super().__init__()
        self.format, self.margin = format, margin
        # Newest first, with -1 for an empty slot.
        self.keep("amax_bits", paddle.full([history], -1, "int32"))

    @property
    def amax_history(self) -> list[float]:
        """The amaxes on record, newest first."""
        bits = self.amax_bits.numpy()
        return bits[bits >= 0].view("float32").tolist()

    @contextmanager
    def _advancing(self) -> Iterator[History]:
        """Lend the history to one cast, and keep what the cast makes of it."""
        value, replayed = self.for_forward()
        history = History(value, self.margin)
        yield history
        if self.training and not replayed:
            self.advance(history.value)

    def extra_repr(self) -> str:
        return f"format={self.format}, history={self.amax_bits.shape[0]}, margin={self.margin}"


def draw_seed(start: int | None = None) -> paddle.Tensor:
    # Paddle draws 31 bits at most. The low half is left for counting steps.
    high = paddle.randint(0, 2**31 - 1, [1], "int64") if start is None else paddle.full([1], start, "int64")
    return high * paddle.full([1], 2**32, "int64")


class RoundingSeed(ExactBuffers):
    """Counts backward calls from a random start, so that each gets other random bits."""

    def __init__(self, start: int | None = None) -> None:
        super().__init__()
        self.keep("counter", draw_seed(start))

    def take(self) -> paddle.Tensor:
        seed = self.counter.clone()
        paddle.assign(seed + paddle.ones_like(seed), self.counter)
        return seed
