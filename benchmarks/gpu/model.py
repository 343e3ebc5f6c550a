"""A Llama block in torch, whose linears are bf16, torchao's, or the product's steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from paddle_fp4.core import passes
from paddle_fp4.core.layer import BackwardArgs, ForwardArgs, LayerConfig
from paddle_fp4.core.protocols import Ops
from paddle_fp4.core.quantize import Noise
from paddle_fp4.core.recipe import resolve
from paddle_fp4.core.tracing.pytree import FlatTree

MakeLinear = Callable[[int, int], nn.Module]


def new_history(device: str, *experts: int) -> torch.Tensor:
    return torch.full([*experts, 16], -1, dtype=torch.int32, device=device)


class Passes:
    """The passes that the product's layers replay: a linear's, or with two weights a SwiGLU MLP's.

    With `counts` of tokens, each weight is a stack of experts.
    """

    def __init__(
        self,
        ops: Ops,
        recipe: str,
        weights: int = 1,
        checkpoint_lvl: int = 0,
        save_fp8: bool = False,
        counts: list[int] | None = None,
    ) -> None:
        self.ops, self.counts, self.dtype = ops, counts, "bfloat16"
        self.config = LayerConfig(resolve(recipe)).shared()
        self.scheme = scheme = self.config.recipe.scheme
        self.configs = [self.config]
        if weights == 2:
            self.configs.append(
                self.config.replace(activation="swiglu", checkpoint_lvl=checkpoint_lvl, save_fp8=save_fp8)
            )
        experts = [len(counts)] if counts else []
        delayed = scheme.gradient is not None and scheme.gradient.delayed
        histories = [new_history(ops.device, *experts) if delayed else None for _ in self.configs]
        self.input_histories = self.gradient_histories = histories
        self.seed = (
            torch.ones([*experts, 1], dtype=torch.int64, device=ops.device) if scheme.hadamard else None
        )

    def prepare(self, weight: torch.Tensor, keep: str) -> FlatTree:
        return passes.prepare(self.ops, self.config, weight, self.dtype, keep)

    def forward(
        self, x: torch.Tensor, weights: Sequence[torch.Tensor | FlatTree]
    ) -> tuple[torch.Tensor, FlatTree]:
        linears = [
            ForwardArgs(config, weight, history=history)
            for config, weight, history in zip(self.configs, weights, self.input_histories, strict=True)
        ]
        (y,), saved, self.input_histories = passes.forward(self.ops, x, linears, self.dtype, self.counts)
        return y, saved

    def backward(
        self, saved: FlatTree, grad: torch.Tensor, main_grad: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        """Return the gradients of the input and of each weight."""
        noise = None if self.seed is None else Noise(self.seed)
        last = self.configs[-1]
        linears = [
            BackwardArgs(
                config, grad if config is last else None, history=history, noise=noise, main_grad=main_grad
            )
            for config, history in zip(self.configs, self.gradient_histories, strict=True)
        ]
        result = passes.backward(self.ops, saved, linears, counts=self.counts)
        self.gradient_histories = result.histories
        return [result.grad_input, *result.grad_weights]


class KernelLinear(nn.Module):
    def __init__(self, ops: Ops, recipe: str, width: int, out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, out))
        self.recipe, self.passes = recipe, Passes(ops, recipe)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _Step.run(self.passes, x, self.weight)


class _Step(torch.autograd.Function):
    @classmethod
    def run(cls, passes: Passes, x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        return cls.apply(passes, x.flatten(0, -2), *weights).unflatten(0, x.shape[:-1])

    @staticmethod
    def forward(ctx, passes: Passes, x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        y, (ctx.treedef, tensors) = passes.forward(x, weights)
        ctx.passes = passes
        ctx.save_for_backward(*tensors)
        return y

    @staticmethod
    def backward(ctx, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if ctx.passes.seed is not None:
            ctx.passes.seed.random_()
        return None, *ctx.passes.backward(FlatTree(ctx.treedef, ctx.saved_tensors), grad)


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
    """The product's linears are fused as `convert` fuses them."""

    def __init__(
        self, make: MakeLinear, width: int, hidden: int, heads: int, kv_heads: int, **mlp_options: Any
    ) -> None:
        super().__init__()
        self.heads, self.head_width = [heads, kv_heads, kv_heads], width // heads
        self.qkv, self.out = make(width, sum(self.heads) * self.head_width), make(width, width)
        self.gate_up, self.down = make(width, 2 * hidden), make(hidden, width)
        self.normalize, self.mlp, self.mlp_options = normalize, None, mlp_options
        if isinstance(self.down, KernelLinear):
            self.set_recipe(self.down.recipe)

    def set_recipe(self, recipe: str) -> None:
        ops = self.down.passes.ops
        self.qkv.passes, self.out.passes = Passes(ops, recipe), Passes(ops, recipe)
        self.mlp = Passes(ops, recipe, 2, **self.mlp_options)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.normalize(x)).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(
            *qkv.split(self.heads, 1), is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        if self.mlp:
            return x + _Step.run(self.mlp, self.normalize(x), self.gate_up.weight, self.down.weight)
        gate, up = self.gate_up(self.normalize(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


def normalize(x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:]).bfloat16()


def initialize(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.02)
    return model
