"""Counts the bytes of activations that this process gathers."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Meter:
    """A running total, beside what the same values take in bf16."""

    gathered_bytes: int = 0
    gathered_bf16_bytes: int = 0

    def reset(self) -> None:
        self.gathered_bytes = self.gathered_bf16_bytes = 0

    def count_gathered(self, rows: int, row_bytes: int, bf16_row_bytes: int) -> None:
        self.gathered_bytes += rows * row_bytes
        self.gathered_bf16_bytes += rows * bf16_row_bytes


meter = Meter()
