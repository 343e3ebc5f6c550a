"""How ranks find out that they disagree, or that one of them is gone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from paddle_fp4.core.operand import Operand
from paddle_fp4.core.settings import Settings
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, dtype_name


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


def timeout(given: float | None = None) -> float:
    """Return the seconds to wait for another rank: a layer's own, or else the flags'."""
    return given or Settings.from_env().timeout


def check_same(calls: Sequence[str]) -> None:
    """Take each rank's description of its call, and raise if they differ."""
    other = next((rank for rank, call in enumerate(calls) if call != calls[0]), None)
    if other is not None:
        raise CommError(
            "The ranks of a group must make the same call, with the same backend, recipe and shapes.\n"
            f"  rank 0: {calls[0]}\n  rank {other}: {calls[other]}"
        )


class Terms:
    """What a communicator's calls have in common."""

    def __init__(self, agreed: str) -> None:
        self.agreed = agreed  # the backend and recipe
        self.timeout: float | None = None  # which the ranks need not agree on
        self.tokens: Sequence[int] = ()  # the leading sizes of the current input, which a matrix has lost

    def __str__(self) -> str:
        return f"tokens {list(self.tokens)}; {self.agreed}" if len(self.tokens) > 1 else self.agreed


@dataclass(frozen=True)
class Description:
    """All that decides the size and meaning of an operation's messages."""

    operation: str
    shape: list[int]
    terms: Terms

    def __str__(self) -> str:
        return f"{self.operation}{self.shape}; {self.terms}"


def describe_gather(x: Matrix, terms: Terms) -> Description:
    if not isinstance(x, QuantizedTensor):
        return Description(f"all_gather of {dtype_name(x.dtype)}", list(x.shape), terms)
    outliers = f" with {x.capacity} {x.dtype} outliers" if x.capacity else ""
    return Description(f"all_gather by {x.granularity}{outliers} of {x.format}", list(x.shape), terms)


def describe_sum(operation: str, a: Operand, b: Operand, dtype: str, terms: Terms) -> Description:
    return Description(f"{operation} to {dtype}", [a.rows, b.rows], terms)
