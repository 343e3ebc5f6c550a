"""The `pipelined` backend: the standard collectives in chunks, each in flight during another's GEMM."""

from __future__ import annotations

import functools
from itertools import pairwise

import paddle

from paddle_fp4.comm.async_group import Wait
from paddle_fp4.comm.collective import Untraced
from paddle_fp4.core.agreement import Description, describe_gather
from paddle_fp4.core.linear import partial_dtype
from paddle_fp4.core.operand import Operand
from paddle_fp4.core.protocols import ITEM_BYTES, Array
from paddle_fp4.core.tensor import Matrix, message_of, nbytes, with_message

MAX_CHUNKS = 8
# Below these, a collective is all latency and a GEMM spends its time reading the weight.
MIN_CHUNK_BYTES = 256 * 1024
MIN_CHUNK_ROWS = 1024


def split(rows: int, copies: int, total_bytes: int) -> list[tuple[int, int]]:
    """Divide `rows` into chunks. A chunk's GEMM takes `copies` such ranges, one of each rank."""
    count = max(1, min(MAX_CHUNKS, rows, rows * copies // MIN_CHUNK_ROWS, total_bytes // MIN_CHUNK_BYTES))
    return list(pairwise(rows * i // count for i in range(count + 1)))


def _of_each(x: Array | None, copies: int, start: int, stop: int) -> Array:
    """Return these rows of each of the equal parts of `x`, in a few ops whatever their number."""
    if x is None or copies == 1:
        return None if x is None else x[start:stop]
    return x.reshape([copies, -1, *x.shape[1:]])[:, start:stop].reshape([-1, *x.shape[1:]])


class Pipelined(Untraced):
    """Only an operation's first chunk carries its description: that fixes the sizes of the rest."""

    def all_gather_matmul(
        self, x: Matrix, w: Operand, dtype: str, bias: Array | None = None, keep: bool = True
    ) -> tuple[Array, Matrix | None]:
        message, call = message_of(x), describe_gather(x, self.terms)
        chunks = split(x.shape[0], self.size, self.size * nbytes(self.ops, message))
        if len(chunks) == 1 or w.rows == 0 or not self._can_slice(message):
            return super().all_gather_matmul(x, w, dtype, bias, keep)
        waits = [
            self._gather(with_message(x, message[start:stop]), None if start else call)
            for start, stop in chunks
        ]
        messages, products = [], []
        for wait in waits:
            rows = wait()
            messages.append(message_of(rows))
            products.append(self._multiply_rows(rows, w, dtype, bias))
        return self._in_rank_order(products), with_message(x, self._in_rank_order(messages)) if keep else None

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
        copies = self.size if scatters else 1
        chunks = split(a.rows // copies, copies, a.rows * b.rows * ITEM_BYTES[partial_dtype(dtype)])
        if len(chunks) == 1 or not a.has_separate_rows or a.depth == 0 or not self._can_slice(a.values):
            return super()._sum(scatters, a, b, dtype, bias, addend, partial, call)
        waits: list[Wait[Array]] = []
        for start, stop in chunks:
            select = functools.partial(_of_each, copies=copies, start=start, stop=stop)
            rows, terms = a.select_rows(select), (_of_each(addend, 1, start, stop), select(partial))
            waits.append(super()._sum(scatters, rows, b, dtype, bias, *terms, None if waits else call))
        return lambda: paddle.concat([wait() for wait in waits])

    def _can_slice(self, x: Array) -> bool:
        """An NPU would slice and join uint8 on the host, which costs more than chunks gain."""
        return self.ops.native or self.ops.dtype(x) != "uint8"

    def _in_rank_order(self, chunks: list[Array]) -> Array:
        """Each chunk holds some rows of every rank. Put each rank's rows together."""
        width = chunks[0].shape[1]
        return paddle.concat([chunk.reshape([self.size, -1, width]) for chunk in chunks], 1).reshape(
            [-1, width]
        )
