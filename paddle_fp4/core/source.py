"""Source: a matrix that kernels compute as they read it, which is how activations are fused."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from paddle_fp4.core.protocols import Array, Ops

# One fixed draw of signs serves the whole of training, as in arXiv 2509.25149.
HADAMARD_SIGNS = 0x6A3D


@dataclass(frozen=True)
class Source:
    """A matrix with a transform: an activation, its derivative or the Hadamard rotation."""

    data: Array
    transform: str = "none"  # see Transform in include/kernels.h
    saved: Array | None = None  # for a derivative, the activation's input; `data` is then the gradient
    up: Array | None = None  # SwiGLU's second half, where it is a matrix of its own
    factors: Array | None = None  # one for each column, applied ahead of the Hadamard transform

    @property
    def shape(self) -> list[int]:
        rows, cols = self.data.shape if self.saved is None else self.saved.shape
        if self.transform == "hadamard":
            return [rows, -(-cols // 16) * 16]  # padded to whole blocks
        if self.transform == "swiglu" and self.up is None:
            return [rows, cols // 2]
        return [rows, cols]

    def run(self, ops: Ops, op: str, inputs: dict[str, Any], **options: object) -> dict[str, Array]:
        signs = HADAMARD_SIGNS if self.transform == "hadamard" else None
        inputs = {"x": self.data, "saved": self.saved, "up": self.up, "factors": self.factors, **inputs}
        return ops.run(op, inputs, transform=self.transform, signs=signs, **options)

    def evaluate(
        self, ops: Ops, *, transpose: bool = False, dtype: str | None = None, sums: bool = False
    ) -> tuple[Array, Array | None]:
        """Return the values and, if asked, their float32 column sums."""
        compute = self.transform != "none" or transpose or dtype not in (None, ops.dtype(self.data))
        if not compute and not sums:
            return self.data, None
        out = self.run(ops, "evaluate", {}, values=compute, transpose=transpose, dtype=dtype, sums=sums)
        return out.get("out", self.data), out.get("column_sums")


def as_source(x: Array | Source) -> Source:
    return x if isinstance(x, Source) else Source(x)
