"""The three fused operations, on tensors of any rank. Gradients reach the arguments that are Tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from paddle import Tensor

from paddle_fp4.comm.backends import connect, resolve_backend, resolve_group
from paddle_fp4.comm.rows import apart, check_gatherable, joined, ops_of
from paddle_fp4.config.errors import check_switch
from paddle_fp4.core import linear
from paddle_fp4.core.communicator import Comm
from paddle_fp4.core.layer import COLUMN_SEQUENCE, ROW, ROW_SEQUENCE, BackwardArgs, LayerConfig, Layout, Needs
from paddle_fp4.core.operand import as_operand
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.recipe import PRESETS
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, as_matrix, dtype_name
from paddle_fp4.core.weight import PreparedWeight
from paddle_fp4.ops.autograd import Step, apply_step, needs_gradient
from paddle_fp4.ops.checks import check_matrices
from paddle_fp4.ops.matmul import matmul


def all_gather_matmul(
    x: Matrix,
    w: Matrix,
    group: Any = None,
    *,
    bias: Tensor | None = None,
    gather_output: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Matrix | None]:
    """Gather `x` along axis 0 and multiply it by this rank's `w`.

    Return `gathered @ w + bias` and `gathered`, which is None unless `gather_output` and has no gradient.
    A QuantizedTensor travels packed and is returned packed; a tensor-wide scale becomes one for each row.
    """
    check_switch("gather_output", gather_output)
    return _apply(COLUMN_SEQUENCE, x, w, bias, group, backend, gather_output)


def matmul_reduce_scatter(
    x: Matrix, w: Matrix, group: Any = None, *, bias: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """Sum the ranks' `x @ w`, and return this rank's part of axis 0, plus `bias`."""
    return _apply(ROW_SEQUENCE, x, w, bias, group, backend)[0]


def matmul_all_reduce(
    x: Matrix, w: Matrix, group: Any = None, *, bias: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """Return the sum of the ranks' `x @ w`, plus `bias`."""
    return _apply(ROW, x, w, bias, group, backend)[0]


def _apply(
    layout: Layout,
    x: Matrix,
    w: Matrix,
    bias: Tensor | None,
    group: Any,
    backend: str,
    keep: bool = False,
) -> tuple[Tensor, Matrix | None]:
    dtype, backend, group = check_matrices(x, w, bias), resolve_backend(backend), resolve_group(group)
    rows = layout.output_rows(list(x.shape), 1 if group is None else group.nranks)
    if group is None:
        gathered = x if isinstance(x, QuantizedTensor) else x.detach()
        return matmul(x, w, bias), gathered if keep else None
    if layout == COLUMN_SEQUENCE and isinstance(x, QuantizedTensor):
        check_gatherable(x)
    needs = Needs(*map(needs_gradient, (x, w, bias)))
    step = _FusedStep(ops_of(x), connect(group, backend, "no recipe"), layout, dtype, rows, keep, needs)
    (y,) = apply_step(step, x, w, bias)
    return y, step.gathered.pop() if keep else None


class _FusedStep(Step):
    """Its backward is that of the parallel layer with the same forward, unquantized."""

    def __init__(
        self, ops: Ops, comm: Comm, layout: Layout, dtype: str, rows: list[int], keep: bool, needs: Needs
    ) -> None:
        self.ops, self.comm, self.layout, self.dtype = ops, comm, layout, dtype
        self.rows, self.keep, self.needs = rows, keep, needs
        self.gathered: list[Matrix] = []  # handed to the caller outside autograd

    def forward(self, x: Matrix, w: Matrix, bias: Tensor | None) -> tuple[tuple[Tensor], Any]:
        comm, needs = self.comm.using(self.ops), self.needs
        self.input_shape, self.weight_dtype = list(x.shape), dtype_name(w.dtype)
        self.bias_dtype = None if bias is None else bias.dtype
        comm.terms.tokens = self.input_shape[:-1]
        left, right = as_matrix(x), as_operand(w, transpose=True)
        if self.layout == COLUMN_SEQUENCE:
            keep = self.keep or needs.weight
            y, left = comm.all_gather_matmul(joined(left), right, self.dtype, bias, keep)
            if self.keep:
                self.gathered.append(_reshaped(apart(left), [*self.rows, x.shape[-1]]))
        else:
            y = getattr(comm, self.layout.forward)(as_operand(left), right, self.dtype, bias)()
        saved = (left if needs.weight else None, w if needs.input else None)
        return (y.reshape([*self.rows, w.shape[1]]),), saved

    def backward(self, saved: Any, grad: Tensor) -> list[Tensor | None]:
        x, w = (m.dequantize() if isinstance(m, QuantizedTensor) else m for m in saved)
        kept = linear.LinearSaved(x, False, None, [PreparedWeight(self.weight_dtype, w)], self.dtype)
        self.comm.terms.tokens = self.input_shape[:-1]
        args = BackwardArgs(
            LayerConfig(PRESETS["off"], self.layout), as_matrix(grad), self.needs, comm=self.comm
        )
        result = linear.backward(self.ops, kept, [args])
        (grad_weight,), (grad_bias,) = result.grad_weights, result.grad_biases
        return [
            None if result.grad_input is None else result.grad_input.reshape(self.input_shape),
            grad_weight,
            None if grad_bias is None else grad_bias.astype(self.bias_dtype),
        ]


def _reshaped(x: Array, shape: list[int]) -> Matrix:
    return replace(x, shape=shape) if isinstance(x, QuantizedTensor) else x.reshape(shape)
