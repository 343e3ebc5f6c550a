"""The names of `paddlenlp.transformers.mc2_parallel_linear`, on every device.

PaddleNLP's are None without an Ascend card. These run on the backend that the flags select, and quantize
only when an FP4 flag asks for it.
"""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from paddle_fp4.comm.backends import resolve_group
from paddle_fp4.comm.mc2 import why_unavailable
from paddle_fp4.core.layer import COLUMN, COLUMN_SEQUENCE, ROW, ROW_SEQUENCE, Layout
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.settings import Settings
from paddle_fp4.nn.base import layer_config
from paddle_fp4.nn.function import LinearParams, apply_linears
from paddle_fp4.nn.layers import ColumnSequenceParallelLinear, RowSequenceParallelLinear
from paddle_fp4.ops.checks import check_float, check_matrices
from paddle_fp4.ops.state import ScalingState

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
    """Tell whether the linears would run on Ascend's MC2 ops. This module's classes work either way.

    Returns:
        True if `FLAGS_NPU_MC2` is on and those ops are installed.

    Example:
        >>> from paddle_fp4.compat.mc2 import is_mc2_valid
        >>> is_mc2_valid()  # on a CPU
        False
    """
    return Settings.from_env().prefer_mc2 and why_unavailable() is None


def _recipe_or_default(recipe: Recipe | str | None = None) -> Recipe | str:
    return (Settings.from_env().recipe or "off") if recipe is None else recipe


class _CoreLinear:
    """A parallel matmul as a function, with autograd."""

    layout: Layout

    @classmethod
    def apply(cls, x: Tensor, weight: Tensor, group: Any) -> Tensor:
        """Multiply, with the collectives of this class's layout.

        Args:
            x: This rank's input.
            weight: This rank's shard of the weight, `[in, out]`.
            group: The tensor-parallel group.

        Returns:
            This rank's output.

        Example:
            >>> from paddle_fp4.compat.mc2 import MC2ColumnParallelCoreLinear
            >>> MC2ColumnParallelCoreLinear.apply(paddle.randn([8, 32]), paddle.randn([32, 16]), None).ndim
            2
        """
        check_float("weight", weight)
        check_matrices(x, weight, None, names=("x", "weight"))
        recipe = resolve(_recipe_or_default())
        config = layer_config(recipe, cls.layout, resolve_group(group), Settings.from_env())
        # There is no layer to keep an amax history, so FP8 scales come from the current amax.
        params = LinearParams(config, weight, list(weight.shape), state=ScalingState(recipe))
        (y,) = apply_linears([params], x)
        return y


class MC2ColumnParallelCoreLinear(_CoreLinear):
    """`apply` returns `x @ weight`. The input's gradient is summed over the group.

    Example:
        >>> from paddle_fp4.compat.mc2 import MC2ColumnParallelCoreLinear
        >>> x, weight = paddle.randn([8, 32]), paddle.randn([32, 16])
        >>> y = MC2ColumnParallelCoreLinear.apply(x, weight, group=None)
    """

    layout = COLUMN


class MC2RowParallelCoreLinear(_CoreLinear):
    """`apply` returns the sum of `x @ weight` over the group.

    Example:
        >>> from paddle_fp4.compat.mc2 import MC2RowParallelCoreLinear
        >>> x, weight = paddle.randn([8, 32]), paddle.randn([32, 16])
        >>> y = MC2RowParallelCoreLinear.apply(x, weight, group=None)
    """

    layout = ROW


class MC2ColumnSeqParallelCoreLinear(_CoreLinear):
    """`apply` returns `x`, gathered along axis 0, times `weight`.

    Example:
        >>> from paddle_fp4.compat.mc2 import MC2ColumnSeqParallelCoreLinear
        >>> x, weight = paddle.randn([8, 32]), paddle.randn([32, 16])
        >>> y = MC2ColumnSeqParallelCoreLinear.apply(x, weight, group=None)
    """

    layout = COLUMN_SEQUENCE


class MC2RowSeqParallelCoreLinear(_CoreLinear):
    """`apply` returns this rank's part, along axis 0, of the sum of `x @ weight` over the group.

    Example:
        >>> from paddle_fp4.compat.mc2 import MC2RowSeqParallelCoreLinear
        >>> x, weight = paddle.randn([8, 32]), paddle.randn([32, 16])
        >>> y = MC2RowSeqParallelCoreLinear.apply(x, weight, group=None)
    """

    layout = ROW_SEQUENCE


class MC2ColumnSeqParallelLinear(ColumnSequenceParallelLinear):
    """`fp4.ColumnSequenceParallelLinear` under PaddleNLP's name, unquantized unless a recipe asks.

    Args:
        *args: The arguments of `fp4.ColumnSequenceParallelLinear`.
        recipe: A `Recipe` or its name. By default the environment's, or else "off".
        **kwargs: The other arguments, by name.

    Example:
        >>> from paddle_fp4.compat.mc2 import MC2ColumnSeqParallelLinear
        >>> layer = MC2ColumnSeqParallelLinear(32, 16, has_bias=True, gather_output=False)
        >>> y = layer(paddle.randn([8, 2, 32]))
    """

    def __init__(self, *args: Any, recipe: Recipe | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, recipe=_recipe_or_default(recipe), **kwargs)


class MC2RowSeqParallelLinear(RowSequenceParallelLinear):
    """`fp4.RowSequenceParallelLinear` under PaddleNLP's name, unquantized unless a recipe asks.

    Args:
        *args: The arguments of `fp4.RowSequenceParallelLinear`.
        recipe: A `Recipe` or its name. By default the environment's, or else "off".
        **kwargs: The other arguments, by name.

    Example:
        >>> from paddle_fp4.compat.mc2 import MC2RowSeqParallelLinear
        >>> layer = MC2RowSeqParallelLinear(32, 16, has_bias=True, input_is_parallel=True)
        >>> y = layer(paddle.randn([8, 2, 32]))
    """

    def __init__(self, *args: Any, recipe: Recipe | str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, recipe=_recipe_or_default(recipe), **kwargs)
