"""State that lives on the device and is saved with a model: amax histories and rounding seeds."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import paddle

from paddle_fp4.config.errors import check_choice
from paddle_fp4.core.formats import FP8_FORMATS
from paddle_fp4.core.quantize import History
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.paddle_api.kernels import assign
from paddle_fp4.paddle_api.layers import ExactBuffers, buffers_of, sublayers_of
from paddle_fp4.paddle_api.recompute import same_under_recompute
from paddle_fp4.paddle_api.tensors import copy_into


def _check_count(name: str, value: object, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise ValueError(f"{name}={value!r} is not a whole number from {low} to {high}.")


class AmaxRecord(ExactBuffers):
    """Amaxes that each cast adds to. As int32 bits they survive checkpoint code that casts floats."""

    def for_forward(self) -> tuple[paddle.Tensor, bool]:
        """Return a copy of the history, and whether `recompute` is repeating the forward that made it."""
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
        """The amax, or the largest of the experts'. It is 0 until there has been an input."""
        return float(self.amax_bits.numpy().view("float32").max())


class DelayedScaler(AmaxRecord):
    """Delayed scaling: takes a tensor's FP8 scale from the amaxes of its last casts.

    Until the history is full, the current amax is used. In eval mode the history stays as it is.

    Args:
        format: "e4m3" or "e5m2".
        history: How many amaxes to keep. The largest of them sets the scale.
        margin: The amax is multiplied by `2 ** margin`, which leaves room for larger values.

    Example:
        >>> scaler = fp4.DelayedScaler("e4m3", history=4)
        >>> packed = fp4.quantize(paddle.full([2, 16], 3.0), scaler=scaler)
        >>> scaler.amax_history
        [3.0]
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
        """Give the history to one cast, and afterwards store it with that cast's amax."""
        value, is_recomputed = self.for_forward()
        history = History(value, self.margin)
        yield history
        if self.training and not is_recomputed:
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


class ScalingState(paddle.nn.Layer):
    """What a linear's recipe keeps from step to step. A part that the recipe does not use is None."""

    def __init__(self, recipe: Recipe, replica_name: str | None = None) -> None:
        """Tensor-parallel copies of a layer, whose generators may differ, take their seed from its name."""
        super().__init__()
        inputs, gradient = recipe.scheme.input, recipe.scheme.gradient
        self.input: AmaxRecord | None = None
        if inputs and inputs[-1].delayed:
            self.input = DelayedScaler(inputs[-1].format)
        elif inputs and inputs[-1].records_amax:
            self.input = RunningAmax()
        self.gradient = DelayedScaler(gradient.format) if gradient and gradient.delayed else None
        start = None if replica_name is None else zlib.crc32(replica_name.encode()) // 2
        self.seed = RoundingSeed(start) if gradient and gradient.rounding == "stochastic" else None
        # Paddle finds a sublayer only after the usual lookup has failed, which is slow at every call.
        self.__dict__.update(sublayers_of(self))

    def for_experts(self, count: int) -> ScalingState:
        """Give each buffer a first axis of experts. Each expert counts from a seed of its own."""
        for record in filter(None, (self.input, self.gradient)):
            record.keep("amax_bits", record.amax_bits.tile([count, 1]))
        if self.seed is not None:
            offsets = paddle.to_tensor([[expert << 32] for expert in range(count)], "int64")
            self.seed.keep("counter", self.seed.counter + offsets)
        return self

    def for_gradient(self) -> tuple[paddle.Tensor | None, paddle.Tensor | None]:
        """Return the gradient's amax history and a new seed."""
        history = None if self.gradient is None else buffers_of(self.gradient)["amax_bits"]
        seed = None if self.seed is None else self.seed.take()
        return history, seed
