"""Forward and backward steps to time. Each is checked as it is made."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

from benchmarks.gpu.bench import Bench, check
from benchmarks.gpu.model import Passes, torchao_linear
from paddle_fp4.core import linear
from paddle_fp4.core.layer import BackwardArgs, ForwardArgs, LayerConfig
from paddle_fp4.core.quantize import Noise
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix, QuantizedTensor
from paddle_fp4.core.weight import quantize_weight

Step = Callable[[], object]
HISTORY = 16  # steps until delayed scaling is in its steady state


def values_of(x: Matrix) -> torch.Tensor:
    return x.expand("values", dtype="float32") if isinstance(x, QuantizedTensor) else x.float()


def dge_slopes(layer: Passes, weight: torch.Tensor) -> torch.Tensor:
    _, dge = quantize_weight(layer.ops, layer.scheme, weight, layer.dtype)
    if not dge:
        return torch.ones([1, 1], device=weight.device)
    inputs = {"dge_weight": dge.weight.float(), "dge_scales": dge.scales}
    return layer.ops.run("dge", inputs, dge_by_row=dge.by_row)["out"]


class LinearProblem:
    def __init__(self, bench: Bench, shape: tuple[int, int, int]) -> None:
        tokens, width, out = map(bench.size, shape)
        self.bench = bench
        self.x, self.grad = bench.random(tokens, width), bench.random(tokens, out)
        self.weight = bench.random(width, out) * 0.02

    def _checked(self, name: str, step: Step, wanted: list[torch.Tensor], limits: list[float]) -> Step:
        for part, got, expected, limit in zip(("y", "dx", "dw"), step(), wanted, limits, strict=True):
            check(f"{part} of {name}", got, expected, limit)
        return step

    def _exact(self, x: Matrix, weight: Matrix) -> list[torch.Tensor]:
        x, weight, grad = values_of(x), values_of(weight), self.grad.float()
        return [x @ weight, grad @ weight.T, x.T @ grad]

    def bf16(self) -> Step:
        x, weight, grad = self.x, self.weight.T.contiguous(), self.grad
        wanted = self._exact(x, self.weight)
        return self._checked(
            "bf16", lambda: (x @ weight.T, grad @ weight, (grad.T @ x).T), wanted, [0.01] * 3
        )

    def torchao(self, recipe: str) -> Step:
        layer = torchao_linear(recipe, *self.weight.shape).to(self.bench.device)
        layer.weight.data.copy_(self.weight.T)
        x, compiled = self.x.detach().requires_grad_(), self.bench.compile(layer)

        def step() -> tuple[torch.Tensor, ...]:
            y = compiled(x)
            dx, dw = torch.autograd.grad(y, [x, layer.weight], self.grad)
            return y, dx, dw.T

        return self._checked(f"torchao {recipe}", step, self._exact(self.x, self.weight), [0.08] * 3)

    def bare_gemms(self) -> Step:
        """The ceiling: the library's three FP8 GEMMs, on operands that are ready."""
        x, weight = self.x.to(torch.float8_e4m3fn), self.weight.to(torch.float8_e4m3fn)
        grad = self.grad.to(torch.float8_e5m2)
        pairs = [
            (a.contiguous(), b.contiguous().T) for a, b in [(x, weight.T), (grad, weight), (x.T, grad.T)]
        ]
        one = torch.ones((), device=x.device)

        def step() -> list[torch.Tensor]:
            return [
                torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16, use_fast_accum=index == 0)
                for index, (a, b) in enumerate(pairs)
            ]

        return self._checked("the bare GEMMs", step, self._exact(x, weight), [0.08] * 3)

    def product(self, recipe: str, keep: str | None = None, main_grad: bool = False) -> Step:
        """Checked against exact products of the quantized values, and those against the originals."""
        layer = Passes(self.bench.ops, recipe)
        total = torch.zeros_like(self.weight, dtype=torch.float32) if main_grad else None
        given = layer.prepare(self.weight, keep) if keep else self.weight

        def step() -> tuple[torch.Tensor, ...]:
            y, saved = layer.forward(self.x, [given])
            grad_input, grad_weight = layer.backward(saved, self.grad, total)
            return y, grad_input, total if main_grad else grad_weight

        for _ in range(HISTORY):
            step()
        if main_grad:
            total.zero_()
        x, _ = linear.quantize_input(layer.ops, layer.scheme, Source(self.x), layer.dtype)
        weight, _ = quantize_weight(layer.ops, layer.scheme, self.weight, layer.dtype)
        check(f"the quantized input of {recipe}", values_of(x), self.x, 0.25)
        check(f"the quantized weight of {recipe}", values_of(weight), self.weight, 0.25)
        wanted = self._exact(x, weight)
        wanted[2] *= dge_slopes(layer, self.weight)
        gradient_limit = 0.25 if layer.scheme.hadamard else 0.08  # a 4-bit gradient
        return self._checked(recipe, step, wanted, [0.02, gradient_limit, gradient_limit])

    def preparation(self, recipe: str, keep: str) -> Step:
        """What a reused weight costs once for all its micro-batches."""
        return partial(Passes(self.bench.ops, recipe).prepare, self.weight, keep)


