"""FP8 tensors with a scale for each block of 128 values, and the calls of the optimizer's ops."""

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


class Fp8Blocks(NamedTuple):
    codes: Tensor  # uint8, [blocks, 128], with zeros after the last value
    scales: Tensor  # float32 powers of two, [blocks]; NaN where a block was not finite

    def values(self, shape: list[int]) -> Tensor:
        with exact_ops():
            return portable.block_values(self.codes, self.scales, shape)


def block_count(size: int, multiple: int = 1) -> int:
    """Return the blocks that hold `size` values, rounded up to a `multiple`."""
    return -(-size // (BLOCK * multiple)) * multiple


def zeros(blocks: int) -> Fp8Blocks:
    return Fp8Blocks(paddle.zeros([blocks, BLOCK], "uint8"), paddle.ones([blocks], "float32"))


def run(op: str, inputs: Mapping[str, Tensor | None], **options: Any) -> dict[str, Tensor]:
    """Run one of the optimizer's ops: the native kernel where it can, and else the portable one."""
    given = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    first = next(iter(given.values()))
    ops = ops_for(first)
    # A kernel gets a copy of a strided tensor, so an update of one would be lost.
    kernel_can_run = len(first.shape) <= _MAX_RANK and (op != "adamw" or first.is_contiguous())
    if kernel_can_run and isinstance(ops, NativeRunner):
        # Not through the custom op, whose call takes longer than a small weight's step.
        return NativeRunner.run(ops, op, given, **options)
    with exact_ops():
        outputs: dict[str, Tensor] = getattr(portable, op)(**given, **options)
        return outputs


def pack(values: Tensor | None, addends: Fp8Blocks | None, blocks: int, **options: Any) -> Fp8Blocks:
    """Return `values` plus `addends` as that many `blocks`, rounded stochastically.

    `addends` may be several tensors of that size, end to end.
    """
    codes, scales = addends or (None, None)
    inputs = {"values": values, "addends": codes, "addend_scales": scales}
    return Fp8Blocks(**run("pack_blocks", inputs, blocks=blocks, **options))


def as_inputs(name: str, value: Tensor | Fp8Blocks) -> dict[str, Tensor]:
    """Return a plain or an FP8 tensor as an op's inputs."""
    if isinstance(value, Fp8Blocks):
        return {name: value.codes, f"{name}_scales": value.scales}
    return {name: value}


def squares(gradient: Tensor | Fp8Blocks) -> Tensor:
    """Return the sum of squares of each block."""
    return run("block_squares", as_inputs("gradient", gradient))["out"]
