"""A weight as the GEMMs take it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from paddle_fp4.core.operand import Dge, Operand, as_operand
from paddle_fp4.core.protocols import Ops
from paddle_fp4.core.quantize import quantize, simulate
from paddle_fp4.core.recipe import Scheme
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Expansions, Matrix, QuantizedTensor

WeightForm = Literal["packed", "forward", "backward"]  # the fields of `Weight`


@dataclass(frozen=True)
class Weight:
    """Each operand is ready, or is made from `packed` when it is wanted."""

    dtype: str  # of its gradient
    packed: Matrix | None = None
    forward: Operand | None = None
    backward: Operand | None = None
    dge: Dge | None = None

    def for_output(self) -> Operand:
        return self.forward or as_operand(self.packed, transpose=True)

    def for_input_gradient(self) -> Operand:
        return self.backward or as_operand(self.packed, keep_summed=True)

    def kept(self, *, input: bool, weight: bool, output: bool) -> Weight:
        """Return the parts that backward needs for these gradients, and to compute the output again."""
        packed = self.packed if (input or output) and self.backward is None else None
        forward = self.forward if output and packed is None else None
        return Weight(
            self.dtype, packed, forward, self.backward if input else None, self.dge if weight else None
        )


def prepare_weight(
    ops: Ops, scheme: Scheme, weight: Matrix | Weight, dtype: str, forms: Collection[WeightForm]
) -> Weight:
    """Make these forms of the weight in one pass. One that is prepared already stays as it is."""
    if isinstance(weight, Weight):
        return weight
    if isinstance(weight, QuantizedTensor) or not scheme.weight:
        given = weight.dtype if isinstance(weight, QuantizedTensor) else ops.dtype(weight)
        return Weight(given, quantize_weight(ops, scheme, weight, dtype)[0])
    operands = [True] * ("forward" in forms) + [False] * ("backward" in forms)
    packed, made, dge = _quantize(ops, scheme, weight, operands, codes="packed" in forms)
    return Weight(
        ops.dtype(weight),
        packed if "packed" in forms else None,
        as_operand(packed, transpose=True, made=made) if "forward" in forms else None,
        as_operand(packed, keep_summed=True, made=made) if "backward" in forms else None,
        dge,
    )


def quantize_weight(ops: Ops, scheme: Scheme, weight: Matrix, dtype: str) -> tuple[Matrix, Dge | None]:
    """Return the values that the GEMMs multiply, and what DGE needs.

    A frozen weight comes packed, by the first spec of its chain.
    """
    if isinstance(weight, QuantizedTensor):
        for spec in scheme.weight[1:]:
            weight, _ = quantize(ops, Source(weight.dequantize()), spec)
        return weight, None
    if not scheme.weight:
        return Source(weight).evaluate(ops, dtype=dtype)[0], None
    packed, _, dge = _quantize(ops, scheme, weight, (), codes=True)
    return packed, dge


def _quantize(
    ops: Ops, scheme: Scheme, weight: Matrix, transposes: Collection[bool], codes: bool
) -> tuple[QuantizedTensor, Expansions, Dge | None]:
    flip = scheme.transpose_weight
    source, steps = simulate(ops, Source(Source(weight).evaluate(ops, transpose=flip)[0]), scheme.weight[:-1])
    operands = [transpose != flip for transpose in transposes]
    packed, made = quantize(ops, source, scheme.weight[-1], operands=operands, codes=codes)
    first = (*steps, packed)[0]
    dge = Dge(weight, first.scales, by_row=first.granularity == "token") if scheme.dge else None
    return replace(packed, shape=list(weight.shape), transposed=flip), made, dge
