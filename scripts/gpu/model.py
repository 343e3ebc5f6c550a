"""A Llama block in torch, whose linears are bf16, torchao's, or the product's steps."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from paddle_fp4.core import linear
from paddle_fp4.core.protocols import Ops
from paddle_fp4.core.quantize import History, Noise
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.core.source import Source

MakeLinear = Callable[[int, int], nn.Module]


def new_history(device: str) -> History:
    return History(torch.full([16], -1, dtype=torch.int32, device=device))


class KernelLinear(nn.Module):
    def __init__(self, ops: Ops, recipe: str, width: int, out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, out))
        self.plan = linear.Plan(ops, Recipe.preset(recipe).scheme, "bfloat16")
        self.histories = new_history(ops.device), new_history(ops.device)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _Step.apply(x.flatten(0, -2), self.weight, self).unflatten(0, x.shape[:-1])


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: torch.Tensor, weight: torch.Tensor, layer: KernelLinear) -> torch.Tensor:
        y, ctx.kept = linear.forward(layer.plan, Source(x), weight, None, linear.Needs(), layer.histories[0])
        ctx.layer = layer
        return y

    @staticmethod
    def backward(ctx, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        layer, kept, ctx.kept = ctx.layer, ctx.kept, None
        noise = Noise(torch.randint(1 << 62, [1], device=grad.device))
        grads = linear.backward(layer.plan, kept, Source(grad), linear.Needs(), layer.histories[1], noise)
        return grads.input, grads.weight, None


class Bf16Linear(nn.Module):
    def __init__(self, width: int, out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, out))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self.weight.bfloat16()


def torchao_linear(recipe: str, width: int, out: int) -> nn.Module:
    """Its weight is [out, in]."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    plain = nn.Linear(width, out, bias=False, dtype=torch.bfloat16)
    return convert_to_float8_training(plain, config=Float8LinearConfig.from_recipe_name(recipe))


class Block(nn.Module):
    def __init__(self, make: MakeLinear, width: int, hidden: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.heads, self.head_width = [heads, kv_heads, kv_heads], width // heads
        self.qkv, self.out = make(width, sum(self.heads) * self.head_width), make(width, width)
        self.gate_up, self.down = make(width, 2 * hidden), make(hidden, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(normalize(x)).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(
            *qkv.split(self.heads, 1), is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(normalize(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


def normalize(x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:]).bfloat16()


def initialize(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02)
    return model
