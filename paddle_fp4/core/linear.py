"""The forward and backward steps of linear layers that read one input, under any recipe and layout.

Linears that run together have the same config. Their input is quantized, gathered and saved once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paddle_fp4.core.communicator import Comm
from paddle_fp4.core.formats import FP8_FORMATS
from paddle_fp4.core.gradient import GradientCaster, GradientOperands
from paddle_fp4.core.layer import BackwardArgs, BackwardResult, ForwardArgs, ForwardResult
from paddle_fp4.core.layer import Layout as Layout  # pickles of earlier releases name it here
from paddle_fp4.core.meter import meter
from paddle_fp4.core.operand import Operand, as_operand, codes_are_operand, gemm, token_scales
from paddle_fp4.core.protocols import ITEM_BYTES, Array, Ops
from paddle_fp4.core.quantize import History, quantize, round_trip
from paddle_fp4.core.recipe import Scheme
from paddle_fp4.core.rotation import Unrotated, rotated_operands, transpose_for_rotation
from paddle_fp4.core.source import Source, as_source
from paddle_fp4.core.tensor import Expansions, Matrix, QuantizedTensor, message_of
from paddle_fp4.core.tracing.tracer import at_replay
from paddle_fp4.core.weight import PreparedWeight, WeightForm, prepare_weight
from paddle_fp4.core.wire import partial_dtype


@dataclass(frozen=True)
class LinearSaved:
    """What backward needs from forward. A field is None if no wanted gradient needs it."""

    input: Matrix | None
    is_shard: bool  # `input` has only this rank's rows, and still has to be gathered
    token_scales: Array | None  # of all ranks' rows, so that the gradient's cast need not wait for a gather
    weights: list[PreparedWeight]
    input_dtype: str


def forward(
    ops: Ops, x: Matrix | Source, linears: Sequence[ForwardArgs], dtype: str, *, recomputable: bool = False
) -> ForwardResult:
    """Compute `x @ weight + bias` in `dtype` for each linear.

    The input and the weights are saved packed. `recomputable` saves enough to compute the outputs again.
    """
    first, source = linears[0], as_source(x)
    config, scheme, comm = first.config, first.config.recipe.scheme, bind_comm(ops, first)
    gather_comm = comm if config.layout.forward == "all_gather_matmul" else None
    saves_input = recomputable or any(args.needs.weight for args in linears)

    history = History.of(first.history)
    local_x, operands = quantize_input(
        ops, scheme, source, dtype, history, gather_comm=gather_comm, with_operand=not gather_comm
    )
    gathered_x = local_x
    x_operand = None if gather_comm else as_operand(local_x, expansions=operands)

    outputs: list[Array] = []
    saved_weights = []
    for args in linears:
        forms: list[WeightForm] = ["forward", "packed"] if args.needs.input or recomputable else ["forward"]
        weight = prepare_weight(ops, scheme, args.weight, dtype, forms)
        saved_weights.append(weight.to_save(args.needs, recomputable))
        if gather_comm and not outputs:
            # The first linear's GEMM overlaps the gather. The others read its result.
            _count_gathered(ops, gather_comm, local_x)
            keep = saves_input or len(linears) > 1
            y, gathered_x = gather_comm.all_gather_matmul(
                local_x, weight.for_output(), dtype, args.bias, keep
            )
        else:
            x_operand = x_operand or as_operand(gathered_x)
            operation = "matmul" if gather_comm else config.layout.forward
            y = _start_product(ops, comm, operation, x_operand, weight.for_output(), dtype, bias=args.bias)()
        outputs.append(y)

    saved_x, saved_scales = None, None
    is_shard = gather_comm is not None and config.regather
    if saves_input:
        saved_x = local_x if is_shard else gathered_x
        saved_scales = token_scales(gathered_x, x_operand)
    input_dtype = source.data.dtype if isinstance(source.data, QuantizedTensor) else ops.dtype(source.data)
    saved = LinearSaved(saved_x, is_shard, saved_scales, saved_weights, input_dtype)
    return ForwardResult(tuple(outputs), saved, histories=(history and history.value,) * len(linears))


def backward(
    ops: Ops, saved: LinearSaved, linears: Sequence[BackwardArgs], grad_residual: Array | None = None
) -> BackwardResult:
    """Compute the linears' gradients. The input's is the sum of all the linears', plus `grad_residual`."""
    first = linears[0]
    scheme, comm = first.config.recipe.scheme, bind_comm(ops, first)
    needs_weights = any(args.needs.weight for args in linears)
    wait_for_x = start_input_gather(ops, comm, saved) if needs_weights else None

    histories = [History.of(args.history) for args in linears]
    wait_for_grad_input, gradients = _start_input_gradient(
        ops, comm, saved, linears, histories, grad_residual
    )

    # These GEMMs run while the input gradient's collective is in flight.
    x_operand = _transposed_input(ops, scheme, wait_for_x()) if wait_for_x else None
    grad_weights = tuple(
        _weight_gradient(ops, comm, x_operand, gradient.for_weight, weight, args)
        for gradient, weight, args in zip(gradients, saved.weights, linears, strict=True)
    )
    return BackwardResult(
        grad_input=wait_for_grad_input(),
        grad_weights=grad_weights,
        grad_biases=tuple(gradient.column_sums for gradient in gradients),
        histories=tuple(history and history.value for history in histories),
    )


