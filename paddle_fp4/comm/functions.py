"""The three fused operations, on tensors of any rank. Gradients reach the arguments that are Tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from paddle import Tensor

from paddle_fp4.comm.backends import connect, resolve_backend, resolve_group, resolve_wire
from paddle_fp4.comm.rows import check_gatherable, from_records, ops_of, to_records
from paddle_fp4.config.errors import check_switch
from paddle_fp4.core import linear
from paddle_fp4.core.communicator import Comm
from paddle_fp4.core.layer import COLUMN_SEQUENCE, ROW, ROW_SEQUENCE, BackwardArgs, LayerConfig, Layout, Needs
from paddle_fp4.core.operand import as_operand
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.recipe import PRESETS
from paddle_fp4.core.settings import Settings
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, as_matrix, dtype_name
from paddle_fp4.core.weight import PreparedWeight
from paddle_fp4.ops.autograd import AutogradCall, apply_call, needs_gradient
from paddle_fp4.ops.checks import check_matrices
from paddle_fp4.ops.matmul import matmul


def all_gather_matmul(
    x: Matrix,
    w: Matrix,
    group: Any = None,
    *,
    bias: Tensor | None = None,
    gather_output: bool = True,
    backend: str | None = "auto",
) -> tuple[Tensor, Matrix | None]:
    """All-gather `x` along axis 0, and multiply it by this rank's `w`.

    Args:
        x: This rank's rows, [m, ..., k]. A QuantizedTensor travels packed.
        w: This rank's weight, [k, n]: a tensor or a QuantizedTensor.
        group: The ranks that take part. None is the default group.
        bias: [n], added to the product.
        gather_output: Whether to return the gathered `x` too.
        backend: "auto", "collective", "pipelined", "peer" or "mc2". None reads FLAGS_FP4_COMM.

    Returns:
        `gathered @ w + bias`, and `gathered` or None. `gathered` has no gradient. It is packed if `x` is, and
        a tensor-wide scale then becomes one for each row.

    Example:
        >>> x = fp4.quantize(paddle.randn([8, 64]))
        >>> y, gathered = fp4.all_gather_matmul(x, paddle.randn([64, 32]))
    """
    check_switch("gather_output", gather_output)
    return _apply(COLUMN_SEQUENCE, x, w, bias, group, backend, "auto", gather_output)


def matmul_reduce_scatter(
    x: Matrix,
    w: Matrix,
    group: Any = None,
    *,
    bias: Tensor | None = None,
    backend: str | None = "auto",
    wire: int | str | None = "auto",
) -> Tensor:
    """Add up the ranks' `x @ w`, and give each rank its share of axis 0.

    Args:
        x: [m, ..., k], where the number of ranks divides m: a tensor or a QuantizedTensor.
        w: This rank's weight, [k, n]: a tensor or a QuantizedTensor.
        group: The ranks that take part. None is the default group.
        bias: [n], added once, after the sum.
        backend: "auto", "collective", "pipelined", "peer" or "mc2". None reads FLAGS_FP4_COMM.
        wire: The bits in which the products, and backward's gradient, travel: 8 or 16. Here "auto" is 16.
            None reads FLAGS_FP4_WIRE.

    Returns:
        This rank's rows of the sum, [m / ranks, ..., n], in the dtype of `x`.

    Example:
        >>> y = fp4.matmul_reduce_scatter(paddle.randn([8, 64]), paddle.randn([64, 32]), wire=8)
    """
    y, _ = _apply(ROW_SEQUENCE, x, w, bias, group, backend, wire)
    return y


def matmul_all_reduce(
    x: Matrix,
    w: Matrix,
    group: Any = None,
    *,
    bias: Tensor | None = None,
    backend: str | None = "auto",
    wire: int | str | None = "auto",
) -> Tensor:
    """Add up the ranks' `x @ w`, and give every rank the whole sum.

    Args:
        x: [..., k]: a tensor or a QuantizedTensor.
        w: This rank's weight, [k, n]: a tensor or a QuantizedTensor.
        group: The ranks that take part. None is the default group.
        bias: [n], added once, after the sum.
        backend: "auto", "collective", "pipelined", "peer" or "mc2". None reads FLAGS_FP4_COMM.
        wire: The bits in which the products travel: 8 or 16. Here "auto" is 16. None reads FLAGS_FP4_WIRE.

    Returns:
        The sum, [..., n], in the dtype of `x`. It has the same bits on every rank.

    Example:
        >>> y = fp4.matmul_all_reduce(paddle.randn([8, 64]), paddle.randn([64, 32]), wire=8)
    """
    y, _ = _apply(ROW, x, w, bias, group, backend, wire)
    return y


def _apply(
    layout: Layout,
    x: Matrix,
    w: Matrix,
    bias: Tensor | None,
    group: Any,
    backend: str | None,
    wire: int | str | None,
    keep: bool = False,
) -> tuple[Tensor, Matrix | None]:
    dtype, settings = check_matrices(x, w, bias), Settings.from_env()
    backend, wire = resolve_backend(backend, settings), resolve_wire(wire, settings)
    group = resolve_group(group)
    output_rows = layout.output_rows(list(x.shape), 1 if group is None else group.nranks)
    if group is None:
        gathered = x if isinstance(x, QuantizedTensor) else x.detach()
        return matmul(x, w, bias), gathered if keep else None
    if layout == COLUMN_SEQUENCE and isinstance(x, QuantizedTensor):
        check_gatherable(x)
    needs = Needs(*map(needs_gradient, (x, w, bias)))
    comm = connect(
        group, backend, "no recipe", wire=wire, prefer_mc2=settings.prefer_mc2, timeout=settings.timeout
    )
    call = _FusedCall(ops_of(x), comm, layout, dtype, output_rows, keep, needs)
    with _abandoning_on_error(comm):
        (y,) = apply_call(call, x, w, bias)
    return y, call.gathered.pop() if keep else None


@contextmanager
def _abandoning_on_error(comm: Comm) -> Iterator[None]:
    try:
        yield
    except BaseException:
        comm.abandon()
        raise


class _FusedCall(AutogradCall):
    """Its backward is that of the parallel layer with the same forward, unquantized."""

    def __init__(
        self,
        ops: Ops,
        comm: Comm,
        layout: Layout,
        dtype: str,
        output_rows: list[int],
        keep: bool,
        needs: Needs,
    ) -> None:
        self.ops, self.comm, self.layout, self.dtype = ops, comm, layout, dtype
        self.output_rows, self.keep, self.needs = output_rows, keep, needs
        self.gathered: list[Matrix] = []  # handed to the caller outside autograd

    def forward(self, x: Matrix, w: Matrix, bias: Tensor | None) -> tuple[tuple[Tensor], Any]:
        comm, needs = self.comm.using(self.ops), self.needs
        self.input_shape, self.weight_dtype = list(x.shape), dtype_name(w.dtype)
        self.bias_dtype = None if bias is None else bias.dtype
        comm.context.tokens = self.input_shape[:-1]
        rows, w_operand = as_matrix(x), as_operand(w, transpose=True)
        if self.layout == COLUMN_SEQUENCE:
            keep = self.keep or needs.weight
            y, rows = comm.all_gather_matmul(to_records(rows), w_operand, self.dtype, bias, keep)
            if self.keep:
                self.gathered.append(_reshaped(from_records(rows), [*self.output_rows, x.shape[-1]]))
        else:
            y = getattr(comm, self.layout.forward)(as_operand(rows), w_operand, self.dtype, bias)()
        saved = (rows if needs.weight else None, w if needs.input else None)
        return (y.reshape([*self.output_rows, w.shape[1]]),), saved

    def backward(self, saved: Any, grad: Tensor) -> list[Tensor | None]:
        x, w = (m.dequantize() if isinstance(m, QuantizedTensor) else m for m in saved)
        for_backward = linear.LinearSaved(x, False, None, [PreparedWeight(self.weight_dtype, w)], self.dtype)
        self.comm.context.tokens = self.input_shape[:-1]
        args = BackwardArgs(
            LayerConfig(PRESETS["off"], self.layout), as_matrix(grad), self.needs, comm=self.comm
        )
        with _abandoning_on_error(self.comm):
            result = linear.backward(self.ops, for_backward, [args])
        (grad_weight,), (grad_bias,) = result.grad_weights, result.grad_biases
        return [
            None if result.grad_input is None else result.grad_input.reshape(self.input_shape),
            grad_weight,
            None if grad_bias is None else grad_bias.astype(self.bias_dtype),
        ]


def _reshaped(x: Array, shape: list[int]) -> Matrix:
    return replace(x, shape=shape) if isinstance(x, QuantizedTensor) else x.reshape(shape)
