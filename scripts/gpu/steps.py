"""Forward and backward steps to time. Each is checked as it is made."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from paddle_fp4.core import linear, mlp
from paddle_fp4.core.protocols import Ops
from paddle_fp4.core.quantize import Noise
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix, QuantizedTensor
from scripts.gpu.harness import Bench, check
from scripts.gpu.model import new_history, torchao_linear

Step = Callable[[], object]
NEEDS = linear.Needs()


def values_of(x: Matrix) -> torch.Tensor:
    return x.expand("values", dtype="float32") if isinstance(x, QuantizedTensor) else x.float()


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

    def product(self, recipe: str, ops: Ops | None = None) -> Step:
        """Checked against exact products of the values that were saved, and those against the originals."""
        plan = linear.Plan(ops or self.bench.ops, Recipe.preset(recipe).scheme, "bfloat16")
        histories = new_history(self.bench.device), new_history(self.bench.device)
        noise = Noise(torch.tensor([1], device=self.bench.device))

        def forward() -> tuple[torch.Tensor, linear.Saved]:
            return linear.forward(plan, Source(self.x), self.weight, None, NEEDS, histories[0])

        def step() -> tuple[torch.Tensor, ...]:
            y, saved = forward()
            return y, *linear.backward(plan, saved, Source(self.grad), NEEDS, histories[1], noise)[:2]

        for _ in histories[0].value:  # until delayed scaling is in its steady state
            step()
        saved = forward()[1]
        check(f"the saved input of {recipe}", values_of(saved.input), self.x, 0.25)
        check(f"the saved weight of {recipe}", values_of(saved.weight), self.weight, 0.25)
        wanted = self._exact(saved.input, saved.weight)
        if dge := saved.dge:
            inputs = {"dge_weight": dge.weight.float(), "dge_scales": dge.scales}
            wanted[2] *= plan.ops.run("dge", inputs, dge_by_row=dge.by_row)["out"]
        gradient_limit = 0.25 if plan.scheme.hadamard else 0.08  # a 4-bit gradient
        return self._checked(recipe, step, wanted, [0.02, gradient_limit, gradient_limit])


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
        layer = linear.Plan(self.bench.ops, Recipe.preset(recipe).scheme, "bfloat16")
        plan, needs = mlp.MlpPlan(layer, layer, "swiglu"), (NEEDS, NEEDS)
        inputs, gradients = (tuple(new_history(self.bench.device) for _ in range(2)) for _ in range(2))

        def step() -> tuple[torch.Tensor, ...]:
            y, saved = mlp.forward(plan, self.x, self.weights, (None, None), needs, inputs)
            first, second = mlp.backward(plan, saved, self.grad, needs, gradients)
            return y, first.input, first.weight, second.weight

        for _ in inputs[0].value:
            step()
        # Against unquantized values, so the limit is the formats' own noise. DGE changes dw on purpose.
        if layer.scheme.dge:
            return self._checked(recipe, step, 0.35, parts=2)
        return self._checked(recipe, step, 0.15)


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

    class Recorder(type(problem.bench.ops)):
        def run(self, op: str, inputs: dict, **options: object) -> dict:
            if recording:
                calls.append(Call(op, dict(inputs), options))
            return super().run(op, inputs, **options)

    recording = False
    step = problem.product(recipe, Recorder(problem.bench.device))
    recording = True
    step()
    return calls
