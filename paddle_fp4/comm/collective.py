"""The `collective` backend: one GEMM and one of Paddle's standard collectives. It is the others' base."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from paddle_fp4.comm.async_group import AsyncGroup, Wait
from paddle_fp4.core.agreement import Description, Terms, describe_gather, describe_sum
from paddle_fp4.core.communicator import Bound
from paddle_fp4.core.linear import partial_dtype
from paddle_fp4.core.operand import Operand, gemm, left_operand
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.tensor import Matrix, dtype_name, message_of, with_message
from paddle_fp4.core.tracing.pytree import Placeholder
from paddle_fp4.core.tracing.tracer import Tracer, at_replay
from paddle_fp4.ops import ops_for, ops_on
from paddle_fp4.paddle_api.fleet import ReduceOp

MAX_PARTS = 16  # of the op "sum"
USUAL_NCCL_BLOCKS = 32  # NCCL has been seen to launch 24 on 8 GPUs


@cache
def report_fallback(backend: str, reason: str) -> None:
    """Tell the user, once for each reason, that a backend is not in use."""
    logging.getLogger("paddle_fp4.comm").warning(
        "paddle_fp4: using standard collectives instead of %s: %s.", backend, reason
    )


def nccl_blocks() -> int:
    """Return how many multiprocessors a collective may take. A persistent GEMM must leave it all of them:
    each block has a fixed share of the tiles, so one that starts late holds up the whole product.
    """
    given = os.environ.get("NCCL_MAX_CTAS", "").strip() or str(USUAL_NCCL_BLOCKS)
    if not given.isdecimal() or int(given) == 0:
        raise ValueError(f"NCCL_MAX_CTAS={given} is not a positive whole number. Correct it, or unset it.")
    return int(given)


def add_parts(parts: Array, dtype: str, bias: Array | None, addend: Array | None) -> Array:
    """Return `parts.sum(0) + bias + addend`, taken in float32."""
    if parts.shape[0] == 1 and bias is None and addend is None and dtype_name(parts.dtype) == dtype:
        return parts.squeeze(0)
    if parts.shape[0] > MAX_PARTS:
        parts, addend = parts[:MAX_PARTS], add_parts(parts[MAX_PARTS:], "float32", None, addend)
    return ops_for(parts).run("sum", {"parts": parts, "bias": bias, "addend": addend}, dtype=dtype)["out"]


class Collective(Bound):
    """Implements `core.communicator.Comm`. The other backends extend it, and fall back to it."""

    def __init__(self, group: AsyncGroup, terms: str) -> None:
        self.group, self.terms, self.ops = group, Terms(terms), ops_on(group.device)
        self.size, self.rank = group.size, group.rank
        self._in_flight = 0

    @property
    def spare_processors(self) -> int:
        return nccl_blocks() if self._in_flight else 0

    def all_gather_matmul(
        self, x: Matrix, w: Operand, dtype: str, bias: Array | None = None, keep: bool = True
    ) -> tuple[Array, Matrix | None]:
        whole = self._gather(x, describe_gather(x, self.terms))()
        return self._multiply_rows(whole, w, dtype, bias), whole if keep else None

    def matmul_reduce_scatter(
        self,
        a: Operand,
        b: Operand,
        dtype: str,
        bias: Array | None = None,
        addend: Array | None = None,
        partial: Array | None = None,
    ) -> Wait[Array]:
        call = describe_sum("matmul_reduce_scatter", a, b, dtype, self.terms)
        return self._sum(True, a, b, dtype, bias, addend, partial, call)

    def matmul_all_reduce(
        self,
        a: Operand,
        b: Operand,
        dtype: str,
        bias: Array | None = None,
        addend: Array | None = None,
        partial: Array | None = None,
    ) -> Wait[Array]:
        call = describe_sum("matmul_all_reduce", a, b, dtype, self.terms)
        return self._sum(False, a, b, dtype, bias, addend, partial, call)

    def all_gather(self, x: Matrix) -> Wait[Matrix]:
        return self._gather(x, describe_gather(x, self.terms))

    def all_reduce_max(self, bits: Array) -> Array:
        def reduce(bits: Array, call: Description) -> Array:
            return self.group.all_reduce(bits.clone(), call, ReduceOp.MAX)()

        call = Description("a maximum of int32", list(bits.shape), self.terms)
        return at_replay(self.ops, reduce, bits, call, like=Placeholder(bits.shape, "int32"))

    def _multiply_rows(self, x: Matrix, w: Operand, dtype: str, bias: Array | None) -> Array:
        return gemm(
            self.ops, left_operand(self.ops, x, w), w, dtype, bias, spare_processors=self.spare_processors
        )

    def _gather(self, x: Matrix, call: Description | None) -> Wait[Matrix]:
        wait = self._start(self.group.all_gather, message_of(x), call, like=self._gathered(x))
        return lambda: with_message(x, wait())

    def _gathered(self, x: Matrix) -> Placeholder:
        message = message_of(x)
        return Placeholder([message.shape[0] * self.size, message.shape[1]], self.ops.dtype(message))

    def _sum(
        self,
        scatters: bool,
        a: Operand,
        b: Operand,
        dtype: str,
        bias: Array | None,
        addend: Array | None,
        partial: Array | None,
        call: Description | None,
    ) -> Wait[Array]:
        def start(
            product: Array, bias: Array | None, addend: Array | None, call: Description | None
        ) -> Wait[Array]:
            wait = (self.group.reduce_scatter if scatters else self.group.all_reduce)(product, call)
            return lambda: add_parts(wait() if scatters else wait().unsqueeze(0), dtype, bias, addend)

        product = gemm(
            self.ops, a, b, partial_dtype(dtype), None, partial, spare_processors=self.spare_processors
        )
        return self._start(start, product, bias, addend, call, like=self._summed(scatters, a, b, dtype))

    def _summed(self, scatters: bool, a: Operand, b: Operand, dtype: str) -> Placeholder:
        return Placeholder([a.rows // self.size if scatters else a.rows, b.rows], dtype)

    def _start(self, start: Callable[..., Wait[Any]], *arguments: Any, like: Any) -> Wait[Any]:
        """Call `start` with real tensors. It returns a function that waits for a result shaped `like` this."""
        started = at_replay(self.ops, start, *arguments)
        self._in_flight += 1

        def wait() -> Any:
            self._in_flight -= 1
            return at_replay(self.ops, lambda finish: finish(), started, like=like)

        return wait


class Untraced(Collective):
    """The base of backends that decide at each call, say by the number of tokens, which a trace can't."""

    def using(self, ops: Ops) -> Any:
        return _Deferred(super().using(ops.target), ops) if isinstance(ops, Tracer) else super().using(ops)


class _Deferred(Collective):
    """Traces each fused operation as one callback to the backend."""

    def __init__(self, backend: Collective, tracer: Tracer) -> None:
        vars(self).update(vars(backend), ops=tracer)
        self._backend = backend

    def all_gather_matmul(
        self, x: Matrix, w: Operand, dtype: str, bias: Array | None = None, keep: bool = True
    ) -> tuple[Array, Matrix | None]:
        def run(*arguments: Any) -> tuple[Array, Array | None]:
            y, gathered = self._backend.all_gather_matmul(*arguments)
            return y, message_of(gathered)

        like = Placeholder([x.shape[0] * self.size, w.rows], dtype), self._gathered(x) if keep else None
        y, message = at_replay(self.ops, run, x, w, dtype, bias, keep, like=like)
        return y, with_message(x, message) if keep else None

    def _sum(self, scatters: bool, a: Operand, b: Operand, dtype: str, *rest: Any) -> Wait[Array]:
        start = self._backend.matmul_reduce_scatter if scatters else self._backend.matmul_all_reduce
        return self._start(start, a, b, dtype, *rest[:-1], like=self._summed(scatters, a, b, dtype))
