"""The `pipelined` backend: the standard collectives in chunks, each in flight during another's GEMM."""

from __future__ import annotations

import functools
from dataclasses import replace
from itertools import pairwise

import paddle

from paddle_fp4.comm.async_group import AsyncGroup, Wait
from paddle_fp4.comm.collective import SumArgs, Untraced
from paddle_fp4.core.agreement import CallContext, Description, describe_gather
from paddle_fp4.core.operand import Operand
from paddle_fp4.core.protocols import Array
from paddle_fp4.core.tensor import Matrix, message_of, with_message
from paddle_fp4.paddle_api.kernels import empty
from paddle_fp4.paddle_api.tensors import copy_into, row_view

MAX_CHUNKS = 8
# Below these, a collective is all latency and a GEMM spends its time reading the weight.
MIN_CHUNK_BYTES = 128 * 1024  # that a rank sends
MIN_CHUNK_ROWS = 1024


def split(rows: int, copies: int, sent_bytes: float) -> list[tuple[int, int]]:
    """Divide `rows` into chunks. A chunk's GEMM takes `copies` such ranges, one of each rank."""
    count = min(MAX_CHUNKS, rows, rows * copies // MIN_CHUNK_ROWS, int(sent_bytes // MIN_CHUNK_BYTES))
    count = max(count, 1)
    return list(pairwise(rows * i // count for i in range(count + 1)))


def _rows_of_each(x: Array | None, copies: int, start: int, stop: int) -> Array:
    """Return these rows of each of the equal parts of `x`, in a few ops whatever their number."""
    if x is None:
        return None
    if copies == 1:
        return x[start:stop]
    rows, *row_shape = x.shape
    by_part = x.reshape([copies, rows // copies, *row_shape])
    return by_part[:, start:stop].reshape([copies * (stop - start), *row_shape])


def _in_chunks(call: Description, count: int) -> Description:
    """Ranks that cut their messages differently must not pass for making the same call."""
    return replace(call, operation=f"{count} chunks of {call.operation}")


class Pipelined(Untraced):
    """Only an operation's first chunk carries its description: that fixes the sizes of the rest."""

    name = "pipelined"

    def __init__(self, group: AsyncGroup, context: CallContext, all_are_native: bool) -> None:
        super().__init__(group, context)
        self._all_are_native = all_are_native

    def all_gather_matmul(
        self,
        x: Matrix,
        w: Operand,
        dtype: str,
        bias: Array | None = None,
        keep: bool = True,
        is_gradient: bool = False,
    ) -> tuple[Array, Matrix | None]:
        message, call = message_of(x), describe_gather(x, self.context, is_gradient)
        chunks = split(x.shape[0], self.size, x.shape[0] * self.size * call.bytes_per_token)
        if len(chunks) == 1 or not self._can_slice(message):
            return super().all_gather_matmul(x, w, dtype, bias, keep, is_gradient)
        # Each chunk is in flight under a description of its own.
        waits = [
            self._gather(with_message(x, message[start:stop]), _in_chunks(call, len(chunks)), start > 0)
            for start, stop in chunks
        ]
        messages, products = [], []
        for wait in waits:
            rows = wait()
            products.append(self._multiply_rows(rows, w, dtype, bias))
            if keep:
                messages.append(message_of(rows))
        return self._in_rank_order(products), with_message(x, self._in_rank_order(messages)) if keep else None

    def _sum(self, args: SumArgs) -> Wait[Array]:
        a, cols, call = args.a, args.b.rows, self._describe(args)
        copies = self.size if args.scatters else 1
        chunks = split(-(-a.rows // self.size), self.size, a.rows * call.bytes_per_token)
        if not args.scatters:
            # Whole multiples of the ranks, so that only the last chunk may need padding.
            chunks = [(start * self.size, min(stop * self.size, a.rows)) for start, stop in chunks]
        if len(chunks) == 1 or not a.has_separate_rows or not self._can_slice(a.values):
            return super()._sum(args)
        call = _in_chunks(call, len(chunks))

        def start_chunk(start: int, stop: int) -> Wait[Wait[Array]]:
            select = functools.partial(_rows_of_each, copies=copies, start=start, stop=stop)
            part = self._own_part(replace(args, a=a.select_rows(select), partial=select(args.partial)))
            return self._start_reduction(part, cols, args.scatters, None if start else call)

        def finish() -> Array:
            waits.append(second_half())
            # Each chunk is put in place while the later ones are still arriving.
            total = None
            for wait, (start, stop) in zip(waits, chunks, strict=True):
                addend = _rows_of_each(args.addend, 1, start, stop)
                rows = self._finish_sum(wait(), cols, args.dtype, args.bias, addend)
                if total is None:
                    total = empty(self._summed(args).shape, rows)
                copy_into(row_view(total, start, stop), rows, False)
            return total

        waits: list[Wait[Array]] = []
        first, *later = chunks
        second_half = start_chunk(*first)
        tracked = self._track(call, finish)
        for chunk in later:
            # A chunk's first half has had the next chunk's GEMM to arrive in.
            previous, second_half = second_half, start_chunk(*chunk)
            waits.append(previous())
        return tracked

    def _can_slice(self, x: Array) -> bool:
        """An NPU would slice and join uint8 on the host, which costs more than chunks gain."""
        return self._all_are_native or self.ops.dtype(x) != "uint8"

    def _in_rank_order(self, chunks: list[Array]) -> Array:
        """Each chunk holds some rows of every rank. Put each rank's rows together."""
        rows, width = sum(chunk.shape[0] for chunk in chunks), chunks[0].shape[1]
        by_rank = [chunk.reshape([self.size, chunk.shape[0] // self.size, width]) for chunk in chunks]
        return paddle.concat(by_rank, 1).reshape([rows, width])
