"""`Ops` on Paddle tensors, through the custom ops."""

from __future__ import annotations

from collections.abc import Mapping

import paddle

from paddle_fp4.core.library import format_options, signature
from paddle_fp4.ops.portable import PortableOps


class NativeOps(PortableOps):
    """`own_plain_gemm` is off where Paddle's matmul is the faster one for unquantized operands."""

    native = True

    def __init__(self, own_plain_gemm: bool = True, own_gemm: bool = True) -> None:
        self._own_plain_gemm, self._own_gemm = own_plain_gemm, own_gemm

    def run(
        self, op: str, inputs: Mapping[str, paddle.Tensor | None], **options: object
    ) -> dict[str, paddle.Tensor]:
        if op == "gemm" and not (self._own_gemm and (self._own_plain_gemm or _is_quantized(inputs, options))):
            return super().run(op, inputs, **options)
        input_names, output_names = signature(op)
        outputs = paddle._C_ops._run_custom_op(
            f"fp4_{op}", *map(inputs.get, input_names), format_options(options)
        )
        return {name: t for name, t in zip(output_names, outputs, strict=True) if t.dtype != paddle.bool}


def _is_quantized(inputs: Mapping[str, object], options: Mapping[str, object]) -> bool:
    marks = (
        inputs.get("a_scales"),
        inputs.get("b_scales"),
        options.get("a_encoding"),
        options.get("b_encoding"),
    )
    return any(mark is not None for mark in marks)
