"""Gathers and splits along the last axis, each the other's gradient. Fleet's own don't run on gloo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

from paddle_fp4 import comm
from paddle_fp4.ops.autograd import Step, apply_step
from paddle_fp4.ops.checks import check_float

Move = Callable[[Tensor, Any], Tensor]


def _own_part(x: Tensor, group: Any) -> Tensor:
    width = x.shape[-1] // group.nranks
    return x[..., group.rank * width : (group.rank + 1) * width].contiguous().clone()


class _MoveStep(Step):
    def __init__(self, there: Move, back: Move, group: Any) -> None:
        self.forward = lambda x: ((there(x, group),), None)
        self.backward = lambda _, grad: [back(grad, group)]


def gather_features(x: Tensor, group: Any) -> Tensor:
    return apply_step(_MoveStep(comm.gather_last_axis, _own_part, group), x)[0]


def split_features(x: Tensor, group: Any) -> Tensor:
    check_float("x", x)
    if x.shape[-1] % group.nranks:
        raise ValueError(
            f"x has shape {list(x.shape)}. Its last size must divide among {group.nranks} ranks."
        )
    return apply_step(_MoveStep(_own_part, comm.gather_last_axis, group), x)[0]
