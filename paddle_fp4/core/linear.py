"""The forward and backward steps of every linear layer, on matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from paddle_fp4.core.communicator import Comm
from paddle_fp4.core.formats import FP8_FORMATS
from paddle_fp4.core.gradient import GradientCaster
from paddle_fp4.core.meter import meter
from paddle_fp4.core.operand import Operand, as_operand, codes_are_operand, gemm, token_scales
from paddle_fp4.core.protocols import ITEM_BYTES, Array, Ops
from paddle_fp4.core.quantize import History, Noise, quantize, simulate
from paddle_fp4.core.recipe import Scheme
from paddle_fp4.core.rotation import Unrotated, rotated_operands, transpose_for_rotation
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Expansions, Matrix, QuantizedTensor, message_of
from paddle_fp4.core.tracing.tracer import at_replay
from paddle_fp4.core.weight import Weight, WeightForm, prepare_weight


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


NOTHING = Needs(False, False, False)


class Projection(NamedTuple):
    """One linear's part in a forward."""

    weight: Matrix | Weight
    bias: Array | None
    needs: Needs


class Gradient(NamedTuple):
    """One linear's part in a backward."""

    source: Source
    needs: Needs
    history: History | None = None
    noise: Noise | None = None
    target: Array | None = None  # the weight's gradient is added into it, and not returned


class Grads(NamedTuple):
    input: Array | None
    weight: Array | None
    bias: Array | None  # float32


@dataclass(frozen=True, eq=False)
class Plan:
    """All that is fixed for one kind of layer."""

    ops: Ops
    scheme: Scheme
    dtype: str  # of the output
    layout: Layout = PLAIN
    comm: Comm | None = None
    regather: bool = False  # keep this rank's rows of the input, and gather them again in backward
    salt: int = 0  # of stochastic rounding

    @property
    def ranks(self) -> Comm:
        if self.comm is None:
            raise ValueError(f"The layout {self.layout} needs a communicator.")
        return self.comm

    @property
    def spare_processors(self) -> int:
        return 0 if self.comm is None else self.comm.spare_processors

    def on(self, ops: Ops) -> Plan:
        return replace(self, ops=ops, comm=self.comm and self.comm.using(ops))


@dataclass(frozen=True)
class Saved:
    """What backward needs of forward. A part is None if no wanted gradient needs it."""

    input: Matrix | None
    is_shard: bool  # `input` still has to be gathered
    token_scales: Array | None  # of all rows, so that the gradient's cast need not wait for a gather
    weights: list[Weight]
    input_dtype: str


def partial_dtype(dtype: str) -> str:
    """Return the dtype of a part of a sum. In float16 a part can overflow where the sum does not."""
    return "float32" if dtype == "float16" else dtype


def quantize_input(
    plan: Plan, x: Source, history: History | None, *, agree: Comm | None = None, with_operand: bool = False
) -> tuple[Matrix, Expansions]:
    specs = plan.scheme.input
    if isinstance(x.data, QuantizedTensor):
        return x.data, {}
    if not specs:
        return x.evaluate(plan.ops, dtype=plan.dtype)[0], {}
    x, _ = simulate(plan.ops, x, specs[:-1])
    spec = specs[-1]
    # Joining costs the portable ops time, and keeps FP8 codes from being their own operand.
    joined = agree is not None or (plan.ops.native and spec.format not in FP8_FORMATS)
    operands = [False] if with_operand and not codes_are_operand(spec.format, x.shape[1]) else []
    return quantize(plan.ops, x, spec, history=history, agree=agree, operands=operands, joined=joined)


def forward_shared(
    plan: Plan,
    x: Source,
    projections: Sequence[Projection],
    history: History | None = None,
    *,
    again: bool = False,
) -> tuple[list[Array], Saved]:
    """Return `x @ weight + bias` for each projection, with `x` quantized, gathered and saved once.

    The weights are saved packed, at the price of a short pass each. `again` saves enough to repeat the
    products.
    """
    ops, kept = plan.ops, []
    outputs: list[Array] = []
    keeps_input = again or any(projection.needs.weight for projection in projections)
    gathers = plan.layout.forward == "all_gather_matmul"
    packed, made = quantize_input(
        plan, x, history, agree=plan.ranks if gathers else None, with_operand=not gathers
    )
    whole, left = packed, None if gathers else as_operand(packed, made=made)
    for given, bias, needs in projections:
        forms: list[WeightForm] = ["forward", "packed"] if needs.input or again else ["forward"]
        weight = prepare_weight(ops, plan.scheme, given, plan.dtype, forms)
        kept.append(weight.kept(input=needs.input, weight=needs.weight, output=again))
        if gathers and not outputs:
            _count_gathered(plan, packed)
            keep = keeps_input or len(projections) > 1
            y, whole = plan.ranks.all_gather_matmul(packed, weight.for_output(), plan.dtype, bias, keep)
        else:
            left = left or as_operand(whole)
            operation = "matmul" if gathers else plan.layout.forward
            y = _start(plan, operation, left, weight.for_output(), plan.dtype, bias=bias)()
        outputs.append(y)
    is_shard = gathers and plan.regather
    dtype = x.data.dtype if isinstance(x.data, QuantizedTensor) else ops.dtype(x.data)
    if not keeps_input:
        return outputs, Saved(None, is_shard, None, kept, dtype)
    return outputs, Saved(packed if is_shard else whole, is_shard, token_scales(whole, left), kept, dtype)


