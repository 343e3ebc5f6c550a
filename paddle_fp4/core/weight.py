"""Quantizes a weight into the forms that the forward and backward GEMMs read."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from paddle_fp4.core.layer import Needs
from paddle_fp4.core.operand import Dge, Operand, as_operand
from paddle_fp4.core.protocols import Ops
from paddle_fp4.core.quantize import quantize, round_trip
from paddle_fp4.core.recipe import Scheme
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Expansions, Matrix, QuantizedTensor

WeightForm = Literal["packed", "forward", "backward"]  # the fields of `PreparedWeight`


@dataclass(frozen=True)
class PreparedWeight:
    """A quantized weight. Each GEMM's operand is either ready, or is unpacked from `packed` on demand."""

    dtype: str  # of its gradient
    packed: Matrix | None = None
    forward: Operand | None = None
    backward: Operand | None = None
    dge: Dge | None = None

    def for_output(self) -> Operand:
        return self.forward or as_operand(self.packed, transpose=True)

    def for_input_gradient(self) -> Operand:
        return self.backward or as_operand(self.packed, keep_summed=True)

    def to_save(self, needs: Needs, recomputable: bool) -> PreparedWeight:
        """Return only what backward needs for these gradients and, if `recomputable`, for the output."""
        packed = self.packed if (needs.input or recomputable) and self.backward is None else None
        return PreparedWeight(
            self.dtype,
            packed,
            forward=self.forward if recomputable and packed is None else None,
            backward=self.backward if needs.input else None,
            dge=self.dge if needs.weight else None,
        )


def prepare_weight(
    ops: Ops, scheme: Scheme, weight: Matrix | PreparedWeight, dtype: str, forms: Collection[WeightForm]
) -> PreparedWeight:
    """Make these forms of the weight from one read of it. A PreparedWeight is returned as it is."""
    if isinstance(weight, PreparedWeight):
        return weight
    if isinstance(weight, QuantizedTensor) or not scheme.weight:
        weight_dtype = weight.dtype if isinstance(weight, QuantizedTensor) else ops.dtype(weight)
        values, _ = quantize_weight(ops, scheme, weight, dtype)
        return PreparedWeight(weight_dtype, values)
    # The forward GEMM reads the transpose of [in, out].
    transposes = [form == "forward" for form in forms if form != "packed"]
    packed, operands, dge = _quantize(ops, scheme, weight, transposes, codes="packed" in forms)
    return PreparedWeight(
        ops.dtype(weight),
        packed if "packed" in forms else None,
        forward=as_operand(packed, transpose=True, expansions=operands) if "forward" in forms else None,
        backward=as_operand(packed, keep_summed=True, expansions=operands) if "backward" in forms else None,
        dge=dge,
    )


def quantize_weight(ops: Ops, scheme: Scheme, weight: Matrix, dtype: str) -> tuple[Matrix, Dge | None]:
    """Return the values that the GEMMs multiply, and what DGE needs.

    A frozen weight is a QuantizedTensor that has been through the first of the scheme's specs already.
    """
    if isinstance(weight, QuantizedTensor):
        for spec in scheme.weight[1:]:
            weight, _ = quantize(ops, Source(weight.dequantize()), spec)
        return weight, None
    if not scheme.weight:
        values, _ = Source(weight).evaluate(ops, dtype=dtype)
        return values, None
    packed, _, dge = _quantize(ops, scheme, weight, (), codes=True)
    return packed, dge


def _quantize(
    ops: Ops, scheme: Scheme, weight: Matrix, transposes: Collection[bool], codes: bool
) -> tuple[QuantizedTensor, Expansions, Dge | None]:
    """Also makes an operand for each of `transposes`: the weight's transpose for True, or the weight's."""
    stored_transposed = scheme.transpose_weight
    values, _ = Source(weight).evaluate(ops, transpose=stored_transposed)
    *earlier_specs, spec = scheme.weight
    source, earlier = round_trip(ops, Source(values), earlier_specs)
    wanted = [transpose != stored_transposed for transpose in transposes]
    packed, operands = quantize(ops, source, spec, operands=wanted, codes=codes)
    in_fp4 = earlier[0] if earlier else packed
    dge = Dge(weight, in_fp4.scales, by_row=in_fp4.granularity == "token") if scheme.dge else None
    return replace(packed, shape=list(weight.shape), transposed=stored_transposed), operands, dge
