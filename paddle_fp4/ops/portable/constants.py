"""Tensors that are made once for each device, so that a step neither fills nor uploads them again.

They are shared: never write into one, or give one out as an op's output.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any

import paddle
from paddle import Tensor


def kept_on_device(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep a function's results, by its positional arguments and the current device."""

    @lru_cache(maxsize=256)
    def kept(_device: str, *arguments: Hashable) -> Tensor:
        return make(*arguments)

    @wraps(make)
    def get(*arguments: Any) -> Tensor:
        return kept(paddle.get_device(), *arguments) if paddle.in_dynamic_mode() else make(*arguments)

    return get


@kept_on_device
def real(value: float) -> Tensor:
    return paddle.full([], value, "float32")


@kept_on_device
def whole(value: int, dtype: str = "int32") -> Tensor:
    return paddle.full([], value, dtype)


def _progression(count: int, step: int, start: int) -> Tensor:
    if count == 0:
        return paddle.zeros([0, 1], "int64")
    return paddle.arange(start, start + count * step, step, dtype="int64").reshape([count, 1])


_kept_progression = kept_on_device(_progression)


def progression(count: int, step: int = 1, start: int = 0) -> Tensor:
    """Return int64 [count, 1]. A long one is made anew: keeping it would cost more than it saves."""
    return (_kept_progression if count <= 1 << 16 else _progression)(count, step, start)
