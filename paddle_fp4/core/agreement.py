"""Describes each collective call, so that ranks can tell when they disagree, and its bytes can be counted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from paddle_fp4.config.options import DEFAULT_TIMEOUT
from paddle_fp4.core.operand import Operand
from paddle_fp4.core.protocols import ITEM_BYTES
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, dtype_name, message_of
from paddle_fp4.core.wire import partial_dtype, wire_words


class CommError(RuntimeError):
    """A rank has died, has not made a call in time, or has made another call. The group is then unusable.

    Example:
        >>> try:
        ...     y = fp4.matmul_all_reduce(paddle.ones([2, 4]), paddle.ones([4, 3]))
        ... except fp4.CommError as error:
        ...     raise SystemExit(f"Restart the job: {error}")
    """


class PeerBufferError(CommError):
    """Some rank has no memory for a peer buffer. All raise it before sending, and the group stays usable."""


def check_same(calls: Sequence[str]) -> None:
    """Take each rank's description of its call, and raise if they differ."""
    other = next((rank for rank, call in enumerate(calls) if call != calls[0]), None)
    if other is not None:
        raise CommError(
            "The ranks of a group must make the same call, with the same backend, recipe and shapes.\n"
            f"  rank 0: {calls[0]}\n  rank {other}: {calls[other]}"
        )


class CallContext:
    """What all the calls of one communicator share."""

    def __init__(self, ranks: int, agreed: str, wire: int = 16) -> None:
        self.ranks = ranks
        self.agreed = agreed  # the backend, wire and recipe, as the ranks have compared them
        self.wire = wire  # 8 or 16
        # The caller sets these two before each call.
        self.timeout = DEFAULT_TIMEOUT  # in seconds. The ranks need not agree on it
        self.tokens: Sequence[int] = ()  # the input's leading sizes, before they were flattened into rows

    def __str__(self) -> str:
        return f"tokens {list(self.tokens)}; {self.agreed}" if len(self.tokens) > 1 else self.agreed


@dataclass(frozen=True)
class Description:
    """One call. Its text has all that decides the size and meaning of its messages."""

    operation: str
    shape: list[int]
    context: CallContext
    is_encoded: bool = False  # it travels in the 8-bit wire format
    bytes_per_token: float = 0  # that this rank sends, for each row of the whole matrix
    bf16_bytes_per_row: float = 0  # that it would send in bf16, for each row of `shape`

    def __str__(self) -> str:
        return f"{self.operation}{self.shape}; {self.context}"

    @property
    def bf16_bytes(self) -> int:
        return round(self.shape[0] * self.bf16_bytes_per_row)


def describe_gather(x: Matrix, context: CallContext, is_gradient: bool = False) -> Description:
    message, cols = message_of(x), x.shape[1]
    row_bytes = message.shape[1] * ITEM_BYTES[dtype_name(message.dtype)]
    is_encoded = False
    if isinstance(x, QuantizedTensor):
        outliers = f" with {x.capacity} {x.dtype} outliers" if x.capacity else ""
        operation = f"all_gather by {x.granularity}{outliers} of {x.format}"
    elif is_gradient and context.wire == 8:
        operation = f"all_gather in 8 bits of {dtype_name(x.dtype)}"
        row_bytes, is_encoded = 4 * wire_words(cols), True
    else:
        operation = f"all_gather of {dtype_name(x.dtype)}"
    others = context.ranks - 1
    bytes_per_token = row_bytes * others / context.ranks
    return Description(operation, list(x.shape), context, is_encoded, bytes_per_token, 2 * cols * others)


def describe_sum(operation: str, a: Operand, b: Operand, dtype: str, context: CallContext) -> Description:
    cols, is_encoded = b.rows, context.wire == 8
    row_bytes = 4 * wire_words(cols) if is_encoded else cols * ITEM_BYTES[partial_dtype(dtype)]
    # A reduce-scatter sends all rows but the rank's own, and an all-reduce as many again.
    share = (context.ranks - 1) / context.ranks * (2 if operation == "matmul_all_reduce" else 1)
    return Description(
        f"{operation} to {dtype}", [a.rows, cols], context, is_encoded, row_bytes * share, 2 * cols * share
    )
