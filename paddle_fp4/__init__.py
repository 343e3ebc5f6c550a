"""FP4 training and fused tensor-parallel matmuls for PaddlePaddle.

Names are loaded on first use, so that `paddle_fp4.core` works without Paddle and importing has no effects.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from paddle_fp4.core.requirements import require_paddle
from paddle_fp4.version import __version__ as __version__

# Type checkers see real imports and no `__getattr__`, so names have their types and a misspelt one is an
# error. A test holds that the two branches list the same names.
if TYPE_CHECKING:
    from paddle_fp4.comm import CommError as CommError
    from paddle_fp4.comm import all_gather_matmul as all_gather_matmul
    from paddle_fp4.comm import all_to_all as all_to_all
    from paddle_fp4.comm import matmul_all_reduce as matmul_all_reduce
    from paddle_fp4.comm import matmul_reduce_scatter as matmul_reduce_scatter
    from paddle_fp4.core.recipe import Recipe as Recipe
    from paddle_fp4.core.tensor import QuantizedTensor as QuantizedTensor
    from paddle_fp4.exporting import export as export
    from paddle_fp4.integrations.convert import convert as convert
    from paddle_fp4.nn import MLP as MLP
    from paddle_fp4.nn import ColumnParallelLinear as ColumnParallelLinear
    from paddle_fp4.nn import ColumnSequenceParallelLinear as ColumnSequenceParallelLinear
    from paddle_fp4.nn import GroupedLinear as GroupedLinear
    from paddle_fp4.nn import GroupedMLP as GroupedMLP
    from paddle_fp4.nn import Linear as Linear
    from paddle_fp4.nn import RowParallelLinear as RowParallelLinear
    from paddle_fp4.nn import RowSequenceParallelLinear as RowSequenceParallelLinear
    from paddle_fp4.nn import freeze as freeze
    from paddle_fp4.nn.reuse import reuse_weights as reuse_weights
    from paddle_fp4.ops.matmul import matmul as matmul
    from paddle_fp4.ops.state import DelayedScaler as DelayedScaler
    from paddle_fp4.ops.tensors import cast_transpose as cast_transpose
    from paddle_fp4.ops.tensors import dge as dge
    from paddle_fp4.ops.tensors import fake_quantize as fake_quantize
    from paddle_fp4.ops.tensors import quantize as quantize
    from paddle_fp4.optim import AdamW as AdamW
    from paddle_fp4.optim import ClipGradByGlobalNorm as ClipGradByGlobalNorm
    from paddle_fp4.paddle_api.cpu_fleet import enable_cpu_fleet as enable_cpu_fleet
else:
    _NAMES_BY_MODULE = {
        "core.recipe": ("Recipe",),
        "core.tensor": ("QuantizedTensor",),
        "ops.tensors": ("quantize", "fake_quantize", "dge", "cast_transpose"),
        "ops.matmul": ("matmul",),
        "ops.state": ("DelayedScaler",),
        "comm": (
            "all_gather_matmul",
            "matmul_reduce_scatter",
            "matmul_all_reduce",
            "all_to_all",
            "CommError",
        ),
        "nn": (
            "Linear",
            "ColumnParallelLinear",
            "RowParallelLinear",
            "ColumnSequenceParallelLinear",
            "RowSequenceParallelLinear",
            "MLP",
            "GroupedLinear",
            "GroupedMLP",
            "freeze",
        ),
        "nn.reuse": ("reuse_weights",),
        "optim": ("AdamW", "ClipGradByGlobalNorm"),
        "exporting": ("export",),
        "integrations.convert": ("convert",),
        "paddle_api.cpu_fleet": ("enable_cpu_fleet",),
    }
    _MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

    __all__ = ["__version__", *_MODULE_OF]

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'paddle_fp4' has no attribute {name!r}")
        if not _MODULE_OF[name].startswith("core."):
            require_paddle(f"paddle_fp4.{name}")
        globals()[name] = getattr(importlib.import_module(f"paddle_fp4.{_MODULE_OF[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted(__all__)
