"""The `collective` backend: one GEMM and one of Paddle's standard collectives."""

from __future__ import annotations

from paddle.base.core import ReduceOp

from paddle_fp4.comm.rows import gather_rows, ops_of
from paddle_fp4.comm.wire import Wait, Wire
from paddle_fp4.core.agreement import describe_gather, describe_rows, describe_sum
from paddle_fp4.core.operand import Operand, gemm, left_operand
from paddle_fp4.core.protocols import Array
from paddle_fp4.core.tensor import Matrix, dtype_name
from paddle_fp4.ops import ops_for

MAX_PARTS = 16  # of the op "sum"


def partial_dtype(dtype: str) -> str:
    """Return the dtype in which a product travels. In float16 it can overflow where the sum does not."""
    return "float32" if dtype == "float16" else dtype


def add_parts(parts: Array, dtype: str, bias: Array | None, addend: Array | None) -> Array:
    """Return `parts.sum(0) + bias + addend`, taken in float32."""
    if parts.shape[0] == 1 and bias is None and addend is None and dtype_name(parts.dtype) == dtype:
        return parts.reshape(parts.shape[1:])
    if parts.shape[0] > MAX_PARTS:
        parts, addend = parts[:MAX_PARTS], add_parts(parts[MAX_PARTS:], "float32", None, addend)
    return ops_for(parts).run("sum", {"parts": parts, "bias": bias, "addend": addend}, dtype=dtype)["out"]


class Collective:
    """Implements `core.protocols.Comm`. The other backends extend it, and leave it what they can't do."""

    def __init__(self, wire: Wire, terms: str) -> None:
        self.wire = wire
        self.terms = terms  # the backend and recipe, on which the ranks have agreed
        self.size = wire.size
        self.rank = wire.rank

    def all_gather_matmul(
        self, x: Matrix, w: Operand, dtype: str, bias: Array | None = None, keep: bool = True
    ) -> tuple[Array, Matrix | None]:
        ops = ops_of(x)
        whole = gather_rows(self.wire, x, describe_gather(x, self.terms))()
        return gemm(ops, left_operand(ops, whole, w), w, dtype, bias), whole if keep else None

    def matmul_reduce_scatter(
        self, a: Operand, b: Operand, dtype: str, bias: Array | None = None, addend: Array | None = None
    ) -> Wait[Array]:
        return self._reduce_scatter(
            a, b, dtype, bias, addend, describe_sum("matmul_reduce_scatter", a, b, dtype, self.terms)
        )

    def matmul_all_reduce(
        self, a: Operand, b: Operand, dtype: str, bias: Array | None = None, addend: Array | None = None
    ) -> Wait[Array]:
        return self._all_reduce(
            a, b, dtype, bias, addend, describe_sum("matmul_all_reduce", a, b, dtype, self.terms)
        )

    def all_gather(self, x: Matrix) -> Wait[Matrix]:
        return gather_rows(self.wire, x, describe_gather(x, self.terms))

    def all_reduce_max(self, bits: Array) -> Array:
        return self.wire.all_reduce(
            bits.clone(), f"a maximum of {describe_rows(bits)}; {self.terms}", ReduceOp.MAX
        )()

    def _reduce_scatter(
        self, a: Operand, b: Operand, dtype: str, bias: Array | None, addend: Array | None, call: str | None
    ) -> Wait[Array]:
        parts = self.wire.reduce_scatter(gemm(ops_for(a.values), a, b, partial_dtype(dtype)), call)
        return lambda: add_parts(parts(), dtype, bias, addend)

    def _all_reduce(
        self, a: Operand, b: Operand, dtype: str, bias: Array | None, addend: Array | None, call: str | None
    ) -> Wait[Array]:
        total = self.wire.all_reduce(gemm(ops_for(a.values), a, b, partial_dtype(dtype)), call)
        return lambda: add_parts(total().unsqueeze(0), dtype, bias, addend)
