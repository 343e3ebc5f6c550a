"""The steps of a fused MLP: linears, an activation, and a last linear.

The activation is never written out: the neighbouring kernels compute it as they read. Before the last linear
comes one linear or, under SwiGLU, two: the gate and then the up projection. The last linear's config has the
activation and says what is saved for backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from paddle_fp4.core import linear
from paddle_fp4.core.formats import Spec
from paddle_fp4.core.layer import NO_GRADIENTS, BackwardArgs, BackwardResult, ForwardArgs, ForwardResult
from paddle_fp4.core.linear import LinearSaved
from paddle_fp4.core.operand import as_operand, gemm
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.quantize import History, quantize
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix, QuantizedTensor
from paddle_fp4.core.weight import PreparedWeight

ACTIVATIONS = ("gelu", "swiglu")
# The checkpoint level of eval mode: only the caller's own tensors are saved, and a backward starts from them.
RECOMPUTE_ALL = 3
# A scale for each token needs no history and no agreement between ranks.
_SAVED_FP8 = Spec("e4m3", "token")


@dataclass(frozen=True)
class MlpSaved:
    first: LinearSaved
    last: LinearSaved  # its `input` is None if backward recomputes the activation
    hidden: list[Matrix] | None  # the first linears' outputs, unless backward recomputes them
    first_biases: list[Array | None]  # to recompute `hidden`
    last_history: Array | None  # as it was before forward, to quantize the activation the same way again
    dtype: str


@dataclass(frozen=True)
class MlpInputs:
    """What is saved under RECOMPUTE_ALL. Each list has an entry for each linear."""

    x: Matrix
    weights: list[Matrix | PreparedWeight]
    biases: list[Array | None]
    histories: list[Array | None]
    dtype: str


def check_level(level: object, name: str) -> None:
    if level not in (0, 1, 2):
        raise ValueError(f"{name}={level!r} is not known. It may be: 0, 1, 2.")


def activated(activation: str, hidden: Sequence[Array]) -> Source:
    """Return the activation of one matrix, or of SwiGLU's gate and up, for a kernel to compute."""
    if len(hidden) == 1:
        return Source(hidden[0], activation)
    gate, up = hidden
    return Source(gate, activation, up=up)


def through_activation(activation: str, hidden: Sequence[Array], grad: Array) -> list[Source]:
    """Return the gradient of each of `hidden`, given that of their activation."""
    if len(hidden) == 1:
        return [Source(grad, f"{activation}_backward", saved=hidden[0])]
    gate, up = hidden
    return [Source(grad, "gate_backward", saved=gate, up=up), Source(grad, "up_backward", saved=gate)]


def forward(ops: Ops, x: Matrix, linears: Sequence[ForwardArgs], dtype: str) -> ForwardResult:
    """Compute the MLP's output. The last linear needs its input's gradient if any other needs a gradient."""
    config = linears[-1].config
    if config.checkpoint_lvl != RECOMPUTE_ALL:
        return _forward(ops, x, linears, dtype, config.checkpoint_lvl, config.save_fp8)
    result = _forward(ops, x, [args._replace(needs=NO_GRADIENTS) for args in linears], dtype)
    saved = MlpInputs(
        x,
        weights=[args.weight for args in linears],
        biases=[args.bias for args in linears],
        histories=[args.history for args in linears],
        dtype=dtype,
    )
    return result._replace(saved=saved)


