"""How ranks find out that they disagree, or that one of them is gone."""

from __future__ import annotations

from collections.abc import Sequence

from paddle_fp4.core import flags
from paddle_fp4.core.operand import Operand
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, dtype_name

DEFAULT_TIMEOUT = 300.0


class CommError(RuntimeError):
    """A rank has died, has not called, or has made another call than this one."""


def timeout() -> float:
    """Return the seconds to wait for another rank."""
    return flags.read("FLAGS_FP4_COMM_TIMEOUT") or DEFAULT_TIMEOUT


def check_same(calls: Sequence[str]) -> None:
    """Take each rank's description of its call, and raise if they differ."""
    other = next((rank for rank, call in enumerate(calls) if call != calls[0]), None)
    if other is not None:
        raise CommError(
            "The ranks of a group must make the same call, with the same backend, recipe and shapes.\n"
            f"  rank 0: {calls[0]}\n  rank {other}: {calls[other]}"
        )


def describe_rows(x: Matrix) -> str:
    """Say all that decides the size and meaning of the message for `x`."""
    if not isinstance(x, QuantizedTensor):
        return f"{dtype_name(x.dtype)}{list(x.shape)}"
    buffers = ", ".join(f"{name} {describe_rows(buffer)}" for name, buffer in sorted(x.row_buffers().items()))
    return f"{x.format}{list(x.shape)} by {x.granularity} ({buffers})"


def describe_gather(x: Matrix, terms: str) -> str:
    return f"all_gather of {describe_rows(x)}; {terms}"


def describe_sum(operation: str, a: Operand, b: Operand, dtype: str, terms: str) -> str:
    return f"{operation} to {dtype}{[a.rows, b.rows]}; {terms}"
