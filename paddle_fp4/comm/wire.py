"""Paddle's standard collectives, started now and waited for later."""

from __future__ import annotations

import hashlib
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle.base.core import ReduceOp

from paddle_fp4.core.agreement import CommError, check_same, timeout

T = TypeVar("T")
Wait = Callable[[], T]

NOTE_BYTES = 1024


@lru_cache(maxsize=256)
def _note(text: str, device: str) -> paddle.Tensor:
    """Return `text` in a size that every rank expects. A longer one ends in a digest of the whole."""
    data = text.encode()
    if len(data) > NOTE_BYTES:
        data = data[: NOTE_BYTES - 20] + b"... " + hashlib.sha256(data).hexdigest()[:16].encode()
    return paddle.to_tensor(np.frombuffer(data.ljust(NOTE_BYTES, b"\0"), np.uint8), place=device)


def _read_notes(notes: paddle.Tensor) -> list[str]:
    rows = notes.numpy().reshape(-1, NOTE_BYTES)
    return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in rows]


def _empty(shape: list[int], like: paddle.Tensor) -> paddle.Tensor:
    return paddle._C_ops.empty(shape, like.dtype, like.place)


class Wire:
    """A group whose collectives run on a stream of their own: NCCL and HCCL.

    `call` describes the operation that a collective opens. It is not sent here, since comparing it
    would make the host wait for the device.
    """

    def __init__(self, group: Any) -> None:
        self.group = group
        self.size: int = group.nranks
        self.rank: int = group.rank
        self._process_group = group.process_group

    @property
    def device(self) -> str:
        return str(paddle.get_device())

    def exchange(self, text: str) -> list[str]:
        """Return every rank's short text."""
        return _read_notes(self.all_gather(_note(text, self.device), None)())

    def first_reason(self, reason: str | None) -> str | None:
        """Return the lowest rank's reason against something, so that all ranks decide alike."""
        return next(filter(None, self.exchange(reason or "")), None)

    def all_gather(self, shard: paddle.Tensor, call: str | None) -> Wait[paddle.Tensor]:
        shard = shard.contiguous()
        whole = _empty([self.size * shard.shape[0], *shard.shape[1:]], shard)
        return self._start(
            lambda: self._process_group.all_gather_into_tensor(whole, shard, False), whole, call
        )

    def reduce_scatter(self, partial: paddle.Tensor, call: str | None) -> Wait[paddle.Tensor]:
        """Start [parts, rows / size, cols], whose sum over parts is this rank's rows of the total."""
        rows, cols = partial.shape
        own = _empty([rows // self.size, cols], partial)
        wait = self._start(
            lambda: self._process_group.reduce_scatter_tensor(own, partial, ReduceOp.SUM, False), own, call
        )
        return lambda: wait().unsqueeze(0)

    def all_reduce(
        self, tensor: paddle.Tensor, call: str | None, op: Any = ReduceOp.SUM
    ) -> Wait[paddle.Tensor]:
        """Start a reduction in place."""
        return self._start(lambda: self._process_group.all_reduce(tensor, op, False), tensor, call)

    def _start(
        self, collective: Callable[[], Any], result: paddle.Tensor, call: str | None
    ) -> Wait[paddle.Tensor]:
        if 0 in result.shape:
            return lambda: result
        # The closure holds the input, which the other stream is still reading.
        running = collective(), collective

        def wait() -> paddle.Tensor:
            running[0].wait()
            return result

        return wait


class GlooWire(Wire):
    """gloo's collectives block, so one thread runs them, in the order in which they were started.

    gloo aborts the process when sizes differ between ranks, so they first compare their `call`.
    """

    def __init__(self, group: Any) -> None:
        super().__init__(group)
        self._failure: str | None = None
        self._jobs: queue.SimpleQueue[tuple[Callable[[], None], futures.Future[None]]] = queue.SimpleQueue()
        # A daemon: a collective that never ends must not keep the process alive.
        threading.Thread(target=self._work, name=f"paddle_fp4 gloo {group.id}", daemon=True).start()

    @property
    def device(self) -> str:
        return "cpu"

    def reduce_scatter(self, partial: paddle.Tensor, call: str | None) -> Wait[paddle.Tensor]:
        # gloo has no reduce_scatter. A scatter from each rank moves as few bytes as one would.
        rows, cols = partial.shape
        parts = _empty([self.size, rows // self.size, cols], partial)
        slots = [parts[root] for root in range(self.size)]

        def scatter() -> None:
            for root, slot in enumerate(slots):
                self._process_group.scatter_tensor(slot, partial, root, True)

        return self._start(scatter, parts, call)

    def _start(
        self, collective: Callable[[], Any], result: paddle.Tensor, call: str | None
    ) -> Wait[paddle.Tensor]:
        if self._failure:
            raise CommError(f"This group can't be used after an earlier error. {self._failure}")
        is_empty = 0 in result.shape
        note = _note(call, "cpu") if call else None
        notes = None if note is None else _empty([self.size * NOTE_BYTES], note)

        def job() -> None:
            if notes is not None:
                self._process_group.all_gather_into_tensor(notes, note, True)
                check_same(_read_notes(notes))
            if not is_empty:
                collective()

        done: futures.Future[None] = futures.Future()
        self._jobs.put((job, done))

        def wait() -> paddle.Tensor:
            try:
                done.result(timeout())
            except futures.TimeoutError:
                self._failure = self._absence(f"{timeout():g} s (FLAGS_FP4_COMM_TIMEOUT)")
                raise CommError(self._failure) from None
            return result

        return wait

    def _work(self) -> None:
        while True:
            self._run(*self._jobs.get())

    def _run(self, job: Callable[[], None], done: futures.Future[None]) -> None:
        try:
            if self._failure:
                raise CommError(self._failure)
            job()
        except Exception as error:
            self._failure = self._explain(error)
            done.set_exception(CommError(self._failure))
        else:
            done.set_result(None)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, CommError):
            return str(error)
        if "timeout" in str(error).lower():
            return self._absence("gloo's own limit of 30 s")
        return f"A rank of the group {self.group.ranks} has died or been cut off. gloo says: {error}"

    def _absence(self, limit: str) -> str:
        return (
            f"A rank of the group {self.group.ranks} did not make this call within {limit}. "
            "It is stuck, has skipped the call, or uses another backend."
        )


def open_wire(group: Any) -> Wire:
    return GlooWire(group) if group.backend == "GLOO" else Wire(group)
