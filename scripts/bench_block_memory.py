"""Count what a bf16 block of Llama-3-8B's proportions keeps for backward, on a CPU at a quarter of each size.

Usage: python -m scripts.bench_block_memory. It needs torch. The block is that of `scripts.bench_gpu block`.
"""

from __future__ import annotations

from functools import partial

import torch

from harness.torch_ops import TorchOps
from scripts.bench_gpu import kept_bytes
from scripts.gpu.model import Bf16Linear, Block, KernelLinear, MakeLinear, initialize, normalize

WIDTH, HIDDEN = 1024, 3584
OPTIONS = {"the default": {}, "`save_fp8`": {"save_fp8": True}, "level 2": {"checkpoint_lvl": 2}}


class FusedNorm(torch.autograd.Function):
    """Saves what a GPU's fused norm does: its input, and a number for each row. It has no backward."""

    @staticmethod
    def forward(ctx, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, x.float().square().mean(-1).rsqrt())
        return normalize(x)


def kept(make: MakeLinear, **options: object) -> int:
    block = initialize(Block(make, WIDTH, HIDDEN, 8, 2, **options)).to(torch.bfloat16)
    block.normalize = FusedNorm.apply
    x = torch.randn([2, WIDTH, WIDTH], dtype=torch.bfloat16, requires_grad=True)
    return kept_bytes(block, partial(block, x))


if __name__ == "__main__":
    stock = kept(Bf16Linear)
    print(f"| linears | MB kept | over bf16 |\n| --- | ---: | ---: |\n| bf16 | {stock / 1e6:.1f} | |")
    for name, options in OPTIONS.items():
        ours = kept(partial(KernelLinear, TorchOps("cpu"), "fp4"), **options)
        print(f"| `fp4`, {name} | {ours / 1e6:.1f} | {ours / stock:.1%} |")
