"""The layers, and the functions that put them into a model."""

from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.frozen import freeze
from paddle_fp4.nn.grouped import GroupedLinear, GroupedMLP
from paddle_fp4.nn.layers import (
    ColumnParallelLinear,
    ColumnSequenceParallelLinear,
    Linear,
    RowParallelLinear,
    RowSequenceParallelLinear,
)
from paddle_fp4.nn.mlp import MLP

__all__ = [
    "MLP",
    "ColumnParallelLinear",
    "ColumnSequenceParallelLinear",
    "GroupedLinear",
    "GroupedMLP",
    "Linear",
    "QuantizedLinear",
    "RowParallelLinear",
    "RowSequenceParallelLinear",
    "freeze",
]
