"""The three fused operations, on tensors of any rank."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import paddle

from paddle_fp4.comm.backends import connect, resolve_backend, resolve_group
from paddle_fp4.comm.rows import ops_of
from paddle_fp4.core.formats import check_switch
from paddle_fp4.core.operand import as_operand, gemm
from paddle_fp4.core.protocols import Comm
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, as_matrix
from paddle_fp4.ops.checks import check_matrices

_SIGNATURE = "no recipe"


def all_gather_matmul(
    x: Matrix,
    w: Matrix,
    group: Any = None,
    *,
    bias: paddle.Tensor | None = None,
    gather_output: bool = True,
    backend: str = "auto",
) -> tuple[paddle.Tensor, Matrix | None]:
    """Gather `x` along axis 0 and multiply it by this rank's `w`.

    Return `gathered @ w + bias` and `gathered`, which is None unless `gather_output`. A QuantizedTensor
    travels packed and is returned packed; a tensor-wide scale becomes one for each row.
    """
    dtype, backend, group = check_matrices(x, w, bias), resolve_backend(backend), resolve_group(group)
    check_switch("gather_output", gather_output)
    _check_rows(x, "all_gather_matmul", 1)
    with _as_given():
        if group is None:
            return _multiply(None, x, w, bias, dtype), x if gather_output else None
        shard = _with_row_scales(as_matrix(x))
        comm = connect(group, backend, _SIGNATURE)
        y, whole = comm.all_gather_matmul(shard, as_operand(w, transpose=True), dtype, bias, gather_output)
        shape = [comm.size * x.shape[0], *x.shape[1:]]
        if whole is not None:
            whole = (
                replace(whole, shape=shape) if isinstance(whole, QuantizedTensor) else whole.reshape(shape)
            )
        return y.reshape([*shape[:-1], w.shape[1]]), whole


def matmul_reduce_scatter(
    x: Matrix, w: Matrix, group: Any = None, *, bias: paddle.Tensor | None = None, backend: str = "auto"
) -> paddle.Tensor:
    """Sum the ranks' `x @ w`, and return this rank's part of axis 0, plus `bias`."""
    dtype, backend, group = check_matrices(x, w, bias), resolve_backend(backend), resolve_group(group)
    _check_rows(x, "matmul_reduce_scatter", group.nranks if group else 1)
    with _as_given():
        return _multiply(group and connect(group, backend, _SIGNATURE), x, w, bias, dtype, scatter=True)


def matmul_all_reduce(
    x: Matrix, w: Matrix, group: Any = None, *, bias: paddle.Tensor | None = None, backend: str = "auto"
) -> paddle.Tensor:
    """Return the sum of the ranks' `x @ w`, plus `bias`, which every rank must give alike."""
    dtype, backend, group = check_matrices(x, w, bias), resolve_backend(backend), resolve_group(group)
    with _as_given():
        return _multiply(group and connect(group, backend, _SIGNATURE), x, w, bias, dtype)


@contextmanager
def _as_given() -> Iterator[None]:
    """Keep autograd from recording, and auto_cast from rounding, the slices and views made inside."""
    with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        yield


def _multiply(
    comm: Comm | None, x: Matrix, w: Matrix, bias: paddle.Tensor | None, dtype: str, scatter: bool = False
) -> paddle.Tensor:
    a, b = as_operand(as_matrix(x)), as_operand(w, transpose=True)
    shape = [*x.shape[:-1], w.shape[1]]
    if comm is None:
        return gemm(ops_of(x), a, b, dtype, bias).reshape(shape)
    if scatter:
        return comm.matmul_reduce_scatter(a, b, dtype, bias)().reshape([shape[0] // comm.size, *shape[1:]])
    return comm.matmul_all_reduce(a, b, dtype, bias)().reshape(shape)


def _check_rows(x: Matrix, operation: str, parts: int) -> None:
    if len(x.shape) < 2:
        raise ValueError(
            f"x has shape {list(x.shape)}, but {operation} needs an axis of rows before the last."
        )
    if x.shape[0] % parts:
        raise ValueError(
            f"x has shape {list(x.shape)}, but {operation} splits axis 0 over {parts} ranks. "
            f"Pad it to a multiple of {parts}."
        )


def _with_row_scales(x: Matrix) -> Matrix:
    """Give each row its own copy of a tensor-wide scale, which may differ from rank to rank."""
    if not isinstance(x, QuantizedTensor):
        return x
    x.row_buffers()  # raises for a tensor that can't be gathered
    rows = x.shape[0]
    if x.granularity == "tensor":
        return replace(x, granularity="token", buffers={**x.buffers, "scales": x.scales.tile([rows])})
    if x.tensor_scale is not None and len(x.tensor_scale.shape) == 1:
        return replace(x, buffers={**x.buffers, "tensor_scale": x.tensor_scale.tile([rows, 1])})
    return x
