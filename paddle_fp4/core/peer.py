"""The fused operations through the three peer-memory ops (custom_ops/peer), for any framework's tensors."""

from __future__ import annotations

import atexit
import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from paddle_fp4.core.agreement import CommError, describe_gather, describe_sum, timeout
from paddle_fp4.core.library import library, library_path
from paddle_fp4.core.operand import Operand, gemm_arguments
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.tensor import Matrix, QuantizedTensor

MAX_RANKS = 16
SLOTS = 8
# A rank's rows get a GEMM of their own from this many on. Each GEMM reads the whole weight, and a CPU has
# no copy engine to overlap with.
SPLIT_ROWS = {"cpu": 2048, "cuda": 256}


def _call(name: str, *arguments: object) -> None:
    function = getattr(library(), f"fp4_peer_{name}")
    function.restype = ctypes.c_char_p
    if error := function(*arguments):
        raise CommError(error.decode(errors="replace"))


def find_transport(device: str) -> Any:
    """Return the C function that makes a transport for "cpu" or "cuda"."""
    if device == "cpu":
        return library().fp4_peer_cpu_transport
    return ctypes.CDLL(str(library_path("cuda"))).fp4_peer_cuda_transport


class PeerGroup:
    """One rank's end of a group on one host. Make it, pass `address` round by any means, then `connect`."""

    def __init__(self, ops: Ops, transport: Any, rank: int, size: int, split_rows: int) -> None:
        self.ops, self.rank, self.size, self.split_rows = ops, rank, size, split_rows
        number, address = ctypes.c_int(), ctypes.create_string_buffer(256)
        _call("create", transport, rank, size, ctypes.byref(number), address, len(address))
        self.address = address.value.decode()
        self._number = number.value
        self._busy_slots: set[int] = set()

    def connect(self, addresses: Sequence[str]) -> None:
        _call("connect", self._number, "\n".join(addresses).encode())
        # The others may still wait for what this rank has only queued.
        atexit.register(_call, "drain", self._number)

    @property
    def bytes_sent(self) -> int:
        count = ctypes.c_int64()
        _call("bytes_sent", self._number, ctypes.byref(count))
        return count.value

    def run(
        self, op: str, call: str, inputs: Mapping[str, Array], options: Mapping[str, object]
    ) -> dict[str, Array]:
        return self._run(op, inputs, {**options, "slot": self._announce(call)})

    def start(
        self, op: str, call: str, inputs: Mapping[str, Array], options: Mapping[str, object]
    ) -> Callable[[], dict[str, Array]]:
        slot = self._announce(call)
        self._run(op, inputs, {**options, "slot": slot, "phase": "start"})
        self._busy_slots.add(slot)

        def finish() -> dict[str, Array]:
            self._busy_slots.remove(slot)
            return self._run(op, inputs, {**options, "slot": slot, "phase": "finish"})

        return finish

    def _announce(self, call: str) -> int:
        """Return the slot for the call."""
        _call("announce", self._number, call.encode(), ctypes.c_double(timeout()))
        slot = next((slot for slot in range(SLOTS) if slot not in self._busy_slots), None)
        if slot is None:
            raise RuntimeError(
                f"{SLOTS} peer operations are in flight, which is the limit. Wait for one first."
            )
        return slot

    def _run(self, op: str, inputs: Mapping[str, Array], options: Mapping[str, object]) -> dict[str, Array]:
        try:
            return self.ops.run(op, inputs, group=self._number, ranks=self.size, **options)
        except RuntimeError:
            # Raises the group's own message, if it has one, in place of the framework's wrapping.
            _call("failure", self._number)
            raise


class PeerComm:
    """All of `protocols.Comm` but `all_reduce_max`, which needs a framework's maximum."""

    def __init__(self, group: PeerGroup, terms: str) -> None:
        self.group, self.terms = group, terms
        self.rank, self.size = group.rank, group.size

    def all_gather_matmul(
        self, x: Matrix, w: Operand, dtype: str, bias: Array | None = None, keep: bool = True
    ) -> tuple[Array, Matrix | None]:
        inputs, options = _row_arguments(x)
        inputs |= {"b": w.values, "b_scales": w.scales, "column_factors": w.summed_scales, "bias": bias}
        options |= {
            "depth": w.depth,
            "alpha": w.alpha,
            "b_encoding": w.encoding,
            "b_transposed": w.transposed,
        }
        options |= {"dtype": dtype, "keep": keep, "split": x.shape[0] >= self.group.split_rows}
        out = self.group.run("all_gather_matmul", describe_gather(x, self.terms), inputs, options)
        return out["out"], _gathered(x, out) if keep else None

    def matmul_reduce_scatter(
        self, a: Operand, b: Operand, dtype: str, bias: Array | None = None, addend: Array | None = None
    ) -> Callable[[], Array]:
        return self._start_sum("matmul_reduce_scatter", a, b, dtype, bias, addend)

    def matmul_all_reduce(
        self, a: Operand, b: Operand, dtype: str, bias: Array | None = None, addend: Array | None = None
    ) -> Callable[[], Array]:
        return self._start_sum("matmul_all_reduce", a, b, dtype, bias, addend)

    def all_gather(self, x: Matrix) -> Callable[[], Matrix]:
        inputs, options = _row_arguments(x)
        finish = self.group.start(
            "all_gather_matmul", describe_gather(x, self.terms), inputs, options | {"keep": True}
        )
        return lambda: _gathered(x, finish())

    def _start_sum(
        self, op: str, a: Operand, b: Operand, dtype: str, bias: Array | None, addend: Array | None
    ) -> Callable[[], Array]:
        inputs, options = gemm_arguments(a, b)
        inputs |= {"bias": bias, "addend": addend}
        options |= {"dtype": dtype, "split": a.rows // self.size >= self.group.split_rows}
        finish = self.group.start(op, describe_sum(op, a, b, dtype, self.terms), inputs, options)
        return lambda: finish()["out"]


def _row_arguments(x: Matrix) -> tuple[dict[str, Any], dict[str, Any]]:
    if not isinstance(x, QuantizedTensor):
        return {"x": x}, {}
    return dict(x.buffers), {
        "format": x.format,
        "granularity": x.granularity,
        "cols": x.shape[1],
        "x_dtype": x.dtype,
    }


def _gathered(x: Matrix, out: Mapping[str, Array]) -> Matrix:
    if not isinstance(x, QuantizedTensor):
        return out["all_x"]
    return x.with_row_buffers({name: out[f"all_{name}"] for name in x.row_buffers()})
