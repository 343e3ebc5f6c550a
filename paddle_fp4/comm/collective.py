"""The `collective` backend: one GEMM and Paddle's standard collectives. It is the other backends' base."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import paddle

from paddle_fp4.comm.async_group import AsyncGroup, Wait
from paddle_fp4.core.agreement import CallContext, Description, describe_gather, describe_sum
from paddle_fp4.core.communicator import Bound
from paddle_fp4.core.operand import Operand, gemm, left_operand
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.tensor import Matrix, dtype_name, message_of, with_message
from paddle_fp4.core.tracing.pytree import Placeholder
from paddle_fp4.core.tracing.tracer import Tracer, at_replay
from paddle_fp4.core.wire import partial_dtype
from paddle_fp4.ops import ops_for, ops_on
from paddle_fp4.paddle_api.fleet import ReduceOp
from paddle_fp4.paddle_api.kernels import empty
from paddle_fp4.paddle_api.tensors import row_view

MAX_PARTS = 16  # of the op "sum"
USUAL_NCCL_BLOCKS = 32  # NCCL has been seen to launch 24 on 8 GPUs
GEMM_FLOPS = 1.3e15  # an H100's rate in FP8, in a second


@cache
def report_fallback(backend: str, reason: str, instead: str = "standard collectives") -> None:
    """Tell the user, once for each reason, that a backend is not in use."""
    logging.getLogger("paddle_fp4.comm").warning(
        "paddle_fp4: using %s instead of %s: %s.", instead, backend, reason
    )


def nccl_blocks() -> int:
    """Return how many multiprocessors a collective may take."""
    given = os.environ.get("NCCL_MAX_CTAS", "").strip() or str(USUAL_NCCL_BLOCKS)
    if not given.isdecimal() or int(given) == 0:
        raise ValueError(f"NCCL_MAX_CTAS={given} is not a positive whole number. Correct it, or unset it.")
    return int(given)


def processors_to_spare(bytes_per_token: float, link_rate: float, weight_size: int) -> int:
    """Return the multiprocessors that a GEMM with a weight of that many values leaves to a collective.

    Each block of a persistent GEMM has a fixed share of the tiles. So a GEMM that leaves none in effect waits
    for the collective, and one that leaves them runs up to a third longer. This picks the smaller loss.
    """
    collective_seconds = bytes_per_token / link_rate
    gemm_seconds = 2 * weight_size / GEMM_FLOPS
    return nccl_blocks() if collective_seconds > gemm_seconds / 3 else 0


def add_parts(parts: Array, dtype: str, bias: Array | None, addend: Array | None) -> Array:
    """Return `parts.sum(0) + bias + addend`, taken in float32."""
    if parts.shape[0] == 1 and bias is None and addend is None and dtype_name(parts.dtype) == dtype:
        return parts.squeeze(0)
    if parts.shape[0] > MAX_PARTS:
        parts, addend = parts[:MAX_PARTS], add_parts(parts[MAX_PARTS:], "float32", None, addend)
    return ops_for(parts).run("sum", {"parts": parts, "bias": bias, "addend": addend}, dtype=dtype)["out"]


@dataclass(frozen=True)
class SumArgs:
    """The arguments of `matmul_reduce_scatter` or `matmul_all_reduce`; see `Comm`."""

    operation: str
    a: Operand
    b: Operand
    dtype: str
    bias: Array | None
    addend: Array | None
    partial: Array | None

    @property
    def scatters(self) -> bool:
        return self.operation == "matmul_reduce_scatter"


class Collective(Bound):
    """Implements `core.communicator.Comm`. The other backends extend it, and fall back to it."""

    name = "collective"

    def __init__(self, group: AsyncGroup, context: CallContext) -> None:
        self.group, self.context, self.ops = group, context, ops_on(group.device)
        self.size, self.rank = group.size, group.rank

    def spare_processors(self, weight_size: int) -> int:
        return self._spare_processors(self.group.calls_in_flight, weight_size)

    def abandon(self) -> None:
        self.group.abandon()

    def all_gather_matmul(
        self,
        x: Matrix,
        w: Operand,
        dtype: str,
        bias: Array | None = None,
        keep: bool = True,
        is_gradient: bool = False,
    ) -> tuple[Array, Matrix | None]:
        gathered = self._gather(x, describe_gather(x, self.context, is_gradient))()
        return self._multiply_rows(gathered, w, dtype, bias), gathered if keep else None

    def matmul_reduce_scatter(
        self,
        a: Operand,
        b: Operand,
        dtype: str,
        bias: Array | None = None,
        addend: Array | None = None,
        partial: Array | None = None,
    ) -> Wait[Array]:
        return self._sum(SumArgs("matmul_reduce_scatter", a, b, dtype, bias, addend, partial))

    def matmul_all_reduce(
        self,
        a: Operand,
        b: Operand,
        dtype: str,
        bias: Array | None = None,
        addend: Array | None = None,
        partial: Array | None = None,
    ) -> Wait[Array]:
        return self._sum(SumArgs("matmul_all_reduce", a, b, dtype, bias, addend, partial))

    def all_gather(self, x: Matrix, is_gradient: bool = False) -> Wait[Matrix]:
        return self._gather(x, describe_gather(x, self.context, is_gradient))

    def all_reduce_max(self, bits: Array) -> Array:
        return at_replay(self.ops, self._reduce_max, bits, like=Placeholder(bits.shape, "int32"))

    def _reduce_max(self, bits: Array) -> Array:
        call = Description("a maximum of int32", list(bits.shape), self.context)
        return self.group.all_reduce(bits.clone(), call, ReduceOp.MAX)()

    def _spare_processors(self, in_flight: Sequence[Description], weight_size: int) -> int:
        if not in_flight:
            return 0
        bytes_per_token = max(call.bytes_per_token for call in in_flight)
        return processors_to_spare(bytes_per_token, self.group.link_rate, weight_size)

    def _multiply_rows(self, x: Matrix, w: Operand, dtype: str, bias: Array | None) -> Array:
        spare = self.spare_processors(w.rows * w.depth)
        return gemm(self.ops, left_operand(self.ops, x, w), w, dtype, bias, spare_processors=spare)

    def _gather(self, x: Matrix, call: Description, is_announced: bool = False) -> Wait[Matrix]:
        """`is_announced` says that an earlier message of this call has carried its description."""

        def start(message: Array, call: Description) -> Wait[Array]:
            wait = self.group.all_gather(message, None if is_announced else call)
            return (lambda: wait().unsqueeze(0)) if call.is_encoded else wait

        if not call.is_encoded:
            wait = self._start(call, start, message_of(x), call, like=self._gathered(message_of(x)))
            return lambda: with_message(x, wait())

        encoded = self.ops.run("wire_encode", {"values": x})["out"]
        one_part = Placeholder([1, *self._gathered(encoded).shape], "int32")
        wait = self._start(call, start, encoded, call, like=one_part)
        options = {"cols": x.shape[1], "dtype": self.ops.dtype(x), "saturate": True}
        return lambda: self.ops.run("wire_sum", {"parts": wait()}, **options)["out"]

    def _gathered(self, message: Array) -> Placeholder:
        rows, width = message.shape
        return Placeholder([rows * self.size, width], self.ops.dtype(message))

    def _sum(self, args: SumArgs) -> Wait[Array]:
        scatters, dtype, cols = args.scatters, args.dtype, args.b.rows

        def start(part: Array, bias: Array | None, addend: Array | None, call: Description) -> Wait[Array]:
            second_half = self._start_reduction(part, cols, scatters, call)
            return lambda: self._finish_sum(second_half()(), cols, dtype, bias, addend)

        call, part = self._describe(args), self._own_part(args)
        return self._start(call, start, part, args.bias, args.addend, call, like=self._summed(args))

    def _describe(self, args: SumArgs) -> Description:
        return describe_sum(args.operation, args.a, args.b, args.dtype, self.context)

    def _summed(self, args: SumArgs) -> Placeholder:
        rows = args.a.rows // self.size if args.scatters else args.a.rows
        return Placeholder([rows, args.b.rows], args.dtype)

    def _own_part(self, args: SumArgs) -> Array:
        """Return this rank's product, as it travels."""
        a, b, dtype = args.a, args.b, partial_dtype(args.dtype)
        spare = self.spare_processors(b.rows * b.depth)
        product = gemm(self.ops, a, b, dtype, addend=args.partial, spare_processors=spare)
        if self.context.wire == 16:
            return product
        return self.ops.run("wire_encode", {"values": product})["out"]

    def _start_reduction(
        self, part: Array, cols: int, scatters: bool, call: Description | None
    ) -> Wait[Wait[Array]]:
        """Start to send a real tensor's parts, which arrive as [parts, rows, width].

        An 8-bit all-reduce has two halves. So the result waits for the first half, starts the second, and
        returns the function that waits for the parts.
        """
        group, (rows, width) = self.group, part.shape
        if self.context.wire == 16:
            if scatters:
                wait = group.reduce_scatter(part, call)
                return lambda: wait
            wait = group.all_reduce(part, call)
            return lambda: lambda: wait().unsqueeze(0)
        if scatters:
            wait = group.exchange_parts(part, call)
            return lambda: wait
        if self.size == 2:
            # Swapping the whole products sends as many bytes as two halves would, and rounds only once.
            wait = group.all_gather(part.unsqueeze(0), call)
            return lambda: wait

        if padding := -rows % self.size:
            part = paddle.concat([part, paddle.zeros_like(empty([padding, width], part))])
        wait_for_parts = group.exchange_parts(part, call)

        def second_half() -> Wait[Array]:
            own_sums = ops_for(part).run("wire_sum", {"parts": wait_for_parts()}, cols=cols, encode=True)
            wait = group.all_gather(own_sums["out"], None)
            return lambda: (row_view(wait(), 0, rows) if padding else wait()).unsqueeze(0)

        return second_half

    def _finish_sum(
        self, parts: Array, cols: int, dtype: str, bias: Array | None, addend: Array | None
    ) -> Array:
        if self.context.wire == 16:
            return add_parts(parts, dtype, bias, addend)
        inputs = {"parts": parts, "bias": bias, "addend": addend}
        return ops_for(parts).run("wire_sum", inputs, cols=cols, dtype=dtype)["out"]

    def _start(
        self, call: Description, start: Callable[..., Wait[Any]], *arguments: Any, like: Any
    ) -> Wait[Any]:
        """Call `start` with real tensors. It returns a function that waits for a result `like` this."""
        started = at_replay(self.ops, start, *arguments)
        return self._track(call, lambda: at_replay(self.ops, lambda wait: wait(), started, like=like))

    def _track(self, call: Description, wait: Wait[Any]) -> Wait[Any]:
        """Count the call as in flight until its result is asked for."""
        group = self.group
        group.calls_in_flight += (call,)

        def finish() -> Any:
            group.calls_in_flight = tuple(other for other in group.calls_in_flight if other is not call)
            return wait()

        return finish


