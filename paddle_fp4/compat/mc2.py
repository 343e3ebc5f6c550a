"""The names of `paddlenlp.transformers.mc2_parallel_linear`, on every device.

PaddleNLP's are None without an Ascend card. These run on the backend that the flags select, and quantize
only when an FP4 flag asks for it.
"""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from paddle_fp4.comm.mc2 import why_unavailable
from paddle_fp4.core.linear import COLUMN, COLUMN_SEQUENCE, ROW, ROW_SEQUENCE, Layout
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.core.settings import Settings
from paddle_fp4.nn.function import linear
from paddle_fp4.nn.layers import ColumnSequenceParallelLinear, RowSequenceParallelLinear

__all__ = [
    "MC2ColumnParallelCoreLinear",
    "MC2ColumnSeqParallelCoreLinear",
    "MC2ColumnSeqParallelLinear",
    "MC2RowParallelCoreLinear",
    "MC2RowSeqParallelCoreLinear",
    "MC2RowSeqParallelLinear",
    "is_mc2_valid",
]


def is_mc2_valid() -> bool:
    """Whether FLAGS_NPU_MC2 is on and Ascend's fused ops are there. The classes below work either way."""
    return Settings.from_env().prefer_mc2 and why_unavailable() is None


def _or_flags(recipe: Recipe | str | None = None) -> Recipe | str:
    return (Settings.from_env().recipe or "off") if recipe is None else recipe


class _Core:
    layout: Layout

    @classmethod
    def apply(cls, x: Tensor, weight: Tensor, group: Any) -> Tensor:
        return linear(x, weight, None, _or_flags(), cls.layout, group)


class MC2ColumnParallelCoreLinear(_Core):
    """`x @ weight`. The input's gradient is summed over the group."""

    layout = COLUMN


class MC2RowParallelCoreLinear(_Core):
    """The sum of `x @ weight` over the group."""

    layout = ROW


class MC2ColumnSeqParallelCoreLinear(_Core):
    """`x`, gathered along axis 0, times `weight`."""

    layout = COLUMN_SEQUENCE


class MC2RowSeqParallelCoreLinear(_Core):
    """This rank's part, along axis 0, of the sum of `x @ weight` over the group."""

    layout = ROW_SEQUENCE


class MC2ColumnSeqParallelLinear(ColumnSequenceParallelLinear):
    def __init__(self, *args: Any, recipe: Recipe | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, recipe=_or_flags(recipe), **kwargs)


class MC2RowSeqParallelLinear(RowSequenceParallelLinear):
    def __init__(self, *args: Any, recipe: Recipe | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, recipe=_or_flags(recipe), **kwargs)
