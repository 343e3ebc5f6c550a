"""Quantization of a source, alone or through a recipe's chain of specs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from paddle_fp4.core.communicator import Comm
from paddle_fp4.core.formats import Spec
from paddle_fp4.core.operand import Operand, as_operand, quantizer_operands, quantizer_options
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import BUFFERS, Expansions, QuantizedTensor


@dataclass
class History:
    """Past amaxes, or a running one, as int32 bits. A cast replaces `value`; it never writes into it."""

    value: Array
    margin: int = 0


@dataclass(frozen=True)
class Noise:
    """Selects stochastic rounding's random bits. `seed` is int64 [1], on the device."""

    seed: Array
    salt: int = 0


def quantize(
    ops: Ops,
    source: Source,
    spec: Spec,
    *,
    history: History | None = None,
    noise: Noise | None = None,
    agree: Comm | None = None,
    operands: Collection[bool] = (),
    codes: bool = True,
    joined: bool = False,
) -> tuple[QuantizedTensor, Expansions]:
    """Return the packed matrix, and from the same pass its `operands`: False is the straight one, True the
    transposed. Without `codes`, those are all that can be had from it.

    If `joined`, all that belongs to its rows lies in one buffer. The ranks of `agree` end with the same
    tensor-wide scale. Both are needed for the rows to be gathered.
    """
    history = history if spec.has_history else None
    below, above = spec.clamp_counts(*source.shape)
    joined = joined and spec.granularity in ("token", "block")
    out = source.run(
        ops,
        "quantize",
        {
            "amax": agreed_amax(ops, source, spec, agree),
            "history": history and history.value,
            "seed": noise.seed if noise and spec.rounding == "stochastic" else None,
        },
        format=spec.format,
        granularity=spec.granularity,
        scaling=spec.scaling,
        rounding=spec.rounding,
        below=below,
        above=above,
        compensate=spec.compensate,
        margin=history and history.margin,
        corrects=not spec.saturates,
        salt=noise and noise.salt,
        joined=joined,
        **quantizer_options(ops, spec, operands, codes),
    )
    if history:
        history.value = out["next_history"]
    buffers = {name: out[name] for name in BUFFERS if name in out}
    capacity = below + above if spec.compensate else 0
    packed = QuantizedTensor(
        spec.format, spec.granularity, source.shape, ops.dtype(source.data), buffers, ops, capacity=capacity
    )
    return packed, quantizer_operands(out)


def quantized_operand(ops: Ops, source: Source, spec: Spec, noise: Noise | None = None) -> Operand:
    """Quantize a matrix that one GEMM will read, and nothing else."""
    packed, made = quantize(ops, source, spec, noise=noise, operands=[False], codes=False)
    return as_operand(packed, made=made)


def cast_transpose(
    ops: Ops,
    source: Source,
    spec: Spec,
    history: History | None,
    inputs: Mapping[str, Array | None] | None = None,
    **wanted: bool,
) -> dict[str, Array]:
    """Run the op of this name, and advance the history."""
    inputs = {**(inputs or {}), "history": history and history.value}
    # A sample only stands in for an amax that is not known.
    scaling = "pow2" if spec.scaling == "sampled" and inputs.get("amax") is not None else spec.scaling
    delayed = {"margin": history.margin, "corrects": not spec.saturates} if history else {}
    out = source.run(ops, "cast_transpose", inputs, format=spec.format, scaling=scaling, **delayed, **wanted)
    if history:
        history.value = out["next_history"]
    return out


def agreed_amax(ops: Ops, source: Source, spec: Spec, comm: Comm | None) -> Array | None:
    if comm is None or not spec.has_tensor_scale:
        return None
    return comm.all_reduce_max(source.run(ops, "amax", {}, finite_only=spec.format == "nvfp4")["amax"])


def simulate(ops: Ops, source: Source, specs: tuple[Spec, ...]) -> tuple[Source, list[QuantizedTensor]]:
    """Round a source through each spec and back. Also return each packed step."""
    steps = []
    for spec in specs:
        steps.append(quantize(ops, source, spec)[0])
        source = Source(steps[-1].dequantize())
    return source, steps
