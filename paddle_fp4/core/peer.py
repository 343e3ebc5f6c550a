"""The fused operations through the three peer-memory ops (custom_ops/peer), for any framework's tensors."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from paddle_fp4.core.agreement import CallContext, CommError, Description, describe_gather, describe_sum
from paddle_fp4.core.communicator import Bound
from paddle_fp4.core.library import library_path, native
from paddle_fp4.core.operand import Operand, gemm_arguments, left_operand_arguments
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, with_message
from paddle_fp4.core.tracing.tracer import at_replay

MAX_RANKS = 16
SLOTS = 8
# The fewest rows that get a GEMM of their own. Each GEMM reads the whole weight, and a CPU has no copy engine
# to overlap with. With 0 the ops weigh each further GEMM against the copies that it hides.
SPLIT_ROWS = {"cpu": 2048, "cuda": 0}
# Copies need no multiprocessor, but an all-reduce adds its parts beside the caller's next GEMM.
SPARE_PROCESSORS = 4


def find_transport(device: str) -> str:
    """Return the library with the transport for "cpu" or "cuda". The CPU's is built in."""
    return "" if device == "cpu" else str(library_path("cuda"))


@contextmanager
def _as_comm_error() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise CommError(str(error)) from None


class PeerGroup:
    """One rank's end of a group on one host. Make it, share `address` by any means, then `connect`."""

    def __init__(self, ops: Ops, transport: str, rank: int, size: int, split_rows: int) -> None:
        self.ops, self.rank, self.size, self.split_rows = ops, rank, size, split_rows
        with _as_comm_error():
            self.native = native().PeerGroup(transport, rank, size)
        self.address: str = self.native.address
        self.has_fallen_back = False  # to standard collectives, for want of a buffer
        self.started: dict[int, str] = {}  # the op in each slot, until it is finished
        self._process = os.getpid()
        self._is_closed = False

    def connect(self, addresses: Sequence[str]) -> None:
        with _as_comm_error():
            self.native.connect("\n".join(addresses))
        # The others may still wait for what this rank has only queued.
        atexit.register(self.native.drain)

    @property
    def bytes_sent(self) -> int:
        return int(self.native.bytes_sent)

    def announce(self, call: Description) -> None:
        self._check_usable()
        self.native.announce(str(call), call.context.timeout)

    def check_same(self, text: str, timeout: float) -> None:
        """Wait for the other ranks, and raise unless all give this text."""
        self._check_usable()
        self.native.announce(text, timeout)
        self.native.compare_calls()

    def close(self) -> None:
        """Free the buffers. On GPUs, all ranks have to do so together."""
        self._is_closed = True
        self.native.free_buffers()

    def _check_usable(self) -> None:
        if self._is_closed:
            raise CommError("This group has been destroyed. Build the layer again, with a new group.")
        if os.getpid() != self._process:
            raise CommError(
                "This process is a fork of a rank, such as a data loader's worker. Only the rank itself can "
                "call a parallel layer."
            )


class PeerComm(Bound):
    """All of `communicator.Comm` but `all_reduce_max`, which needs a framework's maximum."""

    name = "peer"

    def __init__(self, group: PeerGroup, context: CallContext) -> None:
        self.group, self.context, self.ops = group, context, group.ops
        self.rank, self.size = group.rank, group.size

    def spare_processors(self, weight_size: int) -> int:
        return SPARE_PROCESSORS if "matmul_all_reduce" in self.group.started.values() else 0

    def abandon(self) -> None:
        self.group.started.clear()

    def all_gather_matmul(
        self,
        x: Matrix,
        w: Operand,
        dtype: str,
        bias: Array | None = None,
        keep: bool = True,
        is_gradient: bool = False,
    ) -> tuple[Array, Matrix | None]:
        inputs, options = left_operand_arguments(x, w)
        inputs |= _rows(x) | {"bias": bias}
        call = describe_gather(x, self.context, is_gradient)
        options |= {"dtype": dtype, "keep": keep, **self._announce(call)}
        out = self._run("all_gather_matmul", inputs, options)
        return out["out"], with_message(x, out["gathered"]) if keep else None

    def matmul_reduce_scatter(
        self,
        a: Operand,
        b: Operand,
        dtype: str,
        bias: Array | None = None,
        addend: Array | None = None,
        partial: Array | None = None,
    ) -> Callable[[], Array]:
        return self._start_sum(
            "matmul_reduce_scatter", a, b, dtype, bias=bias, addend=addend, partial=partial
        )

    def matmul_all_reduce(
        self,
        a: Operand,
        b: Operand,
        dtype: str,
        bias: Array | None = None,
        addend: Array | None = None,
        partial: Array | None = None,
    ) -> Callable[[], Array]:
        return self._start_sum("matmul_all_reduce", a, b, dtype, bias=bias, addend=addend, partial=partial)

    def all_gather(self, x: Matrix, is_gradient: bool = False) -> Callable[[], Matrix]:
        call = describe_gather(x, self.context, is_gradient)
        finish = self._start("all_gather_matmul", call, _rows(x), {"keep": True})
        return lambda: with_message(x, finish()["gathered"])

    def _start_sum(
        self, op: str, a: Operand, b: Operand, dtype: str, **addends: Array | None
    ) -> Callable[[], Array]:
        inputs, options = gemm_arguments(a, b)
        call = describe_sum(op, a, b, dtype, self.context)
        finish = self._start(op, call, inputs | addends, options | {"dtype": dtype})
        return lambda: finish()["out"]

    def _start(
        self, op: str, call: Description, inputs: dict[str, Any], options: dict[str, Any]
    ) -> Callable[[], dict[str, Array]]:
        options = options | self._announce(call)
        slot = options["slot"]
        self._run(op, inputs, options | {"phase": "start"})
        self.group.started[slot] = op

        def finish() -> dict[str, Array]:
            del self.group.started[slot]
            return self._run(op, inputs, options | {"phase": "finish"})

        return finish

    def _announce(self, call: Description) -> dict[str, int]:
        """Tell the group of the next call, and return that op's options `slot` and `wire`."""
        slot = next((slot for slot in range(SLOTS) if slot not in self.group.started), None)
        if slot is None:
            raise RuntimeError(
                f"{SLOTS} peer operations are in flight, which is the limit. Wait for one first."
            )
        at_replay(self.ops, self.group.announce, call)
        return {"slot": slot, "wire": 8 if call.is_encoded else 16}

    def _run(self, op: str, inputs: dict[str, Any], options: dict[str, Any]) -> dict[str, Array]:
        group = self.group
        return self.ops.run(
            op, inputs, group=group.native.number, ranks=self.size, split_rows=group.split_rows, **options
        )


def _rows(x: Matrix) -> dict[str, Array]:
    return dict(x.buffers) if isinstance(x, QuantizedTensor) else {"x": x}
