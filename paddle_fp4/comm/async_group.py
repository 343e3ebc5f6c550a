"""Paddle's collectives with one asynchronous interface: each returns a function that waits for it."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Callable
from concurrent import futures
from functools import cache, cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np
import paddle

from paddle_fp4.config.options import DEFAULT_TIMEOUT
from paddle_fp4.core.agreement import CommError, Description, check_same
from paddle_fp4.core.meter import meter
from paddle_fp4.ops.portable import reinterpret
from paddle_fp4.paddle_api.fleet import ReduceOp
from paddle_fp4.paddle_api.kernels import empty
from paddle_fp4.paddle_api.tensors import row_view

T = TypeVar("T")
Wait = Callable[[], T]

TEXT_BYTES = 1024  # of a text that ranks exchange
GLOO_TIMEOUT = 30  # seconds; Paddle has no setting for it
MIN_SWAP_BYTES = 1 << 16  # below this, two gloo ranks gain nothing from sending both ways at once
# Bytes a second that a GPU is taken to send: over NVLink, and over PCIe or a network.
FAST_LINK_RATE, SLOW_LINK_RATE = 250e9, 25e9


@lru_cache(maxsize=256)
def _text_tensor(text: str, device: str) -> paddle.Tensor:
    """Return `text` as a tensor of TEXT_BYTES. A longer one is cut, and ends in a hash of the whole."""
    data = text.encode()
    if len(data) > TEXT_BYTES:
        data = data[: TEXT_BYTES - 20] + b"... " + hashlib.sha256(data).hexdigest()[:16].encode()
    return paddle.to_tensor(np.frombuffer(data.ljust(TEXT_BYTES, b"\0"), np.uint8), place=device)


def _read_texts(texts: paddle.Tensor) -> list[str]:
    rows = texts.numpy().reshape(-1, TEXT_BYTES)
    return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in rows]


def _nbytes(tensor: paddle.Tensor) -> int:
    return int(math.prod(tensor.shape) * tensor.element_size())


def _count(tensor: paddle.Tensor, copies: float, call: Description | None) -> None:
    """Count a collective in which this rank sends the tensor's bytes so many times."""
    meter.count_sent(round(_nbytes(tensor) * copies), call.bf16_bytes if call else 0)