def backward_shared(
    plan: Plan, saved: Saved, gradients: Sequence[Gradient], addend: Array | None = None
) -> list[Grads]:
    """Return each projection's gradients. The first has the input's: the sum of all theirs, and `addend`."""
    wants_weights = any(gradient.needs.weight for gradient in gradients)
    whole_input = start_input_gather(plan, saved) if wants_weights else None
    wait: Callable[[], Array | None] = lambda: None  # noqa: E731
    # The products are summed in the GEMMs' epilogues. A collective's addend comes after its sum.
    local = plan.layout.backward == "matmul"
    operands, sums, partial = [], [], addend if local else None
    for index, (gradient, weight) in enumerate(zip(gradients, saved.weights, strict=True)):
        needs, scheme = gradient.needs, plan.scheme
        right = weight.for_input_gradient() if needs.input else None
        scales = right and right.summed_scales, saved.token_scales if needs.weight else None
        caster = GradientCaster(
            plan.ops, scheme.gradient, scheme.hadamard, gradient.history, gradient.noise, *scales
        )
        if plan.layout.backward == "all_gather_matmul" and (needs.input or needs.weight):
            wait, transposed, column_sums = _gather_gradient(plan, caster, gradient, right, saved.input_dtype)
        else:
            left, transposed, column_sums = caster.split(
                gradient.source, straight=needs.input, transposed=needs.weight, sums=needs.bias
            )
            if left and right and index + 1 < len(gradients):
                partial = _start(
                    plan, "matmul", left, right, partial_dtype(saved.input_dtype), addend=partial
                )()
            elif left and right and local:
                wait = _start(plan, "matmul", left, right, saved.input_dtype, addend=partial)
            elif left and right:
                wait = _start(
                    plan, plan.layout.backward, left, right, saved.input_dtype, addend=addend, partial=partial
                )
        operands.append(transposed)
        sums.append(column_sums)

    # These GEMMs run while the input gradient's collective is in flight.
    x = whole_input and _transposed_input(plan, whole_input())
    weights = [
        _weight_gradient(plan, x, transposed, weight, gradient) if x and transposed else None
        for transposed, weight, gradient in zip(operands, saved.weights, gradients, strict=True)
    ]
    return list(map(Grads, [wait(), *[None] * len(gradients)], weights, sums))


def forward(
    plan: Plan, x: Source, weight: Matrix, bias: Array | None, needs: Needs, history: History | None = None
) -> tuple[Array, Saved]:
    """`forward_shared` for one linear."""
    (y,), saved = forward_shared(plan, x, [Projection(weight, bias, needs)], history)
    return y, saved


def backward(
    plan: Plan,
    saved: Saved,
    grad: Source,
    needs: Needs,
    history: History | None = None,
    noise: Noise | None = None,
    addend: Array | None = None,
) -> Grads:
    """`backward_shared` for one linear."""
    return backward_shared(plan, saved, [Gradient(grad, needs, history, noise)], addend)[0]


def start_input_gather(plan: Plan, saved: Saved) -> Callable[[], Matrix]:
    """Return a function that gives all rows of the saved input."""
    if not saved.is_shard:
        return lambda: saved.input
    _count_gathered(plan, saved.input)
    return plan.ranks.all_gather(saved.input)


def _count_gathered(plan: Plan, shard: Matrix) -> None:
    message, ranks = message_of(shard), plan.ranks.size
    row_bytes = message.shape[1] * ITEM_BYTES[plan.ops.dtype(message)]
    at_replay(plan.ops, meter.count_gathered, message.shape[0], ranks * row_bytes, ranks * 2 * shard.shape[1])


def _gather_gradient(
    plan: Plan, caster: GradientCaster, gradient: Gradient, right: Operand | None, dtype: str
) -> tuple[Callable[[], Array | None], Operand | Unrotated | None, Array | None]:
    """Return what gives the input's gradient, the operand for the weight's, and the bias's."""
    shard, sums = caster.pack(gradient.source, plan.ranks, sums=gradient.needs.bias)
    if right is None:
        grad_input, whole = None, plan.ranks.all_gather(shard)()
    else:
        grad_input, whole = plan.ranks.all_gather_matmul(shard, right, dtype, keep=gradient.needs.weight)
    return lambda: grad_input, caster.unpack_transposed(whole) if gradient.needs.weight else None, sums


def _transposed_input(plan: Plan, whole: Matrix) -> Operand | Unrotated:
    if plan.scheme.hadamard:
        return transpose_for_rotation(plan.ops, whole)
    # Only a gradient that is cast takes in the tokens' scales.
    return as_operand(whole, transpose=True, keep_summed=plan.scheme.gradient is not None)


def _weight_gradient(
    plan: Plan, x: Operand | Unrotated, grad: Operand | Unrotated, weight: Weight, gradient: Gradient
) -> Array | None:
    if isinstance(x, Unrotated) and isinstance(grad, Unrotated):
        x, grad = rotated_operands(plan.ops, plan.scheme, x, grad, gradient.noise)
    assert isinstance(x, Operand) and isinstance(grad, Operand)
    target = gradient.target
    how = {"promote": True, "in_place": target is not None, "spare_processors": plan.spare_processors}
    return gemm(plan.ops, x, grad, weight.dtype, None, target, weight.dge, **how)


def _start(
    plan: Plan, operation: str, a: Operand, b: Operand, dtype: str, **terms: Array
) -> Callable[[], Array]:
    if operation != "matmul":
        return getattr(plan.ranks, operation)(a, b, dtype, **terms)
    product = gemm(plan.ops, a, b, dtype, **terms, spare_processors=plan.spare_processors)
    return lambda: product