def _forward(
    ops: Ops,
    x: Matrix,
    linears: Sequence[ForwardArgs],
    dtype: str,
    checkpoint_lvl: int = 0,
    save_fp8: bool = False,
) -> ForwardResult:
    *firsts, last = linears
    recomputes_activation = checkpoint_lvl >= 1 and last.needs.weight
    needs_hidden = last.needs.input or recomputes_activation
    recomputes_hidden = checkpoint_lvl == 2 and needs_hidden

    hidden = linear.forward(ops, x, firsts, dtype, recomputable=recomputes_hidden)
    output = linear.forward(ops, activated(last.config.activation, hidden.outputs), [last], dtype)

    saved_hidden = None
    if needs_hidden and not recomputes_hidden:
        saved_hidden = [_in_fp8(ops, h) if save_fp8 else h for h in hidden.outputs]
    saved = MlpSaved(
        first=hidden.saved,
        last=replace(output.saved, input=None) if recomputes_activation else output.saved,
        hidden=saved_hidden,
        first_biases=[args.bias for args in firsts] if recomputes_hidden else [],
        last_history=last.history if recomputes_activation else None,
        dtype=dtype,
    )
    return ForwardResult(output.outputs, saved, hidden.histories + output.histories)


def _in_fp8(ops: Ops, hidden: Array) -> QuantizedTensor:
    packed, _ = quantize(ops, Source(hidden), _SAVED_FP8)
    return packed


def backward(
    ops: Ops, saved: MlpSaved | MlpInputs, linears: Sequence[BackwardArgs], grad_residual: Array | None = None
) -> BackwardResult:
    """Compute the MLP's gradients from the last linear's `grad_output`."""
    *firsts, last = linears
    activation = last.config.activation
    if isinstance(saved, MlpInputs):
        saved = _repeat_forward(ops, saved, linears)
    first_saved, last_saved = saved.first, saved.last
    recomputes_activation = last.needs.weight and last_saved.input is None

    hidden = []
    if saved.hidden is not None:
        hidden = [h.dequantize() if isinstance(h, QuantizedTensor) else h for h in saved.hidden]
    elif last.needs.input or recomputes_activation:
        hidden, first_saved = _recompute_hidden(ops, saved, firsts[0])
    if recomputes_activation:
        scheme, history = last.config.recipe.scheme, History.of(saved.last_history)
        packed, _ = linear.quantize_input(ops, scheme, activated(activation, hidden), saved.dtype, history)
        last_saved = replace(last_saved, input=packed)

    last_result = linear.backward(ops, last_saved, [last])
    if last_result.grad_input is None:
        nothing = (None,) * len(firsts)
        first_result = BackwardResult(None, nothing, nothing, tuple(args.history for args in firsts))
    else:
        grads = through_activation(activation, hidden, last_result.grad_input)
        firsts = [args._replace(grad_output=grad) for args, grad in zip(firsts, grads, strict=True)]
        first_result = linear.backward(ops, first_saved, firsts, grad_residual)
    return BackwardResult(
        grad_input=first_result.grad_input,
        grad_weights=first_result.grad_weights + last_result.grad_weights,
        grad_biases=first_result.grad_biases + last_result.grad_biases,
        histories=first_result.histories + last_result.histories,
    )


def _repeat_forward(ops: Ops, inputs: MlpInputs, linears: Sequence[BackwardArgs]) -> MlpSaved:
    arguments = zip(linears, inputs.weights, inputs.biases, inputs.histories, strict=True)
    forward_args = [
        ForwardArgs(args.config, weight, bias, args.needs, history, args.comm)
        for args, weight, bias, history in arguments
    ]
    return _forward(ops, inputs.x, forward_args, inputs.dtype).saved


def _recompute_hidden(ops: Ops, saved: MlpSaved, first: BackwardArgs) -> tuple[list[Array], LinearSaved]:
    """Repeat the first GEMMs. Also return the first linears' saved state, whose input is now gathered."""
    gathered_x = linear.start_input_gather(ops, linear.bind_comm(ops, first), saved.first)()
    x_operand = as_operand(gathered_x)
    hidden = [
        gemm(ops, x_operand, weight.for_output(), saved.dtype, bias)
        for weight, bias in zip(saved.first.weights, saved.first_biases, strict=True)
    ]
    return hidden, replace(saved.first, input=gathered_x, is_shard=False)
