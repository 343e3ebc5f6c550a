"""Two linears with an activation between them, which the neighbouring kernels compute as they read."""

from __future__ import annotations

from dataclasses import dataclass, replace

from paddle_fp4.core import linear
from paddle_fp4.core.linear import Grads, Needs, Plan
from paddle_fp4.core.operand import as_operand, gemm
from paddle_fp4.core.protocols import Array
from paddle_fp4.core.quantize import History, Noise
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix

ACTIVATIONS = ("gelu", "swiglu")


@dataclass(frozen=True)
class MlpPlan:
    first: Plan
    second: Plan
    activation: str
    checkpoint_lvl: int = 0  # 1 recomputes the activation, 2 the first GEMM too


@dataclass(frozen=True)
class Saved:
    first: linear.Saved
    second: linear.Saved
    hidden: Array | None  # before the activation
    first_bias: Array | None  # to recompute `hidden`
    history: History | None  # as the second linear found it, to quantize its input the same way again


def forward(
    plan: MlpPlan,
    x: Array,
    weights: tuple[Matrix, Matrix],
    biases: tuple[Array | None, Array | None],
    needs: tuple[Needs, Needs],
    histories: tuple[History | None, History | None] = (None, None),
) -> tuple[Array, Saved]:
    """`needs[1].input` must be set if anything in `needs[0]` is."""
    requantize = plan.checkpoint_lvl >= 1 and needs[1].weight
    uses_hidden = needs[1].input or requantize
    recompute = plan.checkpoint_lvl == 2 and uses_hidden
    first_needs = Needs() if recompute else needs[0]
    hidden, first = linear.forward(plan.first, Source(x), weights[0], biases[0], first_needs, histories[0])
    history = replace(histories[1]) if requantize and histories[1] else None
    activated = Source(hidden, plan.activation)
    y, second = linear.forward(plan.second, activated, weights[1], biases[1], needs[1], histories[1])
    return y, Saved(
        first=first,
        second=replace(second, input=None) if requantize else second,
        hidden=hidden if uses_hidden and not recompute else None,
        first_bias=biases[0] if recompute else None,
        history=history,
    )


def backward(
    plan: MlpPlan,
    saved: Saved,
    grad: Array,
    needs: tuple[Needs, Needs],
    histories: tuple[History | None, History | None] = (None, None),
    noises: tuple[Noise | None, Noise | None] = (None, None),
    addend: Array | None = None,
) -> tuple[Grads, Grads]:
    first, second, hidden = saved.first, saved.second, saved.hidden
    requantize = needs[1].weight and second.input is None
    if hidden is None and (needs[1].input or requantize):
        whole = linear.start_input_gather(plan.first, first)()
        weight = as_operand(first.weight, transpose=True)
        hidden = gemm(plan.first.ops, as_operand(whole), weight, plan.first.dtype, saved.first_bias)
        first = replace(first, input=whole, is_shard=False)
    if requantize:
        history = saved.history and replace(saved.history)
        packed, _ = linear.quantize_input(plan.second, Source(hidden, plan.activation), history)
        second = replace(second, input=packed)

    second_grads = linear.backward(plan.second, second, Source(grad), needs[1], histories[1], noises[1])
    if second_grads.input is None:
        return Grads(None, None, None), second_grads
    through = Source(second_grads.input, f"{plan.activation}_backward", hidden)
    first_grads = linear.backward(plan.first, first, through, needs[0], histories[0], noises[0], addend)
    return first_grads, second_grads._replace(input=None)
