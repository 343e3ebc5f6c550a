"""Quantization of a source, alone or through a recipe's chain of specs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from paddle_fp4.core.formats import Spec
from paddle_fp4.core.protocols import Array, Comm, Ops
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import BUFFERS, QuantizedTensor


@dataclass
class History:
    """Delayed scaling's past amaxes, as int32 bits. A cast replaces `value`; it never writes into it."""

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
    with_operand: bool = False,
) -> tuple[QuantizedTensor, Array | None]:
    """Return the packed matrix and, where asked and the kernel can, its GEMM operand from the same read.

    The ranks of `agree` end with the same tensor-wide scale, so that their rows can be gathered.
    """
    history = history if spec.delayed else None
    below, above = spec.clamp_counts(*source.shape)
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
        group_size=spec.group_size(*source.shape),
        margin=history and history.margin,
        salt=noise and noise.salt,
        operand=with_operand and spec.granularity == "token" and spec.format in ("e2m1", "e1m2"),
    )
    if history:
        history.value = out["next_history"]
    buffers = {name: out[name] for name in BUFFERS if name in out}
    packed = QuantizedTensor(
        spec.format, spec.granularity, source.shape, ops.dtype(source.data), buffers, ops
    )
    return packed, out.get("operand")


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
    options = {"format": spec.format, "scaling": spec.scaling, "margin": history and history.margin}
    out = source.run(ops, "cast_transpose", inputs, **options, **wanted)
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
