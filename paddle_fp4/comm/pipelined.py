"""The `pipelined` backend: the standard collectives in chunks, each in flight during another's GEMM."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import paddle

from paddle_fp4.comm.collective import Collective, partial_dtype
from paddle_fp4.comm.rows import concat_rows, gather_rows, ops_of, slice_rows
from paddle_fp4.comm.wire import Wait
from paddle_fp4.core.agreement import describe_gather, describe_sum
from paddle_fp4.core.operand import Operand, gemm, left_operand
from paddle_fp4.core.protocols import ITEM_BYTES, Array
from paddle_fp4.core.tensor import Matrix, nbytes

MAX_CHUNKS = 8
# Below these, a collective is all latency and a GEMM spends its time reading the weight.
MIN_CHUNK_BYTES = 256 * 1024
MIN_CHUNK_ROWS = 1024


def split(rows: int, copies: int, total_bytes: int) -> list[tuple[int, int]]:
    """Divide `rows` into chunks. A chunk's GEMM takes `copies` such ranges, one of each rank."""
    count = max(1, min(MAX_CHUNKS, rows, rows * copies // MIN_CHUNK_ROWS, total_bytes // MIN_CHUNK_BYTES))
    return list(pairwise(rows * i // count for i in range(count + 1)))


def _concat_operands(pieces: list[Operand], like: Operand) -> Operand:
    values = paddle.concat([piece.values for piece in pieces], axis=int(like.transposed))
    if like.scales is None or like.scales.shape[0] == 1:
        return replace(like, values=values)
    return replace(like, values=values, scales=paddle.concat([piece.scales for piece in pieces]))


class Pipelined(Collective):
    """Only an operation's first chunk carries its description: that fixes the sizes of the rest."""

    def all_gather_matmul(
        self, x: Matrix, w: Operand, dtype: str, bias: Array | None = None, keep: bool = True
    ) -> tuple[Array, Matrix | None]:
        ops = ops_of(x)
        chunks = split(x.shape[0], self.size, self.size * nbytes(ops, x))
        if len(chunks) == 1:
            return super().all_gather_matmul(x, w, dtype, bias, keep)
        waits = [
            gather_rows(
                self.wire, slice_rows(x, start, stop), None if start else describe_gather(x, self.terms)
            )
            for start, stop in chunks
        ]
        gathered, products = [], []
        for wait in waits:
            gathered.append(wait())
            products.append(gemm(ops, left_operand(ops, gathered[-1], w), w, dtype, bias))
        return self._in_rank_order(products), self._in_rank_order(gathered) if keep else None

    def matmul_reduce_scatter(
        self, a: Operand, b: Operand, dtype: str, bias: Array | None = None, addend: Array | None = None
    ) -> Wait[Array]:
        share = a.rows // self.size
        chunks = split(share, self.size, a.rows * b.rows * ITEM_BYTES[partial_dtype(dtype)])
        if len(chunks) == 1:
            return super().matmul_reduce_scatter(a, b, dtype, bias, addend)
        call, waits = describe_sum("matmul_reduce_scatter", a, b, dtype, self.terms), []
        for start, stop in chunks:
            rows = _concat_operands([a.slice_rows(s + start, s + stop) for s in range(0, a.rows, share)], a)
            extra = None if addend is None else addend[start:stop]
            waits.append(self._reduce_scatter(rows, b, dtype, bias, extra, None if start else call))
        return lambda: paddle.concat([wait() for wait in waits])

    def matmul_all_reduce(
        self, a: Operand, b: Operand, dtype: str, bias: Array | None = None, addend: Array | None = None
    ) -> Wait[Array]:
        chunks = split(a.rows, 1, a.rows * b.rows * ITEM_BYTES[partial_dtype(dtype)])
        if len(chunks) == 1:
            return super().matmul_all_reduce(a, b, dtype, bias, addend)
        call, waits = describe_sum("matmul_all_reduce", a, b, dtype, self.terms), []
        for start, stop in chunks:
            extra = None if addend is None else addend[start:stop]
            waits.append(
                self._all_reduce(a.slice_rows(start, stop), b, dtype, bias, extra, None if start else call)
            )
        return lambda: paddle.concat([wait() for wait in waits])

    def _in_rank_order(self, chunks: list[Matrix]) -> Matrix:
        """Each chunk holds some rows of every rank. Put each rank's rows together."""
        shares = [(chunk, chunk.shape[0] // self.size) for chunk in chunks]
        return concat_rows([slice_rows(c, r * n, (r + 1) * n) for r in range(self.size) for c, n in shares])
