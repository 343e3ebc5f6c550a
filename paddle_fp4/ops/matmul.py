"""The public `matmul`."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from paddle_fp4.core.operand import as_operand, gemm
from paddle_fp4.core.protocols import Ops
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, as_matrix
from paddle_fp4.ops.autograd import AutogradCall, apply_call, needs_gradient
from paddle_fp4.ops.checks import check_matrices
from paddle_fp4.ops.select import ops_for


class _Product(AutogradCall):
    def __init__(self, ops: Ops, dtype: str, a: Matrix, b: Matrix, bias: Tensor | None) -> None:
        self.ops, self.dtype, self.a_shape = ops, dtype, list(a.shape)
        # The dtype of each gradient, or None if it is not needed.
        self.grad_a_dtype = ops.dtype(a) if needs_gradient(a) else None
        self.grad_b_dtype = ops.dtype(b) if needs_gradient(b) else None
        self.grad_bias_dtype = ops.dtype(bias) if needs_gradient(bias) else None

    def forward(self, a: Matrix, b: Matrix, bias: Tensor | None) -> tuple[tuple[Tensor], Any]:
        a = as_matrix(a)
        y = gemm(self.ops, as_operand(a), as_operand(b, transpose=True), self.dtype, bias)
        saved = (a if self.grad_b_dtype else None, b if self.grad_a_dtype else None)
        return (y.reshape([*self.a_shape[:-1], b.shape[1]]),), saved

    def backward(self, saved: Any, grad: Tensor) -> list[Tensor | None]:
        a, b = saved
        grad = as_matrix(grad)
        grad_a = grad_b = grad_bias = None
        if self.grad_a_dtype:
            grad_a = gemm(self.ops, as_operand(grad), as_operand(b), self.grad_a_dtype).reshape(self.a_shape)
        if self.grad_b_dtype:
            a_operand, grad_operand = as_operand(a, transpose=True), as_operand(grad, transpose=True)
            grad_b = gemm(self.ops, a_operand, grad_operand, self.grad_b_dtype)
        if self.grad_bias_dtype:
            _, column_sums = Source(grad).evaluate(self.ops, sums=True)
            assert column_sums is not None
            grad_bias = column_sums.astype(self.grad_bias_dtype)
        return [grad_a, grad_b, grad_bias]


def matmul(a: Matrix, b: Matrix, bias: Tensor | None = None) -> Tensor:
    """Compute `a @ b + bias`, where either matrix may be quantized.

    It is fastest if no scale lies along k: quantize `a` by token or tensor, and `b` by channel or tensor.

    Args:
        a: A tensor or a `QuantizedTensor` of shape [..., k].
        b: A tensor or a `QuantizedTensor` of shape [k, n].
        bias: A tensor of shape [n].

    Returns:
        A tensor of shape [..., n], in the dtype of `a`. Gradients reach the arguments that are tensors.

    Example:
        >>> a = fp4.quantize(paddle.randn([8, 64]))
        >>> b = fp4.quantize(paddle.randn([64, 16]), granularity="channel")
        >>> list(fp4.matmul(a, b).shape)
        [8, 16]
    """
    dtype = check_matrices(a, b, bias, names=("a", "b"))
    ops = ops_for(a.buffers["codes"] if isinstance(a, QuantizedTensor) else a)
    return apply_call(_Product(ops, dtype, a, b, bias), a, b, bias)[0]
