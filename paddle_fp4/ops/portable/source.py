"""The transforms through which an op reads its input."""

from __future__ import annotations

from typing import NamedTuple

import paddle
from paddle import Tensor
from paddle.nn.functional import sigmoid

from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.ops.portable.numbers import pad


class Values(NamedTuple):
    values: Tensor  # float32
    dtype: str  # that they were stored in


def read_source(x: Tensor, saved: Tensor | None = None, transform: str = "none", signs: int = 0) -> Values:
    dtype, values = dtype_name(x.dtype), x.detach().astype("float32").contiguous()
    if transform == "hadamard":
        values = _hadamard(values, signs)
    elif transform != "none":
        hidden = values if saved is None else saved.astype("float32")
        result = (_gelu if transform.startswith("gelu") else _swiglu)(
            hidden, None if saved is None else values
        )
        values = result.astype(dtype).astype("float32")
    return Values(values, dtype)


def _gelu(x: Tensor, grad: Tensor | None) -> Tensor:
    gate = sigmoid(1.59576912 * x * (1 + 0.044715 * x * x))
    if grad is None:
        return x * gate
    return grad * (gate + x * gate * (1 - gate) * 1.59576912 * (1 + 0.134145 * x * x))


def _swiglu(hidden: Tensor, grad: Tensor | None) -> Tensor:
    half = hidden.shape[1] // 2
    x, up = hidden[:, :half].contiguous(), hidden[:, half:].contiguous()
    gate = sigmoid(x)
    if grad is None:
        return x * gate * up
    return paddle.concat([grad * up * (gate * (1 + x * (1 - gate))), grad * (x * gate)], 1)


def _hadamard(values: Tensor, signs: int) -> Tensor:
    """Butterflies in the kernels' order, so that the sums round alike."""
    values = pad(values, 16)
    if 0 in values.shape:
        return values
    factors = paddle.to_tensor(
        [-0.25 if signs >> i & 1 else 0.25 for i in range(16)], "float32", values.place
    )
    blocks = values.reshape([-1, 16]) * factors
    for span in (1, 2, 4, 8):
        first, second = blocks.reshape([-1, 2, span]).unbind(1)
        blocks = paddle.stack([first + second, first - second], 1)
    return blocks.reshape(values.shape)
