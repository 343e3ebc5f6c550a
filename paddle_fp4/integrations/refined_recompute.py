"""The linears that `refined_recompute` runs once: their output is kept, and so is what they save."""

from __future__ import annotations

import sys
from typing import Any

from paddle import Tensor

from paddle_fp4 import nn


class _NotRecomputed(nn.QuantizedLinear):
    """`convert` mixes one of these into the library's class, whose module defines `no_recompute`."""

    def forward(self, x: Tensor) -> Any:
        modules = (sys.modules[cls.__module__] for cls in type(self).__mro__)
        library = next(module for module in modules if hasattr(module, "no_recompute"))
        # Given `x` as an argument, the library would expect it to be saved, and only its codes are.
        return library.no_recompute(lambda: self.project(x))


class Column(_NotRecomputed, nn.ColumnParallelLinear): ...


class Row(_NotRecomputed, nn.RowParallelLinear): ...


class ColumnSequence(_NotRecomputed, nn.ColumnSequenceParallelLinear): ...


class RowSequence(_NotRecomputed, nn.RowSequenceParallelLinear): ...
