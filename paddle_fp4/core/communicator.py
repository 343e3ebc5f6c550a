"""How the steps of a linear layer reach the other ranks. comm/ has the implementations."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Protocol, TypeVar

from paddle_fp4.core.agreement import CallContext
from paddle_fp4.core.operand import Operand
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.tensor import Matrix


class Comm(Protocol):
    """The fused operations over one group of two or more ranks, on matrices, along axis 0.

    A method that returns a function has only started its work. The caller computes something else,
    may start further operations, and calls the function once to wait for the result. All ranks wait in the
    same order.

    Of a QuantizedTensor only its `message` travels: the ranks already share the rest. Where
    `context.wire` is 8, partial sums travel in the 8-bit wire format, and so does a plain `x` that
    `is_gradient`. Every rank then gets its decoded values, the sender too.
    """

    name: str  # of the backend
    size: int
    rank: int
    context: CallContext

    def spare_processors(self, weight_size: int) -> int:
        """Return the multiprocessors that a GEMM should leave to the operations in flight.

        `weight_size` is its linear's inputs times outputs.
        """

    def using(self, ops: Ops) -> Comm:
        """Return a communicator for one pass, which computes with `ops`."""

    def abandon(self) -> None:
        """Forget the operations in flight, after an error has kept their caller from waiting for them."""

    def all_gather_matmul(
        self,
        x: Matrix,
        w: Operand,
        dtype: str,
        bias: Array | None = None,
        keep: bool = True,
        is_gradient: bool = False,
    ) -> tuple[Array, Matrix | None]:
        """Return `gemm(left_operand(gathered, w), w)` and, if `keep`, the gathered `x`."""

    def matmul_reduce_scatter(
        self,
        a: Operand,
        b: Operand,
        dtype: str,
        bias: Array | None = None,
        addend: Array | None = None,
        partial: Array | None = None,
    ) -> Callable[[], Array]:
        """Start this rank's rows of the sum of `gemm(a, b) + partial`, plus `bias` and `addend`."""

    def matmul_all_reduce(
        self,
        a: Operand,
        b: Operand,
        dtype: str,
        bias: Array | None = None,
        addend: Array | None = None,
        partial: Array | None = None,
    ) -> Callable[[], Array]:
        """Start the whole of that sum."""

    def all_gather(self, x: Matrix, is_gradient: bool = False) -> Callable[[], Matrix]:
        """Start a gather with no product."""

    def all_reduce_max(self, bits: Array) -> Array:
        """Return the largest of the ranks' int32 values."""


B = TypeVar("B", bound="Bound")


class Bound:
    """Gives a communicator its `using`."""

    ops: Ops

    def using(self: B, ops: Ops) -> B:
        bound = copy.copy(self)
        bound.ops = ops
        return bound
