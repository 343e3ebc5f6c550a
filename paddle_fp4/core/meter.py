"""Counts the bytes of activations that this process keeps for backward and gathers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from paddle_fp4.core.protocols import Ops
from paddle_fp4.core.tensor import Matrix, nbytes


@dataclass
class Meter:
    """Running totals, each beside what the same values take in bf16."""

    saved_bytes: int = 0
    saved_bf16_bytes: int = 0
    gathered_bytes: int = 0
    gathered_bf16_bytes: int = 0

    def reset(self) -> None:
        self.saved_bytes = self.saved_bf16_bytes = self.gathered_bytes = self.gathered_bf16_bytes = 0

    def count_saved(self, ops: Ops, *activations: Matrix | None) -> None:
        for x in activations:
            if x is not None:
                self.saved_bytes += nbytes(ops, x)
                self.saved_bf16_bytes += 2 * math.prod(x.shape)

    def count_gathered(self, ops: Ops, shard: Matrix, ranks: int) -> None:
        self.gathered_bytes += ranks * nbytes(ops, shard)
        self.gathered_bf16_bytes += ranks * 2 * math.prod(shard.shape)


meter = Meter()
