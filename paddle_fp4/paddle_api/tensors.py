"""A tensor's storage: views of it that need no kernel, its size, and its version."""

from __future__ import annotations

import threading
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from paddle_fp4.paddle_api import expect_attributes

expect_attributes(Tensor, "_slice", "_inplace_version", "_is_initialized", "_offset", "_copy_to")
expect_attributes(paddle.base.core.Place, "_equals")

_STRIDES = "FLAGS_use_stride_kernel"
_flag_lock = threading.Lock()

Parameter = EagerParamBase
inplace_version = Tensor._inplace_version
has_data = Tensor._is_initialized
copy_into = Tensor.copy_  # without the wrapper from writes.py, so not for weights


def row_view(x: Tensor, start: int, stop: int) -> Tensor:
    """Return a view of some rows of a dense tensor. It works for any dtype, on any device."""
    return x._slice(start, stop)


def view_as(x: Tensor, dtype: Any) -> Tensor:
    """Return `x.view(dtype)`, even where stride kernels are turned off, as they usually are on Ascend."""
    flags = paddle.base.core.globals()
    with _flag_lock:
        before = flags[_STRIDES]
        flags[_STRIDES] = True
        try:
            return x.view(dtype)
        finally:
            flags[_STRIDES] = before


def on_one_device(x: Tensor, y: Tensor) -> bool:
    # `_equals` takes a third of the time of `==`.
    return bool(x.place._equals(y.place))


def copy_to_place(x: Tensor, place: Any) -> Tensor:
    """Return a copy on that device, outside the graph."""
    return x._copy_to(place, True)


def allocation(x: Tensor) -> int:
    """Return the address of all the memory that `x` is a view of."""
    return int(x.data_ptr() - x._offset())


def storage(x: Tensor) -> tuple[int, int]:
    """Return the address and the bytes of all the memory that `x` is a view of."""
    expect_attributes(Tensor, "_holder_size")  # not at import: Paddle 3.0 lacks it, and can train without it
    return allocation(x), x._holder_size()