def bind_comm(ops: Ops, args: ForwardArgs | BackwardArgs) -> Comm | None:
    """Return the linear's communicator for one forward or backward that runs on `ops`."""
    return None if args.comm is None else args.comm.using(ops)


def quantize_input(
    ops: Ops,
    scheme: Scheme,
    x: Source,
    dtype: str,
    history: History | None = None,
    *,
    gather_comm: Comm | None = None,
    with_operand: bool = False,
) -> tuple[Matrix, Expansions]:
    """Return the quantized input and, `with_operand`, its GEMM operand from the same read.

    With `gather_comm`, the result can be gathered over that communicator's ranks.
    """
    if isinstance(x.data, QuantizedTensor):
        return x.data, {}
    if not scheme.input:
        values, _ = x.evaluate(ops, dtype=dtype)
        return values, {}
    *earlier_specs, spec = scheme.input
    x, _ = round_trip(ops, x, earlier_specs)
    # Joining the buffers costs the portable ops time, and keeps FP8 codes from being their own operand.
    as_records = gather_comm is not None or (ops.native and spec.format not in FP8_FORMATS)
    operands = [False] if with_operand and not codes_are_operand(spec.format, x.shape[1]) else []
    return quantize(
        ops, x, spec, history=history, agree=gather_comm, operands=operands, as_records=as_records
    )


def start_input_gather(ops: Ops, comm: Comm | None, saved: LinearSaved) -> Callable[[], Matrix]:
    """Return a function that gives all ranks' rows of the saved input."""
    if comm is None or not saved.is_shard:
        return lambda: saved.input
    _count_gathered(ops, comm, saved.input)
    return comm.all_gather(saved.input)


def _count_gathered(ops: Ops, comm: Comm, shard: Matrix) -> None:
    message = message_of(shard)
    row_bytes = message.shape[1] * ITEM_BYTES[ops.dtype(message)]
    bf16_row_bytes = shard.shape[1] * ITEM_BYTES["bfloat16"]
    at_replay(ops, meter.count_gathered, message.shape[0], comm.size * row_bytes, comm.size * bf16_row_bytes)


