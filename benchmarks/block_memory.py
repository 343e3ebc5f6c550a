"""Count what a bf16 block of Llama-3-8B's proportions saves for backward, on a CPU at a quarter of each size.

Usage: python -m benchmarks.block_memory. It needs torch. The block is that of `benchmarks.gpu.speed block`.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.gpu.model import Bf16Linear, Block, KernelLinear, MakeLinear, initialize, normalize
from benchmarks.gpu.speed import kept_bytes
from benchmarks.tables import print_table
from harness.torch_ops import TorchOps

WIDTH, HIDDEN = 1024, 3584
OPTIONS = {"the default": {}, "`save_fp8`": {"save_fp8": True}, "level 2": {"checkpoint_lvl": 2}}


class FusedNorm(torch.autograd.Function):
    """Saves what a GPU's fused norm does: its input, and a number for each row. It has no backward."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, x.float().square().mean(-1).rsqrt())
        return normalize(x)


def saved_bytes(make: MakeLinear, **options: object) -> int:
    block = initialize(Block(make, WIDTH, HIDDEN, 8, 2, **options)).to(torch.bfloat16)
    block.normalize = FusedNorm.apply
    x = torch.randn([2, WIDTH, WIDTH], dtype=torch.bfloat16, requires_grad=True)
    return kept_bytes(block, partial(block, x))


def rows() -> Iterator[list[str]]:
    stock = saved_bytes(Bf16Linear)
    yield ["bf16", f"{stock / 1e6:.1f}", ""]
    for name, options in OPTIONS.items():
        ours = saved_bytes(partial(KernelLinear, TorchOps("cpu"), "fp4"), **options)
        yield [f"`fp4`, {name}", f"{ours / 1e6:.1f}", f"{ours / stock:.1%}"]


if __name__ == "__main__":
    print_table("What a block saves for backward", ["linears", "MB saved", "over bf16"], rows())
