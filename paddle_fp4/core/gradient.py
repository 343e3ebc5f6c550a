"""From an output gradient to the operands of the two backward GEMMs."""

from __future__ import annotations

from dataclasses import dataclass

from paddle_fp4.core.communicator import Comm
from paddle_fp4.core.formats import FP8_FORMATS, Spec
from paddle_fp4.core.operand import Operand, as_operand, cast_operands
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.quantize import History, Noise, agreed_amax, cast_transpose, quantize, quantized_operand
from paddle_fp4.core.rotation import Unrotated, transpose_for_rotation
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix, QuantizedTensor


@dataclass(frozen=True)
class GradientCaster:
    """Quantizes one backward call's gradient by its recipe."""

    ops: Ops
    spec: Spec | None
    hadamard: bool
    history: History | None
    noise: Noise | None
    # The other operands' scales lie along the summed axes, so they move into the gradient before its cast.
    channel_scales: Array | None
    token_scales: Array | None

    def split(
        self, grad: Source, *, straight: bool, transposed: bool, sums: bool
    ) -> tuple[Operand | None, Operand | Unrotated | None, Array | None]:
        """Return what is asked of: the operand for dx, the operand for dw, and the column sums."""
        if self.spec is not None and self.spec.format in FP8_FORMATS and (straight or transposed):
            out = self._cast_transpose(grad, self.spec, straight=straight, transposed=transposed, sums=sums)
            for_input, for_weight = cast_operands(out, self.spec.format, grad.shape)
            return for_input, for_weight, out.get("column_sums")
        values, column_sums = grad.evaluate(self.ops, sums=sums)
        return (
            self._straight(values) if straight else None,
            self._transposed(values) if transposed else None,
            column_sums,
        )

    def pack(self, grad: Source, comm: Comm, *, sums: bool) -> tuple[Matrix, Array | None]:
        """Return this rank's rows as they travel in a gather, and their column sums."""
        if self.channel_scales is not None or self.token_scales is not None:
            # Each receiver multiplies in its own scales before the cast. bf16 loses nothing beside FP8.
            narrow = "bfloat16" if self.ops.dtype(grad.data) == "float32" else None
            return grad.evaluate(self.ops, dtype=narrow, sums=sums)
        if self.spec is None or self.spec.format not in FP8_FORMATS:
            values, column_sums = grad.evaluate(self.ops, sums=sums)
            if self.spec is not None:
                values, _ = quantize(
                    self.ops, Source(values), self.spec, noise=self.noise, agree=comm, joined=True
                )
            return values, column_sums
        out = self._cast_transpose(grad, self.spec, comm, straight=True, sums=sums, pad=False)
        buffers = {"codes": out["straight"], "scales": out["straight_scale"]}
        dtype = self.ops.dtype(grad.data)
        return QuantizedTensor(self.spec.format, "tensor", grad.shape, dtype, buffers, self.ops), out.get(
            "column_sums"
        )

    def unpack_transposed(self, gathered: Matrix) -> Operand | Unrotated | None:
        """Return the operand for dw from the gathered result of `pack`."""
        if isinstance(gathered, QuantizedTensor):
            return self._transposed(gathered)
        return self.split(Source(gathered), straight=False, transposed=True, sums=False)[1]

    def _straight(self, values: Array) -> Operand:
        return (
            as_operand(values)
            if self.spec is None
            else quantized_operand(self.ops, Source(values), self.spec, self.noise)
        )

    def _transposed(self, grad: Matrix) -> Operand | Unrotated:
        return transpose_for_rotation(self.ops, grad) if self.hadamard else as_operand(grad, transpose=True)

    def _cast_transpose(
        self, grad: Source, spec: Spec, agree: Comm | None = None, **wanted: bool
    ) -> dict[str, Array]:
        inputs = {
            "column_factors": self.channel_scales,
            "row_factors": self.token_scales,
            "amax": agreed_amax(self.ops, grad, spec, agree),
        }
        # A history knows nothing of the factors. Under delayed scaling only a packed input has any.
        history = self.history if spec.delayed and self.token_scales is None else None
        return cast_transpose(self.ops, grad, spec, history, inputs, **wanted)