class Untraced(Collective):
    """The base of backends that decide at each call, say by the number of tokens, which a trace can't."""

    def using(self, ops: Ops) -> Any:
        return _Deferred(super().using(ops.target), ops) if isinstance(ops, Tracer) else super().using(ops)


class _Deferred(Collective):
    """Traces each operation as a callback to the backend."""

    def __init__(self, backend: Collective, tracer: Tracer) -> None:
        super().__init__(backend.group, backend.context)
        self.ops, self._backend = tracer, backend

    def all_gather_matmul(
        self,
        x: Matrix,
        w: Operand,
        dtype: str,
        bias: Array | None = None,
        keep: bool = True,
        is_gradient: bool = False,
    ) -> tuple[Array, Matrix | None]:
        def run(x: Matrix, w: Operand, bias: Array | None) -> tuple[Array, Array | None]:
            y, gathered = self._backend.all_gather_matmul(x, w, dtype, bias, keep, is_gradient)
            return y, message_of(gathered)

        product = Placeholder([x.shape[0] * self.size, w.rows], dtype)
        gathered = self._gathered(message_of(x)) if keep else None
        y, message = at_replay(self.ops, run, x, w, bias, like=(product, gathered))
        return y, with_message(x, message) if keep else None

    def all_gather(self, x: Matrix, is_gradient: bool = False) -> Wait[Matrix]:
        def start(x: Matrix) -> Wait[Array]:
            wait = self._backend.all_gather(x, is_gradient)
            return lambda: message_of(wait())

        call = describe_gather(x, self.context, is_gradient)
        wait = self._start(call, start, x, like=self._gathered(message_of(x)))
        return lambda: with_message(x, wait())

    def _reduce_max(self, bits: Array) -> Array:
        return self._backend.all_reduce_max(bits)

    def _spare_processors(self, in_flight: Sequence[Description], weight_size: int) -> int:
        return self._backend._spare_processors(in_flight, weight_size)

    def _sum(self, args: SumArgs) -> Wait[Array]:
        return self._start(self._describe(args), self._backend._sum, args, like=self._summed(args))