class MlpProblem:
    def __init__(self, bench: Bench, shape: tuple[int, int, int]) -> None:
        tokens, width, hidden = map(bench.size, shape)
        self.bench = bench
        self.x, self.grad = bench.random(tokens, width), bench.random(tokens, width)
        self.weights = bench.random(width, 2 * hidden) / width**0.5, bench.random(hidden, width) / hidden**0.5

    @staticmethod
    def _swiglu_mlp(x: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        gate, up = (x @ first).chunk(2, -1)
        return (functional.silu(gate) * up) @ second

    def _autograd(self, function: Callable, dtype: torch.dtype) -> Step:
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in (self.x, *self.weights)]

        def step() -> tuple[torch.Tensor, ...]:
            y = function(*leaves)
            return y.detach(), *torch.autograd.grad(y, leaves, self.grad.to(dtype))

        return step

    def _checked(self, name: str, step: Step, limit: float, parts: int = 4) -> Step:
        wanted = self._autograd(self._swiglu_mlp, torch.float32)()[:parts]
        for part, got, expected in zip(("y", "dx", "dw1", "dw2"), step(), wanted, strict=False):
            check(f"{part} of the MLP under {name}", got, expected, limit)
        return step

    def bf16(self) -> Step:
        return self._checked(
            "bf16", self._autograd(self.bench.compile(self._swiglu_mlp), torch.bfloat16), 0.02
        )

    def product(self, recipe: str) -> Step:
        mlp = Passes(self.bench.ops, recipe, weights=2)

        def step() -> tuple[torch.Tensor, ...]:
            y, saved = mlp.forward(self.x, self.weights)
            return y, *mlp.backward(saved, self.grad)

        for _ in range(HISTORY):
            step()
        # Against unquantized values, so the limit is the formats' own noise. DGE changes dw on purpose.
        if mlp.scheme.dge:
            return self._checked(recipe, step, 0.35, parts=2)
        return self._checked(recipe, step, 0.35 if mlp.scheme.hadamard else 0.15)


class ExpertsProblem:
    """The busiest expert has 16 times the tokens of the idlest. torch wants each count a multiple of 8."""

    def __init__(self, bench: Bench, experts: int, shape: tuple[int, int, int]) -> None:
        tokens, width, out = map(bench.size, shape)
        shares = torch.arange(1, experts + 1).cumsum(0)
        ends = shares * (tokens // 8) // shares[-1] * 8
        self.bench, self.ends = bench, ends.to(bench.device, torch.int32)
        self.counts = ends.diff(prepend=ends[:1] * 0).tolist()
        self.x, self.grad = bench.random(tokens, width), bench.random(tokens, out)
        self.weight = bench.random(experts, width, out) * 0.02

    def _checked(self, name: str, step: Step, limit: float, slopes: torch.Tensor | float = 1.0) -> Step:
        inputs, grads = (rows.float().split(self.counts) for rows in (self.x, self.grad))
        each = [(x @ w, g @ w.T, x.T @ g) for x, g, w in zip(inputs, grads, self.weight.float(), strict=True)]
        y, dx, dw = zip(*each, strict=True)
        wanted = torch.cat(y), torch.cat(dx), torch.stack(dw) * slopes
        for part, got, expected in zip(("y", "dx", "dw"), step(), wanted, strict=True):
            check(f"{part} of the experts under {name}", got, expected, limit)
        return step

    def bf16(self) -> Step:
        x, grad, weight = self.x, self.grad, self.weight
        pairs = (x, weight), (grad, weight.mT), (x.T, grad)
        return self._checked("bf16", lambda: [torch._grouped_mm(a, b, self.ends) for a, b in pairs], 0.01)

    def product(self, recipe: str, keep: str | None = None) -> Step:
        """Checked against unquantized values, so the limit is the formats' own noise."""
        layer = Passes(self.bench.ops, recipe, counts=self.counts)
        given = layer.prepare(self.weight, keep) if keep else self.weight

        def step() -> tuple[torch.Tensor, ...]:
            y, saved = layer.forward(self.x, [given])
            return y, *layer.backward(saved, self.grad)

        for _ in range(HISTORY):
            step()
        slopes = torch.stack([dge_slopes(layer, weight) for weight in self.weight])
        return self._checked(recipe, step, 0.08 if recipe == "fp8" else 0.3, slopes)

    preparation = LinearProblem.preparation


@dataclass(frozen=True)
class Call:
    op: str
    inputs: dict
    options: dict

    @property
    def label(self) -> str:
        shown = ("granularity", "a_encoding", "b_encoding", "expansion")
        words = [self.options[name] for name in shown if self.options.get(name)]
        words += ["transposed"] * bool(self.options.get("transpose")) + ["DGE"] * (
            "dge_weight" in self.inputs
        )
        return f"{self.op} ({', '.join(words)})" if words else self.op


def record_calls(problem: LinearProblem, recipe: str) -> list[Call]:
    """Return the kernel calls of one step."""
    calls = []

    class Listing(type(problem.bench.ops)):
        def run(self, op: str, inputs: dict, **options: object) -> dict:
            calls.append(Call(op, dict(inputs), options))
            return super().run(op, inputs, **options)

    ops, config = Listing(problem.bench.device), LayerConfig(Recipe.preset(recipe))
    saved = linear.forward(ops, problem.x, [ForwardArgs(config, problem.weight)], "bfloat16").saved
    noise = Noise(torch.tensor([1], device=problem.bench.device))
    linear.backward(ops, saved, [BackwardArgs(config, problem.grad, noise=noise)])
    return calls
