"""The transforms through which an op reads its input."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import paddle
from paddle import Tensor
from paddle.nn.functional import sigmoid

from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.ops.portable.constants import kept_on_device
from paddle_fp4.ops.portable.numbers import narrow, pad


class Values(NamedTuple):
    values: Tensor  # float32
    dtype: str  # that they were stored in


def read_source(
    x: Tensor, saved: Tensor | None = None, up: Tensor | None = None, transform: str = "none", signs: int = 0
) -> Values:
    dtype, values = dtype_name(x.dtype), x.detach().astype("float32").contiguous()
    if transform == "hadamard":
        values = _hadamard(values, signs)
    elif transform != "none":
        others = [other.astype("float32") for other in (saved, up) if other is not None]
        values = narrow(_ACTIVATIONS[transform](values, *others), dtype).astype("float32")
    return Values(values, dtype)


def _gelu_gate(x: Tensor) -> Tensor:
    return sigmoid(1.59576912 * x * (1 + 0.044715 * x * x))


def _gelu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = _gelu_gate(x)
    return grad * (gate + x * gate * (1 - gate) * 1.59576912 * (1 + 0.134145 * x * x))


def _halves(hidden: Tensor) -> tuple[Tensor, Tensor]:
    half = hidden.shape[1] // 2
    return hidden[:, :half].contiguous(), hidden[:, half:].contiguous()


def _swiglu(x: Tensor, up: Tensor | None = None) -> Tensor:
    x, up = _halves(x) if up is None else (x, up)
    return x * sigmoid(x) * up


def _gate_backward(grad: Tensor, x: Tensor, up: Tensor) -> Tensor:
    gate = sigmoid(x)
    return grad * up * (gate * (1 + x * (1 - gate)))


def _up_backward(grad: Tensor, x: Tensor, _up: Tensor | None = None) -> Tensor:
    return grad * (x * sigmoid(x))


def _swiglu_backward(grad: Tensor, hidden: Tensor) -> Tensor:
    x, up = _halves(hidden)
    return paddle.concat([_gate_backward(grad, x, up), _up_backward(grad, x)], 1)


_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "gelu": lambda x: x * _gelu_gate(x),
    "gelu_backward": _gelu_backward,
    "swiglu": _swiglu,
    "swiglu_backward": _swiglu_backward,
    "gate_backward": _gate_backward,
    "up_backward": _up_backward,
}


@kept_on_device
def _hadamard_factors(signs: int) -> Tensor:
    return paddle.to_tensor([-0.25 if signs >> i & 1 else 0.25 for i in range(16)], "float32")


def _hadamard(values: Tensor, signs: int) -> Tensor:
    """Butterflies in the kernels' order, so that the sums round alike."""
    values = pad(values, 16)
    if 0 in values.shape:
        return values
    blocks = values.reshape([-1, 16]) * _hadamard_factors(signs)
    for span in (1, 2, 4, 8):
        first, second = _halves(blocks.reshape([-1, 2 * span]))
        blocks = paddle.concat([first + second, first - second], 1)
    return blocks.reshape(values.shape)
