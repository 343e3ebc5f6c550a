"""The forward and backward steps of every linear layer, on matrices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from paddle_fp4.core.gradient import GradientCaster, rotated_operand
from paddle_fp4.core.meter import meter
from paddle_fp4.core.operand import Dge, Operand, as_operand, gemm, summed_scales
from paddle_fp4.core.protocols import Array, Comm, Ops
from paddle_fp4.core.quantize import History, Noise, quantize, simulate
from paddle_fp4.core.recipe import Scheme
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix, QuantizedTensor


class Layout(NamedTuple):
    """The operation that gives the output, and the one that gives the input's gradient."""

    forward: str
    backward: str

    def output_rows(self, shape: list[int], ranks: int) -> list[int]:
        """Return all of the output's shape but its last size. Gathers and scatters are along axis 0."""
        if self.forward not in ("all_gather_matmul", "matmul_reduce_scatter"):
            return shape[:-1]
        if len(shape) < 2:
            raise ValueError(
                f"x has shape {shape}, but {self.forward} needs an axis of rows before the last."
            )
        if self.forward == "all_gather_matmul":
            return [shape[0] * ranks, *shape[1:-1]]
        if shape[0] % ranks:
            raise ValueError(
                f"x has shape {shape}, but {self.forward} splits axis 0 over {ranks} ranks. "
                f"Pad it to a multiple of {ranks}."
            )
        return [shape[0] // ranks, *shape[1:-1]]


PLAIN = Layout("matmul", "matmul")
COLUMN = Layout("matmul", "matmul_all_reduce")
ROW = Layout("matmul_all_reduce", "matmul")
COLUMN_SEQUENCE = Layout("all_gather_matmul", "matmul_reduce_scatter")
ROW_SEQUENCE = Layout("matmul_reduce_scatter", "all_gather_matmul")


class Needs(NamedTuple):
    """Which gradients backward has to give."""

    input: bool = True
    weight: bool = True
    bias: bool = False


class Grads(NamedTuple):
    input: Array | None
    weight: Array | None
    bias: Array | None  # float32


@dataclass(frozen=True)
class Plan:
    """All that is fixed for one call of one layer."""

    ops: Ops
    scheme: Scheme
    dtype: str  # of the output
    layout: Layout = PLAIN
    comm: Comm | None = None
    regather: bool = False  # keep this rank's rows of the input, and gather them again in backward

    @property
    def ranks(self) -> Comm:
        if self.comm is None:
            raise ValueError(f"The layout {self.layout} needs a communicator.")
        return self.comm


@dataclass(frozen=True)
class Saved:
    """What backward needs of forward. A part is None if no wanted gradient needs it."""

    input: Matrix | None
    is_shard: bool  # `input` still has to be gathered
    token_scales: Array | None  # of all rows, so that the gradient's cast need not wait for a gather
    weight: Matrix | None
    dge: Dge | None
    input_dtype: str
    weight_dtype: str


def quantize_input(
    plan: Plan, x: Source, history: History | None, *, agree: Comm | None = None, with_operand: bool = False
) -> tuple[Matrix, Array | None]:
    specs = plan.scheme.input
    if not specs:
        return x.evaluate(plan.ops, dtype=plan.dtype)[0], None
    x, _ = simulate(plan.ops, x, specs[:-1])
    return quantize(plan.ops, x, specs[-1], history=history, agree=agree, with_operand=with_operand)


def quantize_weight(ops: Ops, scheme: Scheme, weight: Matrix, dtype: str) -> tuple[Matrix, Dge | None]:
    """Return the weight as the GEMMs take it, and what DGE needs.

    A frozen weight comes packed, by the first spec of its chain.
    """
    if isinstance(weight, QuantizedTensor):
        for spec in scheme.weight[1:]:
            weight, _ = quantize(ops, Source(weight.dequantize()), spec)
        return weight, None
    if not scheme.weight:
        return Source(weight).evaluate(ops, dtype=dtype)[0], None
    source = Source(Source(weight).evaluate(ops, transpose=scheme.transpose_weight)[0])
    source, steps = simulate(ops, source, scheme.weight[:-1])
    steps.append(quantize(ops, source, scheme.weight[-1])[0])
    dge = Dge(weight, steps[0].scales, by_row=steps[0].granularity == "token") if scheme.dge else None
    return replace(steps[-1], shape=list(weight.shape), transposed=scheme.transpose_weight), dge


def forward(
    plan: Plan,
    x: Source,
    weight: Matrix,
    bias: Array | None,
    needs: Needs,
    history: History | None = None,
) -> tuple[Array, Saved]:
    """Return `x @ weight + bias` under the plan, and what backward needs."""
    ops = plan.ops
    packed_weight, dge = quantize_weight(ops, plan.scheme, weight, plan.dtype)
    right = as_operand(packed_weight, transpose=True)
    gathers = plan.layout.forward == "all_gather_matmul"
    if gathers:
        packed, _ = quantize_input(plan, x, history, agree=plan.ranks)
        meter.count_gathered(ops, packed, plan.ranks.size)
        y, whole = plan.ranks.all_gather_matmul(packed, right, plan.dtype, bias, keep=needs.weight)
    else:
        packed, values = quantize_input(plan, x, history, with_operand=True)
        whole = packed
        y = _start(plan, plan.layout.forward, as_operand(packed, values=values), right, plan.dtype, bias)()
    is_shard = gathers and plan.regather
    return y, Saved(
        input=(packed if is_shard else whole) if needs.weight else None,
        is_shard=is_shard,
        token_scales=summed_scales(whole, transpose=True) if needs.weight else None,
        weight=packed_weight if needs.input else None,
        dge=dge if needs.weight else None,
        input_dtype=ops.dtype(x.data),
        weight_dtype=weight.dtype if isinstance(weight, QuantizedTensor) else ops.dtype(weight),
    )


def backward(
    plan: Plan,
    saved: Saved,
    grad: Source,
    needs: Needs,
    history: History | None = None,
    noise: Noise | None = None,
    addend: Array | None = None,
) -> Grads:
    """Return the wanted gradients. `addend` is added to the input's."""
    ops, scheme = plan.ops, plan.scheme
    whole_input = start_input_gather(plan, saved) if needs.weight else None
    right = as_operand(saved.weight, keep_summed=True) if needs.input else None
    caster = GradientCaster(
        ops,
        scheme.gradient,
        scheme.hadamard,
        history,
        noise,
        right and right.summed_scales,
        saved.token_scales,
    )
    wait = None
    if plan.layout.backward == "all_gather_matmul" and (needs.input or needs.weight):
        shard, sums = caster.pack(grad, plan.ranks, sums=needs.bias)
        if right is None:
            grad_input, whole = None, plan.ranks.all_gather(shard)()
        else:
            grad_input, whole = plan.ranks.all_gather_matmul(
                shard, right, saved.input_dtype, keep=needs.weight
            )
        transposed = caster.unpack_transposed(whole) if needs.weight else None
    else:
        left, transposed, sums = caster.split(
            grad, straight=needs.input, transposed=needs.weight, sums=needs.bias
        )
        grad_input = None
        if left and right:
            wait = _start(plan, plan.layout.backward, left, right, saved.input_dtype, addend=addend)

    # This GEMM runs while the input gradient's collective is in flight.
    grad_weight = None
    if whole_input and transposed:
        if scheme.hadamard:
            x = rotated_operand(ops, whole_input(), scheme.input[-1])
        else:
            x = as_operand(whole_input(), transpose=True, keep_summed=True)
        grad_weight = gemm(ops, x, transposed, saved.weight_dtype, dge=saved.dge)
    return Grads(wait() if wait else grad_input, grad_weight, sums)


def start_input_gather(plan: Plan, saved: Saved) -> Callable[[], Matrix]:
    """Return a function that gives all rows of the saved input."""
    if not saved.is_shard:
        return lambda: saved.input
    meter.count_gathered(plan.ops, saved.input, plan.ranks.size)
    return plan.ranks.all_gather(saved.input)


def _start(
    plan: Plan,
    operation: str,
    a: Operand,
    b: Operand,
    dtype: str,
    bias: Array | None = None,
    addend: Array | None = None,
) -> Callable[[], Array]:
    if operation == "matmul":
        product = gemm(plan.ops, a, b, dtype, bias, addend)
        return lambda: product
    return getattr(plan.ranks, operation)(a, b, dtype, bias, addend)
