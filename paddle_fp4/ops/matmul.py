"""The public `matmul`."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from paddle_fp4.core.operand import as_operand, gemm
from paddle_fp4.core.protocols import Ops
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, as_matrix
from paddle_fp4.ops.autograd import Step, apply_step, needs_gradient
from paddle_fp4.ops.checks import check_matrices
from paddle_fp4.ops.select import ops_for


class _Product(Step):
    def __init__(self, ops: Ops, dtype: str, a: Matrix, b: Matrix, bias: Tensor | None) -> None:
        self.ops, self.dtype, self.shape = ops, dtype, list(a.shape)
        self.wanted = [ops.dtype(x) if needs_gradient(x) else None for x in (a, b, bias)]

    def forward(self, a: Matrix, b: Matrix, bias: Tensor | None) -> tuple[tuple[Tensor], Any]:
        a = as_matrix(a)
        y = gemm(self.ops, as_operand(a), as_operand(b, transpose=True), self.dtype, bias)
        saved = (a if self.wanted[1] else None, b if self.wanted[0] else None)
        return (y.reshape([*self.shape[:-1], b.shape[1]]),), saved

    def backward(self, saved: Any, grad: Tensor) -> list[Tensor | None]:
        (a, b), (a_dtype, b_dtype, bias_dtype) = saved, self.wanted
        grad = as_matrix(grad)
        columns = as_operand(grad, transpose=True)
        return [
            gemm(self.ops, as_operand(grad), as_operand(b), a_dtype).reshape(self.shape) if a_dtype else None,
            gemm(self.ops, as_operand(a, transpose=True), columns, b_dtype) if b_dtype else None,
            Source(grad).evaluate(self.ops, sums=True)[1].astype(bias_dtype) if bias_dtype else None,  # type: ignore[union-attr]
        ]


def matmul(a: Matrix, b: Matrix, bias: Tensor | None = None) -> Tensor:
    """Multiply [..., k] by [k, n], in the dtype of `a`. Gradients reach the arguments that are Tensors.

    It is fastest where no scale lies along k: `a` by token or tensor, `b` by channel or tensor.
    """
    dtype = check_matrices(a, b, bias, names=("a", "b"))
    ops = ops_for(a.buffers["codes"] if isinstance(a, QuantizedTensor) else a)
    return apply_step(_Product(ops, dtype, a, b, bias), a, b, bias)[0]
