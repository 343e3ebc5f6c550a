"""Quantizes an output's gradient into the operands of the two backward GEMMs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from paddle_fp4.core.communicator import Comm
from paddle_fp4.core.formats import FP8_FORMATS, Spec
from paddle_fp4.core.operand import Operand, as_operand, cast_operands
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.quantize import History, Noise, agreed_amax, cast_transpose, quantize, quantized_operand
from paddle_fp4.core.recipe import Scheme
from paddle_fp4.core.rotation import Unrotated, transpose_for_rotation
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix, QuantizedTensor


class GradientOperands(NamedTuple):
    """What backward takes from an output's gradient. A field that was not asked for is None."""

    for_input: Operand | None  # for the GEMM that gives the input's gradient
    for_weight: Operand | Unrotated | None  # transposed, for the GEMM that gives the weight's
    column_sums: Array | None  # the bias's gradient


@dataclass(frozen=True)
class GradientCaster:
    """Quantizes one backward call's gradient by its recipe."""

    ops: Ops
    scheme: Scheme
    history: History | None
    noise: Noise | None
    # The weight's and the input's scales lie along the axes that the backward GEMMs sum over. So they can't
    # be applied after the GEMM, and are multiplied into the gradient before its cast.
    channel_scales: Array | None
    token_scales: Array | None

    def cast(self, grad: Source, *, for_input: bool, for_weight: bool, sums: bool) -> GradientOperands:
        spec = self.scheme.gradient
        if spec is not None and spec.format in FP8_FORMATS and (for_input or for_weight):
            out = self._cast_transpose(grad, spec, untransposed=for_input, transposed=for_weight, sums=sums)
            untransposed, transposed = cast_operands(out, spec.format, grad.shape)
            return GradientOperands(untransposed, transposed, out.get("column_sums"))
        values, column_sums = grad.evaluate(self.ops, sums=sums)
        return GradientOperands(
            self._for_input(values) if for_input else None,
            self._for_weight(values) if for_weight else None,
            column_sums,
        )

    def pack(self, grad: Source, comm: Comm, *, sums: bool) -> tuple[Matrix, Array | None]:
        """Return this rank's rows in the form in which they are all-gathered, and their column sums."""
        spec, dtype = self.scheme.gradient, self.ops.dtype(grad.data)
        if self.channel_scales is not None or self.token_scales is not None:
            # Each receiver multiplies in its own scales before the cast. bf16 loses nothing beside FP8.
            return grad.evaluate(self.ops, dtype="bfloat16" if dtype == "float32" else None, sums=sums)
        if spec is None or spec.format not in FP8_FORMATS:
            values, column_sums = grad.evaluate(self.ops, sums=sums)
            if spec is not None:
                values, _ = quantize(
                    self.ops, Source(values), spec, noise=self.noise, agree=comm, as_records=True
                )
            return values, column_sums
        out = self._cast_transpose(grad, spec, comm, untransposed=True, sums=sums, pad=False)
        buffers = {"codes": out["untransposed"], "scales": out["untransposed_scale"]}
        packed = QuantizedTensor(spec.format, "tensor", grad.shape, dtype, buffers, self.ops)
        return packed, out.get("column_sums")

    def unpack_for_weight(self, gathered: Matrix) -> Operand | Unrotated | None:
        """Return the operand for the weight's gradient, from the gathered results of `pack`."""
        if isinstance(gathered, QuantizedTensor):
            return self._for_weight(gathered)
        return self.cast(Source(gathered), for_input=False, for_weight=True, sums=False).for_weight

    def _for_input(self, values: Array) -> Operand:
        if self.scheme.gradient is None:
            return as_operand(values)
        return quantized_operand(self.ops, Source(values), self.scheme.gradient, self.noise)

    def _for_weight(self, grad: Matrix) -> Operand | Unrotated:
        if self.scheme.hadamard:
            return transpose_for_rotation(self.ops, grad)
        return as_operand(grad, transpose=True)

    def _cast_transpose(
        self, grad: Source, spec: Spec, agree: Comm | None = None, **options: bool
    ) -> dict[str, Array]:
        inputs = {
            "column_factors": self.channel_scales,
            "row_factors": self.token_scales,
            "amax": agreed_amax(self.ops, grad, spec, agree),
        }
        # The history's amaxes do not include token scales. Under delayed scaling only a packed input has any.
        history = self.history if spec.delayed and self.token_scales is None else None
        return cast_transpose(self.ops, grad, spec, history, inputs, **options)
