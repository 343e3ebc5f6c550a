"""A tensor's bytes read as another dtype."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.core.tensor import dtype_name
from paddle_fp4.paddle_api.tensors import view_as

_ITEM_BYTES = {"uint8": 1, "int16": 2, "float16": 2, "bfloat16": 2, "int32": 4, "float32": 4, "int64": 8}


def item_bytes(dtype: Any) -> int:
    return _ITEM_BYTES[dtype_name(dtype)]


def reinterpret(x: Tensor, dtype: Any) -> Tensor:
    """Return the same bytes as `dtype`, with the last axis resized to suit. It may share memory with `x`."""
    shape, old, new = list(x.shape), item_bytes(x.dtype), item_bytes(dtype)
    if old != new:
        if not shape or shape[-1] * old % new:
            raise ValueError(
                f"The rows of a {dtype_name(x.dtype)} tensor of shape {shape} are not whole {dtype}s."
            )
        shape[-1] = shape[-1] * old // new
    if 0 in shape:
        return paddle.empty(shape, dtype)
    # Paddle's view of a slice starts at the wrong address, and it misreads the stride of a last axis of 1.
    x = x.contiguous()
    x = x.clone() if x.offset else x
    if old == new:
        return view_as(x, dtype)
    return view_as(x.reshape([-1]), dtype).reshape(shape)
