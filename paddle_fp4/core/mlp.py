"""Two linears with an activation between them, which the neighbouring kernels compute as they read.

Sequences have an item for each linear. Under SwiGLU the first may be two: the gate, then the up projection.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat

from paddle_fp4.core import linear
from paddle_fp4.core.formats import Spec
from paddle_fp4.core.linear import NOTHING, Gradient, Grads, Needs, Plan, Projection
from paddle_fp4.core.operand import as_operand, gemm
from paddle_fp4.core.protocols import Array
from paddle_fp4.core.quantize import History, Noise, quantize
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix, QuantizedTensor
from paddle_fp4.core.weight import Weight

ACTIVATIONS = ("gelu", "swiglu")
# The level of eval mode: only the caller's own tensors are held, and a backward starts again from them.
KEEP_NOTHING = 3
# A scale for each token needs no history and no agreement between ranks.
_SAVED_FP8 = Spec("e4m3", "token")

Histories = Sequence[History | None]


@dataclass(frozen=True)
class MlpPlan:
    first: Plan
    second: Plan
    activation: str
    checkpoint_lvl: int = 0  # 1 recomputes the activation, 2 the first GEMM too
    save_fp8: bool = False  # the first GEMM's output is saved in FP8


@dataclass(frozen=True)
class Saved:
    first: linear.Saved
    second: linear.Saved
    hidden: list[Matrix] | None  # before the activation
    first_biases: list[Array | None]  # to recompute `hidden`
    history: History | None  # as the second linear found it, to quantize its input the same way again


@dataclass(frozen=True)
class Arguments:
    x: Array
    weights: Sequence[Matrix | Weight]
    biases: Sequence[Array | None]
    histories: Histories


def check_level(level: object, name: str) -> None:
    if level not in (0, 1, 2):
        raise ValueError(f"{name}={level!r} is not known. It may be: 0, 1, 2.")


def activated(activation: str, hidden: Sequence[Array]) -> Source:
    return Source(hidden[0], activation, up=hidden[1] if len(hidden) == 2 else None)


def through_activation(activation: str, hidden: Sequence[Array], grad: Array) -> list[Source]:
    """Return the gradient of each of `hidden`."""
    if len(hidden) == 1:
        return [Source(grad, f"{activation}_backward", hidden[0])]
    return [Source(grad, "gate_backward", *hidden), Source(grad, "up_backward", hidden[0])]


def _to_save(plan: MlpPlan, hidden: Array) -> Matrix:
    return quantize(plan.first.ops, Source(hidden), _SAVED_FP8)[0] if plan.save_fp8 else hidden


def forward(
    plan: MlpPlan,
    x: Array,
    weights: Sequence[Matrix | Weight],
    biases: Sequence[Array | None],
    needs: Sequence[Needs],
    histories: Histories = (None, None),
) -> tuple[Array, Saved | Arguments]:
    """`histories` are the two inputs'. The last linear needs its input's gradient if any other needs one."""
    before = [history and replace(history) for history in histories]
    if plan.checkpoint_lvl == KEEP_NOTHING:
        y, _ = forward(replace(plan, checkpoint_lvl=0), x, weights, biases, [NOTHING] * len(needs), histories)
        return y, Arguments(x, weights, biases, before)
    requantize = plan.checkpoint_lvl >= 1 and needs[-1].weight
    uses_hidden = needs[-1].input or requantize
    recompute = plan.checkpoint_lvl == 2 and uses_hidden
    *firsts, last = map(Projection, weights, biases, needs)
    hidden, first = linear.forward_shared(plan.first, Source(x), firsts, histories[0], again=recompute)
    (y,), second = linear.forward_shared(
        plan.second, activated(plan.activation, hidden), [last], histories[1]
    )
    return y, Saved(
        first=first,
        second=replace(second, input=None) if requantize else second,
        hidden=[_to_save(plan, h) for h in hidden] if uses_hidden and not recompute else None,
        first_biases=list(biases[:-1]) if recompute else [],
        history=before[1] if requantize else None,
    )


def backward(
    plan: MlpPlan,
    saved: Saved | Arguments,
    grad: Array,
    needs: Sequence[Needs],
    histories: Histories = (),
    noises: Sequence[Noise | None] = (),
    addend: Array | None = None,
    targets: Sequence[Array | None] = (),
) -> list[Grads]:
    if isinstance(saved, Arguments):
        again = replace(plan, checkpoint_lvl=0, save_fp8=False)
        _, saved = forward(again, saved.x, saved.weights, saved.biases, needs, saved.histories)
        assert isinstance(saved, Saved)
    first, second = saved.first, saved.second
    hidden = saved.hidden and [h.dequantize() if isinstance(h, QuantizedTensor) else h for h in saved.hidden]
    requantize = needs[-1].weight and second.input is None
    if hidden is None and (needs[-1].input or requantize):
        whole = linear.start_input_gather(plan.first, first)()
        x, pairs = as_operand(whole), zip(first.weights, saved.first_biases, strict=True)
        hidden = [
            gemm(plan.first.ops, x, weight.for_output(), plan.first.dtype, bias) for weight, bias in pairs
        ]
        first = replace(first, input=whole, is_shard=False)
    if requantize and hidden:
        packed, _ = linear.quantize_input(plan.second, activated(plan.activation, hidden), saved.history)
        second = replace(second, input=packed)

    *states, last = zip(
        needs, histories or repeat(None), noises or repeat(None), targets or repeat(None), strict=False
    )
    (second_grads,) = linear.backward_shared(plan.second, second, [Gradient(Source(grad), *last)])
    if second_grads.input is None or hidden is None:
        return [*[Grads(None, None, None)] * len(states), second_grads]
    sources = through_activation(plan.activation, hidden, second_grads.input)
    gradients = [Gradient(source, *state) for source, state in zip(sources, states, strict=True)]
    return [*linear.backward_shared(plan.first, first, gradients, addend), second_grads._replace(input=None)]