def _start_input_gradient(
    ops: Ops,
    comm: Comm | None,
    saved: LinearSaved,
    linears: Sequence[BackwardArgs],
    histories: Sequence[History | None],
    grad_residual: Array | None,
) -> tuple[Callable[[], Array | None], list[GradientOperands]]:
    """Quantize each output's gradient, and start the sum of their products with the weights.

    Return a function that waits for that sum, and the quantized gradients.
    """
    config, dtype = linears[0].config, saved.input_dtype
    scheme, operation = config.recipe.scheme, config.layout.backward
    # Each GEMM adds the sum so far in its epilogue. The residual's gradient is whole on every rank, so under
    # a collective it is added after the sum over ranks.
    partial_sum = grad_residual if operation == "matmul" else None
    wait: Callable[[], Array | None] = lambda: None  # noqa: E731
    gradients: list[GradientOperands] = []
    for args, weight, history in zip(linears, saved.weights, histories, strict=True):
        needs, grad = args.needs, as_source(args.grad_output)
        weight_operand = weight.for_input_gradient() if needs.input else None
        channel_scales = weight_operand.summed_scales if weight_operand else None
        input_scales = saved.token_scales if needs.weight else None
        caster = GradientCaster(ops, scheme, history, args.noise, channel_scales, input_scales)
        if comm and operation == "all_gather_matmul" and (needs.input or needs.weight):
            wait, gradient = _gather_gradient(comm, caster, args, weight_operand, dtype)
            gradients.append(gradient)
            continue
        gradient = caster.cast(grad, for_input=needs.input, for_weight=needs.weight, sums=needs.bias)
        # Without a trace, holding each linear's `for_input` until the end would raise the peak memory.
        gradients.append(gradient._replace(for_input=None))
        a, b = gradient.for_input, weight_operand
        if a is None or b is None:
            continue
        if len(gradients) < len(linears):
            partial_sum = _start_product(
                ops, comm, "matmul", a, b, partial_dtype(dtype), addend=partial_sum
            )()
        elif operation == "matmul":
            wait = _start_product(ops, comm, "matmul", a, b, dtype, addend=partial_sum)
        else:
            wait = _start_product(
                ops, comm, operation, a, b, dtype, addend=grad_residual, partial=partial_sum
            )
    return wait, gradients


def _gather_gradient(
    comm: Comm, caster: GradientCaster, args: BackwardArgs, weight: Operand | None, dtype: str
) -> tuple[Callable[[], Array | None], GradientOperands]:
    """Gather all ranks' rows of the output's gradient, fused with the GEMM that gives the input's."""
    shard, column_sums = caster.pack(as_source(args.grad_output), comm, sums=args.needs.bias)
    if weight is None:
        grad_input, gathered = None, comm.all_gather(shard, is_gradient=True)()
    else:
        grad_input, gathered = comm.all_gather_matmul(
            shard, weight, dtype, keep=args.needs.weight, is_gradient=True
        )
    for_weight = caster.unpack_for_weight(gathered) if args.needs.weight else None
    return lambda: grad_input, GradientOperands(None, for_weight, column_sums)


def _transposed_input(ops: Ops, scheme: Scheme, x: Matrix) -> Operand | Unrotated:
    if scheme.hadamard:
        return transpose_for_rotation(ops, x)
    # The tokens' scales are multiplied into the gradient, but only if the recipe casts the gradient.
    return as_operand(x, transpose=True, keep_summed=scheme.gradient is not None)


def _weight_gradient(
    ops: Ops,
    comm: Comm | None,
    x: Operand | Unrotated | None,
    grad: Operand | Unrotated | None,
    weight: PreparedWeight,
    args: BackwardArgs,
) -> Array | None:
    if x is None or grad is None:
        return None
    if isinstance(x, Unrotated) and isinstance(grad, Unrotated):
        x, grad = rotated_operands(ops, args.config.recipe.scheme, x, grad, args.noise)
    assert isinstance(x, Operand) and isinstance(grad, Operand)
    return gemm(
        ops,
        x,
        grad,
        weight.dtype,
        addend=args.main_grad,
        dge=weight.dge,
        promote=True,
        in_place=args.main_grad is not None,
        spare_processors=comm.spare_processors(x.rows * grad.rows) if comm else 0,
    )


def _start_product(
    ops: Ops, comm: Comm | None, operation: str, a: Operand, b: Operand, dtype: str, **addends: Array
) -> Callable[[], Array]:
    """Start a GEMM, alone or fused with a collective, and return a function that waits for the result."""
    if operation != "matmul":
        return getattr(comm, operation)(a, b, dtype, **addends)
    spare = comm.spare_processors(b.rows * b.depth) if comm else 0
    product = gemm(ops, a, b, dtype, **addends, spare_processors=spare)
    return lambda: product
