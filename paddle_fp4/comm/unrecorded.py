"""Lets a recorded pass use a backend that looks at the number of tokens, and so decides at each call."""

from __future__ import annotations

from typing import Any

from paddle_fp4.comm.collective import Collective
from paddle_fp4.comm.wire import Wait
from paddle_fp4.core.operand import Operand
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.tensor import Matrix, message_of, with_message
from paddle_fp4.core.tracing.pytree import Placeholder
from paddle_fp4.core.tracing.tracer import Tracer, at_replay


class Unrecorded(Collective):
    """The base of such backends."""

    def using(self, ops: Ops) -> Any:
        return _Deferred(super().using(ops.target), ops) if isinstance(ops, Tracer) else super().using(ops)


class _Deferred(Collective):
    """Records each fused operation as one call of the backend."""

    def __init__(self, backend: Collective, recorder: Tracer) -> None:
        vars(self).update(vars(backend), ops=recorder)
        self._backend = backend

    def all_gather_matmul(
        self, x: Matrix, w: Operand, dtype: str, bias: Array | None = None, keep: bool = True
    ) -> tuple[Array, Matrix | None]:
        def run(*arguments: Any) -> tuple[Array, Array | None]:
            y, whole = self._backend.all_gather_matmul(*arguments)
            return y, message_of(whole)

        like = Placeholder([x.shape[0] * self.size, w.rows], dtype), self._gathered(x) if keep else None
        y, message = at_replay(self.ops, run, x, w, dtype, bias, keep, like=like)
        return y, with_message(x, message) if keep else None

    def _sum(self, scatters: bool, a: Operand, b: Operand, dtype: str, *rest: Any) -> Wait[Array]:
        start = self._backend.matmul_reduce_scatter if scatters else self._backend.matmul_all_reduce
        return self._start(start, a, b, dtype, *rest[:-1], like=self._summed(scatters, a, b, dtype))
