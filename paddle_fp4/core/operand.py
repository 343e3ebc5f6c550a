"""GEMM operands: a matrix in a form that multiplies exactly, with its scales left outside the sum."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from paddle_fp4.core.formats import BLOCK_WIDTHS, FP8_FORMATS
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix, QuantizedTensor

ALIGNMENT = 16
FOLD_FACTOR = 256.0
DGE_K, DGE_LIMIT = 5.0, 3.0


@dataclass(frozen=True)
class Operand:
    """Stands for the [rows, depth] matrix `alpha * scales[:, None] * values * summed_scales[None, :]`."""

    values: Array  # [rows, depth and zero padding], or [depth, rows] if transposed
    depth: int
    encoding: str | None = None  # e4m3 or e5m2, for uint8 values
    scales: Array | None = None  # [rows] or [1]
    alpha: float = 1.0
    transposed: bool = False
    # These do not factor out of the sum. `gemm` ignores them: the other side must have taken them in.
    summed_scales: Array | None = None
    rough: bool = False  # a gradient just rounded to e5m2, which a CPU may round a little further

    @property
    def rows(self) -> int:
        return int(self.values.shape[int(self.transposed)])

    def slice_rows(self, start: int, stop: int) -> Operand:
        values = self.values[:, start:stop] if self.transposed else self.values[start:stop]
        if self.scales is None or self.scales.shape[0] == 1:
            return replace(self, values=values)
        return replace(self, values=values, scales=self.scales[start:stop])


@dataclass(frozen=True)
class Dge:
    """What DGE needs to find a weight's place on the e2m1 grid again."""

    weight: Array
    scales: Array | None
    by_row: bool = False


def as_operand(
    x: Matrix, *, transpose: bool = False, keep_summed: bool = False, values: Array | None = None
) -> Operand:
    """Return `x`, or its transpose, as an operand. `values` is the expansion, if quantize has made it.

    Scales along the summed axis are multiplied out, unless the caller will deal with them.
    """
    depth = x.shape[0 if transpose else 1]
    if not isinstance(x, QuantizedTensor):
        return Operand(x, depth, transposed=transpose)

    flipped = transpose != x.transposed
    scales, summed = _outer_scales(x, flipped)
    folded = "folded_scales" in x.buffers
    if (summed and not keep_summed) or ("bounds" in x.buffers and not folded):
        return Operand(x.expand("values", transpose, x.dtype), depth)

    if values is None:
        ready = x.format in FP8_FORMATS and not flipped and depth % ALIGNMENT == 0
        values = x.buffers["codes"] if ready else x.expand("operand", transpose)
    encoding = None if x.format in BLOCK_WIDTHS else "e5m2" if x.format == "e5m2" else "e4m3"
    operand = Operand(values, depth, encoding, alpha=FOLD_FACTOR if folded else 1.0)
    return replace(operand, summed_scales=scales) if summed else replace(operand, scales=scales)


def summed_scales(x: Matrix, *, transpose: bool = False) -> Array | None:
    """Return what `as_operand(x, keep_summed=True)` would leave to the other side."""
    if not isinstance(x, QuantizedTensor):
        return None
    scales, summed = _outer_scales(x, transpose != x.transposed)
    return scales if summed else None


def _outer_scales(x: QuantizedTensor, flipped: bool) -> tuple[Array | None, bool]:
    """Return the scales that an operand's values leave out, and whether they lie along the summed axis."""
    if x.format in BLOCK_WIDTHS:
        scale = x.tensor_scale
        if scale is None or len(scale.shape) == 1:
            return scale, False
        return scale.reshape([scale.shape[0]]), flipped
    summed = x.granularity == ("token" if flipped else "channel")
    return x.buffers.get("folded_scales", x.scales), summed


def cast_operands(out: dict[str, Array], format: str, shape: list[int]) -> list[Operand | None]:
    """Read the straight and the transposed operand from the outputs of `cast_transpose`."""
    return [
        Operand(out[name], depth, format, out[f"{name}_scale"], rough=True) if name in out else None
        for name, depth in (("straight", shape[1]), ("transposed", shape[0]))
    ]


def left_operand(ops: Ops, x: Matrix, w: Operand) -> Operand:
    """Prepare `x` to be multiplied by `w`. If `w` has summed scales, `x` is a plain gradient."""
    if w.summed_scales is None:
        return as_operand(x)
    out = Source(x).run(
        ops,
        "cast_transpose",
        {"column_factors": w.summed_scales},
        format="e5m2",
        scaling="pow2",
        straight=True,
    )
    return Operand(out["straight"], x.shape[1], "e5m2", out["straight_scale"], rough=True)


def gemm_arguments(a: Operand, b: Operand) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the inputs and options by which an op takes two operands."""
    inputs = {"a": a.values, "b": b.values, "a_scales": a.scales, "b_scales": b.scales}
    options = {
        "depth": a.depth,
        "alpha": a.alpha * b.alpha,
        "a_encoding": a.encoding,
        "b_encoding": b.encoding,
        "a_transposed": a.transposed,
        "b_transposed": b.transposed,
        "a_rough": a.rough,
        "b_rough": b.rough,
    }
    return inputs, options


def gemm(
    ops: Ops,
    a: Operand,
    b: Operand,
    dtype: str,
    bias: Array | None = None,
    addend: Array | None = None,
    dge: Dge | None = None,
) -> Array:
    """Return `a @ b.T * dge + bias + addend`."""
    inputs, options = gemm_arguments(a, b)
    inputs |= {"bias": bias, "addend": addend}
    if dge is not None:
        inputs |= {"dge_weight": dge.weight, "dge_scales": dge.scales}
        options |= {"dge_by_row": dge.by_row, "dge_k": DGE_K, "dge_limit": DGE_LIMIT}
    return ops.run("gemm", inputs, dtype=dtype, **options)["out"]
