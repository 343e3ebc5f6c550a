"""How ranks find out that they disagree, or that one of them is gone."""

from __future__ import annotations

from collections.abc import Sequence

from paddle_fp4.core import flags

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
