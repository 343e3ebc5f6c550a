"""GEMM operands: a matrix in a form that multiplies exactly, with its scales left outside the sum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from paddle_fp4.core.formats import FP8_FORMATS
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Expansions, Matrix, QuantizedTensor

ALIGNMENT = 16
FOLD_FACTOR = 256.0
DGE_K, DGE_LIMIT = 5.0, 3.0
# What a format's operand holds, if not e4m3. nvfp4's is bf16.
_ENCODINGS = {"e5m2": "e5m2", "mxfp4": "e5m2", "nvfp4": None}
# How a gathered gradient is cast, once the weight's scales are in it.
_GRADIENT_CAST = {"format": "e5m2", "scaling": "sampled"}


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
        return self.values.shape[int(self.transposed)]


@dataclass(frozen=True)
class Dge:
    """What DGE needs to find a weight's place on the e2m1 grid again."""

    weight: Array
    scales: Array | None
    by_row: bool = False


class _Rule(NamedTuple):
    """How a packed matrix becomes an operand."""

    expansion: str  # "values", "operand", or "none" where the codes are the operand
    encoding: str | None = None
    alpha: float = 1.0
    scales: Array | None = None  # unless the expansion gives them
    summed: bool = False  # the scales lie along the summed axis


def codes_are_operand(format: str, cols: int) -> bool:
    """Whether the dense codes of a matrix multiply as they are."""
    return format in FP8_FORMATS and cols % ALIGNMENT == 0


def _rule(x: QuantizedTensor, flipped: bool, keep_summed: bool, made: bool = False) -> _Rule:
    """`flipped` says that the operand is the transpose of the buffers."""
    if x.format == "nvfp4":
        shared = x.tensor_scale is not None and len(x.tensor_scale.shape) == 1
        scales = x.tensor_scale if shared or x.tensor_scale is None else x.tensor_scale.reshape([-1])
        summed = flipped and not shared
    else:
        scales = None if x.format == "mxfp4" else x.buffers.get("folded_scales", x.buffers.get("scales"))
        summed = x.granularity == ("token" if flipped else "channel")
    folds = x.format not in FP8_FORMATS and x.granularity == "token"
    if (summed and not keep_summed) or (x.capacity and not folds):
        return _Rule("values")
    ready = not (made or flipped) and "codes" in x.buffers and codes_are_operand(x.format, x.layout["cols"])
    encoding, alpha = _ENCODINGS.get(x.format, "e4m3"), FOLD_FACTOR if x.capacity else 1.0
    return _Rule("none" if ready else "operand", encoding, alpha, scales, summed)


def as_operand(
    x: Matrix, *, transpose: bool = False, keep_summed: bool = False, made: Expansions | None = None
) -> Operand:
    """Return `x`, or its transpose, as an operand. `made` are the expansions that its quantizer gave.

    Scales along the summed axis are multiplied out, unless the caller will deal with them.
    """
    depth = x.shape[0 if transpose else 1]
    if not isinstance(x, QuantizedTensor):
        return Operand(x, depth, transposed=transpose)
    flipped, made = transpose != x.transposed, made or {}
    rule = _rule(x, flipped, keep_summed, flipped in made)
    if rule.expansion == "values":
        return Operand(x.expand("values", transpose, x.dtype), depth)
    if rule.expansion == "none":
        values, scales = x.buffers["codes"], None
    elif flipped in made:
        values, scales = made[flipped]
    else:
        out = x.run_expand(expansion="operand", transpose=flipped)
        values, scales = out["out"], out.get("out_scales")
    scales = rule.scales if scales is None else scales
    if rule.summed:
        return Operand(values, depth, rule.encoding, alpha=rule.alpha, summed_scales=scales)
    return Operand(values, depth, rule.encoding, scales, rule.alpha)


def token_scales(x: Matrix, straight: Operand | None = None) -> Array | None:
    """Return the scales that the transpose of `x` leaves to the other side. `straight` is its operand."""
    if not isinstance(x, QuantizedTensor) or not (rule := _rule(x, flipped=True, keep_summed=True)).summed:
        return None
    if rule.scales is not None:
        return rule.scales
    return straight.scales if straight else x.run_expand(expansion="operand", values=False)["out_scales"]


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
        ops, "cast_transpose", {"column_factors": w.summed_scales}, straight=True, **_GRADIENT_CAST
    )
    return Operand(out["straight"], x.shape[1], "e5m2", out["straight_scale"], rough=True)


def left_operand_arguments(x: Matrix, w: Operand) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the inputs and options that make the gathering op multiply `left_operand(x, w)` by `w`."""
    inputs = {"b": w.values, "b_scales": w.scales, "column_factors": w.summed_scales}
    options = {"depth": w.depth, "alpha": w.alpha, "b_encoding": w.encoding, "b_transposed": w.transposed}
    if not isinstance(x, QuantizedTensor):
        return inputs, options if w.summed_scales is None else options | {"prepare": "cast"} | _GRADIENT_CAST
    rule = _rule(x, flipped=False, keep_summed=False)
    options |= x.layout | {"prepare": rule.expansion, "alpha": rule.alpha * w.alpha}
    return inputs | {"a_scales": rule.scales}, options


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
    **how: int,
) -> Array:
    """Return `a @ b.T * dge + bias + addend`, or with `in_place` write that into the addend.

    `how` may also hold `promote` and `spare_processors`; see GemmArgs in include/kernels.h.
    """
    inputs, options = gemm_arguments(a, b)
    inputs |= {"bias": bias, "addend": addend}
    if dge is not None:
        inputs |= {"dge_weight": dge.weight, "dge_scales": dge.scales}
        options |= {"dge_by_row": dge.by_row, "dge_k": DGE_K, "dge_limit": DGE_LIMIT}
    return ops.run("gemm", inputs, dtype=dtype, **options, **how).get("out")
