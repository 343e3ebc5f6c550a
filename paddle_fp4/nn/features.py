"""Gathers and splits the last axis across ranks, with gradients. Fleet's own ops don't run on gloo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

from paddle_fp4 import comm
from paddle_fp4.ops.autograd import AutogradCall, apply_call
from paddle_fp4.ops.checks import check_float

_Function = Callable[[Tensor, Any], Tensor]


def _own_columns(x: Tensor, group: Any) -> Tensor:
    width = x.shape[-1] // group.nranks
    return x[..., group.rank * width : (group.rank + 1) * width].contiguous().clone()


class _InversePair(AutogradCall):
    """Runs one function, and its inverse on the gradient."""

    def __init__(self, forward: _Function, backward: _Function, group: Any) -> None:
        self.forward = lambda x: ((forward(x, group),), None)
        self.backward = lambda _, grad: [backward(grad, group)]


def gather_features(x: Tensor, group: Any) -> Tensor:
    """Concatenate the ranks' tensors along the last axis."""
    (gathered,) = apply_call(_InversePair(comm.gather_last_axis, _own_columns, group), x)
    return gathered


def split_features(x: Tensor, group: Any) -> Tensor:
    """Return this rank's equal part of the last axis."""
    check_float("x", x)
    if x.shape[-1] % group.nranks:
        raise ValueError(
            f"x has shape {list(x.shape)}. Its last size must divide among {group.nranks} ranks."
        )
    (own,) = apply_call(_InversePair(_own_columns, comm.gather_last_axis, group), x)
    return own
