"""`AsyncGroup` on gloo, which blocks, and has neither reduce-scatter nor all-to-all."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

import numpy as np
import paddle

from paddle_fp4.comm.async_group import (
    TEXT_BYTES,
    AsyncGroup,
    Wait,
    bytes_of,
    count_sent,
    read_texts,
    text_tensor,
)
from paddle_fp4.core.agreement import CommError, Description, check_same
from paddle_fp4.core.meter import meter
from paddle_fp4.ops.portable import reinterpret
from paddle_fp4.paddle_api.kernels import empty
from paddle_fp4.paddle_api.tensors import row_view

GLOO_TIMEOUT = 30  # seconds; Paddle has no setting for it
MIN_SWAP_BYTES = 1 << 16  # below this, two gloo ranks gain nothing from sending both ways at once


class GlooGroup(AsyncGroup):
    """gloo's collectives block, so one thread runs them, in the order in which they were started.

    gloo aborts the process when sizes differ between ranks, so they first compare their `call`.
    """

    def __init__(self, group: Any) -> None:
        super().__init__(group)
        self._failure: str | None = None
        self._thread = futures.ThreadPoolExecutor(1, f"paddle_fp4 gloo {group.id}")

    @property
    def device(self) -> str:
        return "cpu"

    def abandon(self) -> None:
        # A wait would block, and the thread keeps the tensors alive.
        self.in_flight, self.calls_in_flight = {}, ()

    def reduce_scatter(self, partial: paddle.Tensor, call: Description | None) -> Wait[paddle.Tensor]:
        # gloo has none. Exchanging the parts moves as few bytes as one would.
        return self.exchange_parts(partial, call)

    def all_gather(self, shard: paddle.Tensor, call: Description | None) -> Wait[paddle.Tensor]:
        if not self._can_swap(bytes_of(shard)):
            return super().all_gather(shard, call)
        wait = self._swap(shard, shard, call)
        return lambda: wait().reshape([-1, *shard.shape[1:]])

    def exchange_parts(self, part: paddle.Tensor, call: Description | None) -> Wait[paddle.Tensor]:
        if self._can_swap(bytes_of(part) // 2):
            half = part.shape[0] // 2
            halves = [row_view(part, 0, half), row_view(part, half, 2 * half)]
            return self._swap(halves[1 - self.rank], halves[self.rank], call)
        parts = self._empty_parts(part)
        # Indexing would give copies where stride kernels are off.
        slots = [row_view(parts, root, root + 1) for root in range(self.size)] if parts.size else []

        def scatter_from_each() -> None:
            for root, slot in enumerate(slots):
                self._process_group.scatter_tensor(slot, part, root, True)

        count_sent(part, (self.size - 1) / self.size, call)
        return self._start(scatter_from_each, parts, call)

    def _can_swap(self, nbytes: int) -> bool:
        return self.size == 2 and nbytes >= MIN_SWAP_BYTES and nbytes % 4 == 0

    def _swap(
        self, sent: paddle.Tensor, kept: paddle.Tensor, call: Description | None
    ) -> Wait[paddle.Tensor]:
        """Send a tensor to the one other rank. The result stacks `kept` and what comes back, by rank.

        Of gloo's collectives only all-reduce keeps both directions of a link busy: scatters take turns, and
        an all-gather's "ready to receive" queues behind its data. So the ranks add their messages as wrapping
        integers, which sends no more bytes, and each subtracts its own.
        """
        own, kept_words = (reinterpret(x.contiguous().reshape([-1]), "int32") for x in (sent, kept))
        wait = self.all_reduce(own.clone(), call)

        def finish() -> paddle.Tensor:
            received = wait().subtract_(own)
            by_rank = [kept_words, received] if self.rank == 0 else [received, kept_words]
            return reinterpret(paddle.concat(by_rank), sent.dtype).reshape([2, *sent.shape])

        return finish

    def all_to_all(
        self, rows: paddle.Tensor, sent: list[int], received: list[int], call: Description
    ) -> Wait[paddle.Tensor]:
        # gloo has no all-to-all, and its scatter takes equal parts. So each rank pads its own to the largest.
        with meter.paused():
            counts = self.all_gather(paddle.to_tensor([[sent, received]], "int64", "cpu"), call)().numpy()
        all_sent, all_received = counts.transpose(1, 0, 2)
        mismatches = np.argwhere(all_sent != all_received.T)
        if len(mismatches):
            source, target = mismatches[0]
            raise CommError(
                f"Rank {source} of the group sends {all_sent[source, target]} rows to rank {target}, which "
                f"expects {all_received[target, source]}."
            )
        widths = all_sent.max(1).tolist()
        starts = np.cumsum(sent) - sent
        # The padding repeats whichever rows come next.
        places = np.minimum(starts[:, None] + np.arange(widths[self.rank]), sum(sent) - 1).ravel()
        padded = rows.gather(paddle.to_tensor(places, place="cpu")) if len(places) else None
        slots = {root: empty([width, rows.shape[1]], rows) for root, width in enumerate(widths) if width}

        def scatter() -> None:
            for root, slot in slots.items():
                self._process_group.scatter_tensor(slot, padded if root == self.rank else slot, root, True)

        finish = self._launch(scatter, None)

        def wait() -> paddle.Tensor:
            finish()
            parts = [row_view(slot, 0, received[root]) for root, slot in slots.items() if received[root]]
            return paddle.concat(parts) if parts else empty([0, rows.shape[1]], rows)

        return wait

    def _launch(self, collective: Callable[[], Any] | None, call: Description | None) -> Wait[object]:
        if self._failure:
            raise CommError(f"This group can't be used after an earlier error. {self._failure}")
        if call:
            self.timeout = call.context.timeout
        seconds = self.timeout
        own_text = text_tensor(str(call), "cpu") if call else None
        texts = None if own_text is None else empty([self.size * TEXT_BYTES], own_text)

        def job() -> None:
            if texts is not None:
                self._process_group.all_gather_into_tensor(texts, own_text, True)
                check_same(read_texts(texts))
            if collective:
                collective()

        done = self._thread.submit(self._run, job)

        def wait() -> None:
            try:
                done.result(seconds)
            except futures.TimeoutError:
                self._failure = self._timeout_message(f"{seconds:g} s (FLAGS_FP4_COMM_TIMEOUT)")
                raise CommError(self._failure) from None

        return wait

    def _run(self, job: Callable[[], None]) -> None:
        if self._failure is None:
            start = time.monotonic()
            try:
                return job()
            except Exception as error:
                self._failure = self._explain(error, time.monotonic() - start)
        raise CommError(self._failure)

    def _explain(self, error: Exception, seconds: float) -> str:
        if isinstance(error, CommError):
            return str(error)
        # Paddle's gloo says "TIMEOUT" for a closed connection too, so only the clock tells them apart.
        if seconds >= GLOO_TIMEOUT:
            return self._timeout_message(f"gloo's own limit of {GLOO_TIMEOUT} s")
        return (
            f"A rank of the group {self.paddle_group.ranks} has died or given up waiting. gloo says: {error}"
        )

    def _timeout_message(self, limit: str) -> str:
        return (
            f"A rank of the group {self.paddle_group.ranks} did not make this call within {limit}. "
            "It is stuck, has skipped the call, or uses another backend."
        )
