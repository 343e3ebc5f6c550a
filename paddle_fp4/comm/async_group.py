"""Paddle's collectives with one asynchronous interface: each returns a function that waits for it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np
import paddle

from paddle_fp4.config.options import DEFAULT_TIMEOUT
from paddle_fp4.core.agreement import Description
from paddle_fp4.core.meter import meter
from paddle_fp4.paddle_api.fleet import ReduceOp
from paddle_fp4.paddle_api.kernels import empty

T = TypeVar("T")
Wait = Callable[[], T]

TEXT_BYTES = 1024  # of a text that ranks exchange
# Bytes a second that a GPU is taken to send: over NVLink, and over PCIe or a network.
FAST_LINK_RATE, SLOW_LINK_RATE = 250e9, 25e9


@lru_cache(maxsize=256)
def text_tensor(text: str, device: str) -> paddle.Tensor:
    """Return `text` as a tensor of TEXT_BYTES. A longer one is cut, and ends in a hash of the whole."""
    data = text.encode()
    if len(data) > TEXT_BYTES:
        data = data[: TEXT_BYTES - 20] + b"... " + hashlib.sha256(data).hexdigest()[:16].encode()
    return paddle.to_tensor(np.frombuffer(data.ljust(TEXT_BYTES, b"\0"), np.uint8), place=device)


def read_texts(texts: paddle.Tensor) -> list[str]:
    rows = texts.numpy().reshape(-1, TEXT_BYTES)
    return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in rows]


def bytes_of(tensor: paddle.Tensor) -> int:
    return int(math.prod(tensor.shape) * tensor.element_size())


def count_sent(tensor: paddle.Tensor, copies: float, call: Description | None) -> None:
    """Count a collective in which this rank sends the tensor's bytes so many times."""
    meter.count_sent(round(bytes_of(tensor) * copies), call.bf16_bytes if call else 0)


class AsyncGroup:
    """A group whose collectives run on a stream of their own: NCCL and HCCL.

    `call` describes the operation that a collective belongs to. Only gloo compares it between ranks: here
    that would make the host wait for the device.
    """

    def __init__(self, group: Any) -> None:
        self.paddle_group = group
        self.size: int = group.nranks
        self.rank: int = group.rank
        self.in_flight: dict[object, Wait[paddle.Tensor]] = {}  # collectives not yet waited for
        self.calls_in_flight: tuple[Description, ...] = ()  # the same for fused operations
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

    def abandon(self) -> None:
        """Drop what is in flight. It may still write to its tensors, so they are freed only after a wait."""
        self.calls_in_flight = ()
        for wait in list(self.in_flight.values()):
            wait()

    def exchange(self, text: str) -> list[str]:
        """Return every rank's short text."""
        with meter.paused():
            return read_texts(self.all_gather(text_tensor(text, self.device), None)())

    def first_reason(self, reason: str | None) -> str | None:
        """Return the first reason that any rank gives for a fall-back, so that all ranks decide alike."""
        return next(filter(None, self.exchange(reason or "")), None)

    def all_gather(self, shard: paddle.Tensor, call: Description | None) -> Wait[paddle.Tensor]:
        shard = shard.contiguous()
        whole = empty([self.size * shard.shape[0], *shard.shape[1:]], shard)
        count_sent(shard, self.size - 1, call)
        return self._start(
            lambda: self._process_group.all_gather_into_tensor(whole, shard, False), whole, call
        )

    def reduce_scatter(self, partial: paddle.Tensor, call: Description | None) -> Wait[paddle.Tensor]:
        """The result is [parts, rows / size, cols]. The caller adds the parts, of which NCCL leaves one."""
        rows, cols = partial.shape
        own = empty([rows // self.size, cols], partial)
        count_sent(own, self.size - 1, call)
        wait = self._start(
            lambda: self._process_group.reduce_scatter_tensor(own, partial, ReduceOp.SUM, False), own, call
        )
        return lambda: wait().unsqueeze(0)

    def exchange_parts(self, part: paddle.Tensor, call: Description | None) -> Wait[paddle.Tensor]:
        """Send each rank its equal share of the rows. The result is [size, rows / size, cols], by sender."""
        rows, cols = part.shape
        counts = [rows // self.size] * self.size
        received = empty([rows, cols], part)
        count_sent(part, (self.size - 1) / self.size, call)
        wait = self._start(lambda: self._all_to_all(received, part, counts, counts), received, call)
        return lambda: wait().reshape([self.size, -1, cols]) if rows * cols else self._empty_parts(part)

    def all_reduce(
        self, tensor: paddle.Tensor, call: Description | None, op: Any = ReduceOp.SUM
    ) -> Wait[paddle.Tensor]:
        """Start a reduction in place."""
        count_sent(tensor, 2 * (self.size - 1) / self.size, call)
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
        key = object()  # If `wait` were its own key, the cycle would keep the tensors until a collection.

        def wait() -> paddle.Tensor:
            del self.in_flight[key]
            finish()
            return result

        self.in_flight[key] = wait
        return wait

    def _launch(self, collective: Callable[[], Any] | None, call: Description | None) -> Wait[object]:
        if collective is None:
            return lambda: None
        task = collective()

        # `collective` holds the input, which must stay alive while the other stream reads it.
        def wait(_keep_alive: object = collective) -> None:
            task.wait()

        return wait