class AsyncGroup:
    """A group whose collectives run on a stream of their own: NCCL and HCCL.

    `call` describes the operation that a collective belongs to. Only gloo compares it between ranks: here
    that would make the host wait for the device.
    """

    def __init__(self, group: Any) -> None:
        self.paddle_group = group
        self.size: int = group.nranks
        self.rank: int = group.rank
        self.in_flight = 0  # started and not yet waited for
        self.timeout = DEFAULT_TIMEOUT  # of the operation under way
        self._process_group = group.process_group

    @property
    def device(self) -> str:
        return str(paddle.get_device())

    @cached_property
    def link_rate(self) -> float:
        """Guess how fast this rank sends. It decides only whether a GEMM makes room for a collective."""
        endpoints = paddle.distributed.ParallelEnv().trainer_endpoints
        if not self.device.startswith("gpu") or len(endpoints) <= max(self.paddle_group.ranks):
            return SLOW_LINK_RATE
        hosts = {endpoints[rank].rpartition(":")[0] for rank in self.paddle_group.ranks}
        has_nvlink = len(hosts) == 1 and "PCIe" not in paddle.device.cuda.get_device_name()
        return FAST_LINK_RATE if has_nvlink else SLOW_LINK_RATE

    def exchange(self, text: str) -> list[str]:
        """Return every rank's short text."""
        with meter.paused():
            return _read_texts(self.all_gather(_text_tensor(text, self.device), None)())

    def first_reason(self, reason: str | None) -> str | None:
        """Return the first reason that any rank gives for a fall-back, so that all ranks decide alike."""
        return next(filter(None, self.exchange(reason or "")), None)

    def all_gather(self, shard: paddle.Tensor, call: Description | None) -> Wait[paddle.Tensor]:
        shard = shard.contiguous()
        whole = empty([self.size * shard.shape[0], *shard.shape[1:]], shard)
        _count(shard, self.size - 1, call)
        return self._start(
            lambda: self._process_group.all_gather_into_tensor(whole, shard, False), whole, call
        )

    def reduce_scatter(self, partial: paddle.Tensor, call: Description | None) -> Wait[paddle.Tensor]:
        """The result is [parts, rows / size, cols]. The caller adds the parts, of which NCCL leaves one."""
        rows, cols = partial.shape
        own = empty([rows // self.size, cols], partial)
        _count(own, self.size - 1, call)
        wait = self._start(
            lambda: self._process_group.reduce_scatter_tensor(own, partial, ReduceOp.SUM, False), own, call
        )
        return lambda: wait().unsqueeze(0)

    def exchange_parts(self, part: paddle.Tensor, call: Description | None) -> Wait[paddle.Tensor]:
        """Send each rank its equal share of the rows. The result is [size, rows / size, cols], by sender."""
        rows, cols = part.shape
        counts = [rows // self.size] * self.size
        received = empty([rows, cols], part)
        _count(part, (self.size - 1) / self.size, call)
        wait = self._start(lambda: self._all_to_all(received, part, counts, counts), received, call)
        return lambda: wait().reshape([self.size, -1, cols]) if rows * cols else self._empty_parts(part)

    def all_reduce(
        self, tensor: paddle.Tensor, call: Description | None, op: Any = ReduceOp.SUM
    ) -> Wait[paddle.Tensor]:
        """Start a reduction in place."""
        _count(tensor, 2 * (self.size - 1) / self.size, call)
        return self._start(lambda: self._process_group.all_reduce(tensor, op, False), tensor, call)

    def all_to_all(
        self, rows: paddle.Tensor, sent: list[int], received: list[int], call: Description
    ) -> Wait[paddle.Tensor]:
        """`sent` and `received` count the rows for each rank. A rank with no rows must call too."""
        rows, out = rows.contiguous(), empty([sum(received), rows.shape[1]], rows)
        finish = self._launch(lambda: self._all_to_all(out, rows, sent, received), call)

        def wait() -> paddle.Tensor:
            finish()
            return out

        return wait

    def _all_to_all(
        self, out: paddle.Tensor, rows: paddle.Tensor, sent: list[int], received: list[int]
    ) -> Any:
        return paddle.distributed.alltoall_single(out, rows, sent, received, self.paddle_group, sync_op=False)

    def _empty_parts(self, part: paddle.Tensor) -> paddle.Tensor:
        rows, cols = part.shape
        return empty([self.size, rows // self.size, cols], part)

    def _start(
        self, collective: Callable[[], Any], result: paddle.Tensor, call: Description | None
    ) -> Wait[paddle.Tensor]:
        finish = self._launch(None if 0 in result.shape else collective, call)
        self.in_flight += 1

        def wait() -> paddle.Tensor:
            self.in_flight -= 1
            finish()
            return result

        return wait

    def _launch(self, collective: Callable[[], Any] | None, call: Description | None) -> Wait[object]:
        if collective is None:
            return lambda: None
        task = collective()

        # `collective` holds the input, which must stay alive while the other stream reads it.
        def wait(_keep_alive: object = collective) -> None:
            task.wait()

        return wait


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

    def reduce_scatter(self, partial: paddle.Tensor, call: Description | None) -> Wait[paddle.Tensor]:
        # gloo has none. Exchanging the parts moves as few bytes as one would.
        return self.exchange_parts(partial, call)

    def all_gather(self, shard: paddle.Tensor, call: Description | None) -> Wait[paddle.Tensor]:
        if not self._can_swap(_nbytes(shard)):
            return super().all_gather(shard, call)
        wait = self._swap(shard, shard, call)
        return lambda: wait().reshape([-1, *shard.shape[1:]])

    def exchange_parts(self, part: paddle.Tensor, call: Description | None) -> Wait[paddle.Tensor]:
        if self._can_swap(_nbytes(part) // 2):
            half = part.shape[0] // 2
            halves = [row_view(part, 0, half), row_view(part, half, 2 * half)]
            return self._swap(halves[1 - self.rank], halves[self.rank], call)
        parts = self._empty_parts(part)
        # Indexing would give copies where stride kernels are off.
        slots = [row_view(parts, root, root + 1) for root in range(self.size)] if parts.size else []

        def scatter_from_each() -> None:
            for root, slot in enumerate(slots):
                self._process_group.scatter_tensor(slot, part, root, True)

        _count(part, (self.size - 1) / self.size, call)
        return self._start(scatter_from_each, parts, call)

    def _can_swap(self, nbytes: int) -> bool:
        return self.size == 2 and nbytes >= MIN_SWAP_BYTES and nbytes % 4 == 0

    def _swap(
        self, sent: paddle.Tensor, kept: paddle.Tensor, call: Description | None
    ) -> Wait[paddle.Tensor]:
        """Send a tensor to the one other rank. The result stacks `kept` and what comes back, by rank.

        Of gloo's collectives only all-reduce keeps both directions of a link busy: scatters take turns, and an
        all-gather's "ready to receive" queues behind its data. So the ranks add their messages as wrapping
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
        own_text = _text_tensor(str(call), "cpu") if call else None
        texts = None if own_text is None else empty([self.size * TEXT_BYTES], own_text)

        def job() -> None:
            if texts is not None:
                self._process_group.all_gather_into_tensor(texts, own_text, True)
                check_same(_read_texts(texts))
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


@cache
def async_group_of(group: Any) -> AsyncGroup:
    return GlooGroup(group) if group.backend == "GLOO" else AsyncGroup(group)
