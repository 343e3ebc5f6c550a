"""Counts the bytes that this process sends and gathers, for the commands' reports."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass


@dataclass
class Meter:
    """Running totals, each beside what the same calls take in bf16."""

    sent_bytes: int = 0  # to other ranks, by all of this package's collectives
    sent_bf16_bytes: int = 0
    gathered_bytes: int = 0  # of the column layers' inputs, with this rank's own rows
    gathered_bf16_bytes: int = 0

    def reset(self) -> None:
        self.sent_bytes = self.sent_bf16_bytes = 0
        self.gathered_bytes = self.gathered_bf16_bytes = 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out what is no part of a step."""
        before = asdict(self)
        try:
            yield
        finally:
            vars(self).update(before)

    def count_sent(self, sent_bytes: int, bf16_bytes: int) -> None:
        self.sent_bytes += sent_bytes
        self.sent_bf16_bytes += bf16_bytes

    def count_gathered(self, rows: int, row_bytes: int, bf16_row_bytes: int) -> None:
        self.gathered_bytes += rows * row_bytes
        self.gathered_bf16_bytes += rows * bf16_row_bytes


meter = Meter()
