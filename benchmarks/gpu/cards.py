"""What is worth timing on each kind of GPU, and what it should reach."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

HAS_TORCHAO = importlib.util.find_spec("torchao") is not None


@dataclass(frozen=True)
class Card:
    sm: int  # the compute capability, such as 89

    @property
    def has_fp8(self) -> bool:
        return self.sm >= 89

    @property
    def recipe(self) -> str:
        """The 4-bit recipe that suits it."""
        return "nvfp4" if self.sm >= 100 else "fp4"

    @property
    def torchao_recipes(self) -> tuple[str, ...]:
        """torch's GEMM with row scales is tuned for the data-centre cards only."""
        if not (HAS_TORCHAO and self.has_fp8):
            return ()
        return ("tensorwise", "rowwise") if 90 <= self.sm < 110 else ("tensorwise",)

    @property
    def fp8_gemms(self) -> tuple[str, ...]:
        """Values of PADDLE_FP4_GEMM, the default first."""
        return ("cutlass", "cublaslt") if self.sm == 90 else ("cublaslt",) if self.has_fp8 else ()

    @property
    def goals(self) -> list[tuple[str, str, float]]:
        """A recipe, its peer, and the speed over that peer that it should reach over the five shapes."""
        goals = [("nvfp4", "bf16", 2.2)] if self.sm >= 100 else []
        goals += [("fp4", "bf16", 1.5)] if self.sm == 90 else []
        return goals + [("fp8", "torchao tensorwise", 1.0)] * bool(self.torchao_recipes)


@contextmanager
def using_gemm(name: str | None) -> Iterator[None]:
    """None leaves the choice as it is."""
    with mock.patch.dict(os.environ, {"PADDLE_FP4_GEMM": name} if name else {}):
        yield
