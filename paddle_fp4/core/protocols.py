"""What the core asks of a framework: a way to run ops, and a way to reach other ranks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from paddle_fp4.core.agreement import Terms
    from paddle_fp4.core.operand import Operand
    from paddle_fp4.core.tensor import Matrix

# A framework's tensor. The steps use its `shape` and nothing else, so that they can be recorded.
Array = Any

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint8": 1, "int16": 2, "int32": 4, "int64": 8}
FLOAT_DTYPES = ("float32", "bfloat16", "float16")


class Ops(Hashable, Protocol):
    """Runs the ops that custom_ops/ops defines. An input or option that is None is not given."""

    native: bool  # passes are recorded and replayed; see `library.NativeRunner`

    def run(self, op: str, inputs: Mapping[str, Array | None], **options: object) -> dict[str, Array]:
        """Return the outputs that the op produced, by name."""

    def dtype(self, array: Array) -> str:
        """Return a key of ITEM_BYTES, for the dtypes that ops take."""


class Comm(Protocol):
    """The fused operations over one group of two or more ranks, on matrices, along axis 0.

    A method that returns a function has only started its work. The caller computes something else,
    may start further operations, and calls the function once to wait for the result.

    Of a QuantizedTensor only its `message` travels: the ranks already share the rest.
    """

    size: int
    rank: int
    terms: Terms

    @property
    def spare_processors(self) -> int:
        """The multiprocessors that a GEMM should leave to the operations that are in flight."""

    def using(self, ops: Ops) -> Comm:
        """Return a communicator for one pass, which computes with `ops`."""

    def all_gather_matmul(
        self, x: Matrix, w: Operand, dtype: str, bias: Array | None = None, keep: bool = True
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

    def all_gather(self, x: Matrix) -> Callable[[], Matrix]:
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
