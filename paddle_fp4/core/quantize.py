"""Calls the ops that quantize a matrix, and keeps their amax history up to date."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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

    @staticmethod
    def of(value: Array | None) -> History | None:
        return None if value is None else History(value)


class Noise(NamedTuple):
    """Selects stochastic rounding's random bits. `seed` is int64 [1], on the device."""

    seed: Array
    salt: int = 0  # gives ranks, and a gradient's two casts, different bits from one seed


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
    as_records: bool = False,
) -> tuple[QuantizedTensor, Expansions]:
    """Return the packed matrix, and GEMM operands made from the same read of the source.

    `operands` has False for the matrix's operand, and True for its transpose's. Without `codes`, the packed
    matrix is good only for `as_operand` with those.

    `as_records` puts each row's codes, scales and outliers together, in one buffer. The ranks of `agree`
    use the same tensor-wide scale. A matrix needs both to be all-gathered.
    """
    history = history if spec.has_history else None
    below, above = spec.clamp_counts(*source.shape)
    as_records = as_records and spec.granularity in ("token", "block")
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
        as_records=as_records,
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
    packed, operands = quantize(ops, source, spec, noise=noise, operands=[False], codes=False)
    return as_operand(packed, expansions=operands)


def cast_transpose(
    ops: Ops,
    source: Source,
    spec: Spec,
    history: History | None,
    inputs: Mapping[str, Array | None] | None = None,
    **options: bool,
) -> dict[str, Array]:
    """Cast to FP8 with one scale, write the copies that `options` ask for, and advance the history."""
    inputs = {**(inputs or {}), "history": history and history.value}
    # Sampling estimates the amax, so it is not used where the amax is given.
    scaling = "pow2" if spec.scaling == "sampled" and inputs.get("amax") is not None else spec.scaling
    delayed = {"margin": history.margin, "corrects": not spec.saturates} if history else {}
    out = source.run(ops, "cast_transpose", inputs, format=spec.format, scaling=scaling, **delayed, **options)
    if history:
        history.value = out["next_history"]
    return out


def agreed_amax(ops: Ops, source: Source, spec: Spec, comm: Comm | None) -> Array | None:
    """Return the largest amax over the ranks, if there are several and the spec has a tensor-wide scale."""
    if comm is None or not spec.has_tensor_scale:
        return None
    return comm.all_reduce_max(source.run(ops, "amax", {}, finite_only=spec.format == "nvfp4")["amax"])


def round_trip(ops: Ops, source: Source, specs: Sequence[Spec]) -> tuple[Source, list[QuantizedTensor]]:
    """Quantize and dequantize a source by each spec in turn. Also return each spec's packed result."""
    results = []
    for spec in specs:
        packed, _ = quantize(ops, source, spec)
        results.append(packed)
        source = Source(packed.dequantize())
    return source, results
