"""Constant tensors, made once for each device, so that a step neither fills nor uploads them again.

They are shared: never write into one, or give one out as an op's output.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any

import paddle
from paddle import Tensor


def cached_per_device(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Cache a function's results by its positional arguments and the current device."""

    @lru_cache(maxsize=256)
    def cached(_device: str, *arguments: Hashable) -> Tensor:
        return make(*arguments)

    @wraps(make)
    def get(*arguments: Any) -> Tensor:
        return cached(paddle.get_device(), *arguments) if paddle.in_dynamic_mode() else make(*arguments)

    return get


@cached_per_device
def f32(value: float) -> Tensor:
    return paddle.full([], value, "float32")


@cached_per_device
def i32(value: int) -> Tensor:
    return paddle.full([], value, "int32")


@cached_per_device
def i64(value: int) -> Tensor:
    return paddle.full([], value, "int64")


def _arange_column(count: int, step: int, start: int) -> Tensor:
    if count == 0:
        return paddle.zeros([0, 1], "int64")
    return paddle.arange(start, start + count * step, step, dtype="int64").reshape([count, 1])


_cached_arange_column = cached_per_device(_arange_column)


def arange_column(count: int, step: int = 1, start: int = 0) -> Tensor:
    """Return `start + step * i` as int64 [count, 1]. A long one would cost more to cache than it saves."""
    make = _cached_arange_column if count <= 1 << 16 else _arange_column
    return make(count, step, start)
