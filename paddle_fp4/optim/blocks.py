"""Tensors kept as e4m3 codes with a scale for each 128 values, and the way to the optimizer's ops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_fp4.core.library import NativeRunner
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.portable import optimizer as portable
from paddle_fp4.ops.portable.optimizer import BLOCK
from paddle_fp4.paddle_api.amp import exact_ops

_MAX_RANK = 4  # of a native op's tensors


class Blocks(NamedTuple):
    codes: Tensor  # uint8, [blocks, 128], with zeros after the last value
    scales: Tensor  # float32 powers of two, [blocks]; NaN where a block was not finite

    def values(self, shape: list[int]) -> Tensor:
        with exact_ops():
            return portable.block_values(*self, shape)


def block_count(size: int, multiple: int = 1) -> int:
    return -(-size // (BLOCK * multiple)) * multiple


def zeros(blocks: int) -> Blocks:
    return Blocks(paddle.zeros([blocks, BLOCK], "uint8"), paddle.ones([blocks], "float32"))


def run(op: str, inputs: Mapping[str, Tensor | None], **options: Any) -> dict[str, Tensor]:
    given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    first = next(iter(given.values()))
    ops = ops_for(first)
    # A kernel gets a copy of a strided tensor, so an update of one would be lost.
    fits = len(first.shape) <= _MAX_RANK and (op != "adamw" or first.is_contiguous())
    if fits and isinstance(ops, NativeRunner):
        # Not through the custom op, whose call takes longer than a small weight's step.
        return NativeRunner.run(ops, op, given, **options)
    with exact_ops():
        outputs: dict[str, Tensor] = getattr(portable, op)(**given, **options)
        return outputs


def pack(values: Tensor | None, addends: Blocks | None, blocks: int, **options: Any) -> Blocks:
    """Return the sum of `values` and of each run of `blocks` addends, rounded stochastically."""
    codes, scales = addends or (None, None)
    inputs = {"values": values, "addends": codes, "addend_scales": scales}
    return Blocks(**run("pack_blocks", inputs, blocks=blocks, **options))


def as_inputs(name: str, value: Tensor | Blocks) -> dict[str, Tensor]:
    if isinstance(value, Blocks):
        return {name: value.codes, f"{name}_scales": value.scales}
    return {name: value}


def squares(gradient: Tensor | Blocks) -> Tensor:
    """Return the sum of squares of each 128 values."""
    return run("block_squares", as_inputs("gradient", gradient))["out"]
