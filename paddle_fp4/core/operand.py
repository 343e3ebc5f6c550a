"""GEMM operands: a quantized matrix in the form that the device multiplies, with its scales beside it.

Only this module knows which formats a device's tensor cores take, and so which form a packed matrix gets.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from paddle_fp4.core.formats import BLOCK_WIDTHS, FP8_FORMATS, Spec
from paddle_fp4.core.protocols import Array, Ops
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Expansions, Matrix, QuantizedTensor

ALIGNMENT = 16
# An operand that holds outliers is divided by this, so that they fit in e4m3. Its `alpha` undoes that.
FOLD_FACTOR = 256.0
DGE_K, DGE_LIMIT = 5.0, 3.0
# The encoding of a format's operand, where it is not e4m3. None means bf16.
_ENCODINGS = {"e5m2": "e5m2", "mxfp4": "e5m2", "nvfp4": None}
# How a gathered gradient is cast, once the weight's scales are multiplied in.
_GRADIENT_CAST = {"format": "e5m2", "scaling": "sampled"}


class TensorCoreFormats(NamedTuple):
    """What a device's tensor cores take; see the struct of this name in include/kernels.h."""

    fp4: bool = False
    fp8: bool = False
    e5m2_pairs: bool = True


def multiplies(ops: Ops) -> TensorCoreFormats:
    """Return what the device of `ops` multiplies. The portable ops have no 4- or 8-bit GEMM."""
    return TensorCoreFormats(*ops.multiplies) if ops.native else TensorCoreFormats()  # type: ignore[attr-defined]


def product_bits(device: TensorCoreFormats, a: str, b: str) -> int:
    """Return how many bits wide a device's GEMM is for two formats, if blocks lie along the summed axis."""
    if device.fp4 and a in BLOCK_WIDTHS and b in BLOCK_WIDTHS:
        return 4
    return 8 if device.fp8 and "nvfp4" not in (a, b) else 16


@dataclass(frozen=True)
class Operand:
    """Stands for the [rows, depth] matrix `alpha * scales[:, None] * values * summed_scales[None, :]`."""

    values: Array  # [rows, depth and zero padding], or [depth, rows] if transposed
    depth: int
    encoding: str | None = None  # e4m3 or e5m2, for uint8 values; or a block format, which stays packed
    scales: Array | None = None  # [rows] or [1]
    alpha: float = 1.0
    transposed: bool = False
    # These lie along the summed axis, so `gemm` can't apply them. The other operand must include them.
    summed_scales: Array | None = None
    allows_rounding: bool = False  # a gradient just cast to e5m2, which a CPU may round a little further
    # A packed operand's values are records, or codes with these scales beside them.
    block_scales: Array | None = None
    tiled: bool = False  # 16 rows share each block scale
    swizzled: Array | None = None  # the block scales in the tensor cores' order. If None, the GEMM makes it

    @property
    def rows(self) -> int:
        return self.values.shape[int(self.transposed)]

    @property
    def has_separate_rows(self) -> bool:
        return not (self.transposed or self.tiled)

    def select_rows(self, select: Callable[[Array], Array]) -> Operand:
        """Return some rows, if `has_separate_rows`. `select` picks them from a tensor with all the rows."""
        by_row = self.scales is not None and self.scales.shape[0] > 1
        return replace(
            self,
            values=select(self.values),
            scales=select(self.scales) if by_row else self.scales,
            block_scales=None if self.block_scales is None else select(self.block_scales),
            swizzled=None,
        )


@dataclass(frozen=True)
class Dge:
    """What the differentiable gradient estimator (DGE) needs to place a weight on the e2m1 grid."""

    weight: Array
    scales: Array | None
    by_row: bool = False


class _Conversion(NamedTuple):
    """How a packed matrix becomes an operand."""

    expansion: str  # "values", "operand", "packed", or "none" where the codes are the operand
    encoding: str | None = None
    alpha: float = 1.0
    scales: Array | None = None  # unless the expansion gives them
    summed: bool = False  # the scales lie along the summed axis


def codes_are_operand(format: str, cols: int) -> bool:
    """Whether a GEMM can read a matrix's codes directly."""
    return format in FP8_FORMATS and cols % ALIGNMENT == 0


def _stays_packed(ops: Ops, format: str, granularity: str, flipped: bool) -> bool:
    """FP4 tensor cores need blocks along the summed axis, which square tiles have in both directions."""
    return format in BLOCK_WIDTHS and (not flipped or granularity == "tile") and multiplies(ops).fp4


def _mxfp4_options(ops: Ops, format: str) -> dict[str, bool]:
    """Return the option that makes mxfp4's operand e4m3, if the device can't multiply e5m2 by e5m2."""
    return {"mxfp4_as_e4m3": True} if format == "mxfp4" and not multiplies(ops).e5m2_pairs else {}


def quantizer_options(ops: Ops, spec: Spec, operands: Collection[bool], codes: bool) -> dict[str, bool]:
    """Return the options that make the op `quantize` write these operands. True is the transposed one."""
    packed = {flip for flip in operands if _stays_packed(ops, spec.format, spec.granularity, flip)}
    widened = set(operands) - packed
    options = {
        "with_codes": codes or bool(packed),
        "operand": False in widened,
        "transposed_operand": True in widened,
    }
    if False in packed and spec.format == "nvfp4":
        options["swizzle"] = True
    return options | _mxfp4_options(ops, spec.format)


def quantizer_operands(out: dict[str, Array]) -> Expansions:
    """Pick the operands that `quantizer_options` asked for out of the op's outputs."""
    expansions = {False: {"out_swizzled": out["swizzled"]}} if "swizzled" in out else {}
    for flip, name in ((False, "operand"), (True, "transposed_operand")):
        if name in out:
            expansions[flip] = {"out": out[name], "out_scales": out.get(f"{name}_scales")}
    return expansions


def _conversion(
    x: QuantizedTensor, flipped: bool, keep_summed: bool, is_expanded: bool = False
) -> _Conversion:
    """`flipped` says that the operand is the buffers' transpose, and `is_expanded` that it exists already."""
    if x.format == "nvfp4":
        # Gathered rows each bring their own rank's tensor scale.
        has_one_scale = x.tensor_scale is not None and len(x.tensor_scale.shape) == 1
        scales = x.tensor_scale if has_one_scale or x.tensor_scale is None else x.tensor_scale.reshape([-1])
        summed = flipped and not has_one_scale
    else:
        has_one_scale = True
        scales = None if x.format == "mxfp4" else x.buffers.get("folded_scales", x.buffers.get("scales"))
        summed = x.granularity == ("token" if flipped else "channel")
    if has_one_scale and _stays_packed(x.ops, x.format, x.granularity, flipped):
        return _Conversion("packed", x.format, scales=scales)
    folds_outliers = x.format not in FP8_FORMATS and x.granularity == "token"
    if (summed and not keep_summed) or (x.capacity and not folds_outliers):
        return _Conversion("values")
    codes_suffice = (
        not (is_expanded or flipped)
        and "codes" in x.buffers
        and codes_are_operand(x.format, x.layout["cols"])
    )
    encoding = "e4m3" if _mxfp4_options(x.ops, x.format) else _ENCODINGS.get(x.format, "e4m3")
    alpha = FOLD_FACTOR if x.capacity else 1.0
    return _Conversion("none" if codes_suffice else "operand", encoding, alpha, scales, summed)


def as_operand(
    x: Matrix, *, transpose: bool = False, keep_summed: bool = False, expansions: Expansions | None = None
) -> Operand:
    """Return `x`, or its transpose, as an operand. `expansions` are those that its quantizer wrote.

    Scales along the summed axis are multiplied into the values, unless the caller asks to `keep_summed`.
    """
    depth = x.shape[0 if transpose else 1]
    if not isinstance(x, QuantizedTensor):
        return Operand(x, depth, transposed=transpose)
    flipped, expansions = transpose != x.transposed, expansions or {}
    conversion = _conversion(x, flipped, keep_summed, flipped in expansions)
    if conversion.expansion == "values":
        return Operand(x.expand("values", transpose, x.dtype), depth)
    if conversion.expansion == "packed":
        return _packed_operand(x, conversion, depth, flipped, expansions)
    if conversion.expansion == "none":
        out: Mapping[str, Array] = {"out": x.buffers["codes"]}
    else:
        out = expansions.get(flipped) or x.run_expand(
            expansion="operand", transpose=flipped, **_mxfp4_options(x.ops, x.format)
        )
    values = out["out"]
    scales = conversion.scales if out.get("out_scales") is None else out["out_scales"]
    if conversion.summed:
        return Operand(values, depth, conversion.encoding, alpha=conversion.alpha, summed_scales=scales)
    return Operand(values, depth, conversion.encoding, scales, conversion.alpha)


def _packed_operand(
    x: QuantizedTensor, conversion: _Conversion, depth: int, flipped: bool, expansions: Expansions
) -> Operand:
    if flipped:
        out = x.run_expand(expansion="packed", transpose=True)
        values, blocks, swizzled = out["out"], out["out_blocks"], out["out_swizzled"]
    else:
        values, blocks = x.buffers.get("records", x.buffers.get("codes")), x.buffers.get("scales")
        swizzled = expansions.get(False, {}).get("out_swizzled")
    tiled = x.granularity == "tile"
    return Operand(
        values, depth, x.format, conversion.scales, block_scales=blocks, tiled=tiled, swizzled=swizzled
    )


def token_scales(x: Matrix, untransposed: Operand | None = None) -> Array | None:
    """Return the `summed_scales` of the transpose of `x`. `untransposed` is its operand, if it has one."""
    if not isinstance(x, QuantizedTensor):
        return None
    conversion = _conversion(x, flipped=True, keep_summed=True)
    if not conversion.summed:
        return None
    if conversion.scales is not None:
        return conversion.scales
    if untransposed:
        return untransposed.scales
    return x.run_expand(expansion="operand", values=False)["out_scales"]


def cast_operands(out: dict[str, Array], format: str, shape: list[int]) -> list[Operand | None]:
    """Read the untransposed and the transposed operand from the outputs of `cast_transpose`."""
    return [
        Operand(out[name], depth, format, out[f"{name}_scale"], allows_rounding=True) if name in out else None
        for name, depth in (("untransposed", shape[1]), ("transposed", shape[0]))
    ]


def left_operand(ops: Ops, x: Matrix, w: Operand) -> Operand:
    """Prepare `x` to be multiplied by `w`. If `w` has summed scales, `x` is a plain gradient."""
    if w.summed_scales is None:
        return as_operand(x)
    out = Source(x).run(
        ops, "cast_transpose", {"column_factors": w.summed_scales}, untransposed=True, **_GRADIENT_CAST
    )
    return Operand(out["untransposed"], x.shape[1], "e5m2", out["untransposed_scale"], allows_rounding=True)


def _side_arguments(side: str, x: Operand) -> tuple[dict[str, Any], dict[str, Any]]:
    inputs = {side: x.values, f"{side}_scales": x.scales}
    options = {
        f"{side}_encoding": x.encoding,
        f"{side}_transposed": x.transposed,
        f"{side}_allows_rounding": x.allows_rounding,
    }
    if x.encoding not in BLOCK_WIDTHS:
        return inputs, options
    inputs |= {f"{side}_blocks": x.block_scales, f"{side}_swizzled": x.swizzled}
    return inputs, options | {f"{side}_tiled": x.tiled}


def left_operand_arguments(x: Matrix, w: Operand) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the inputs and options that make the gathering op multiply `left_operand(x, w)` by `w`."""
    inputs, options = _side_arguments("b", w)
    inputs["column_factors"] = w.summed_scales
    options |= {"depth": w.depth, "alpha": w.alpha}
    if not isinstance(x, QuantizedTensor):
        if w.summed_scales is not None:
            options |= {"prepare": "cast"} | _GRADIENT_CAST
        return inputs, options
    conversion = _conversion(x, flipped=False, keep_summed=False)
    options |= x.layout | {"prepare": conversion.expansion, "alpha": conversion.alpha * w.alpha}
    return inputs | {"a_scales": conversion.scales}, options


def gemm_arguments(a: Operand, b: Operand) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the inputs and options by which an op takes two operands."""
    a_inputs, a_options = _side_arguments("a", a)
    b_inputs, b_options = _side_arguments("b", b)
    # A program reads a depth of tokens from some tensor's shape. If both operands are packed, no tensor has
    # that length, so the op works it out.
    depth = a.depth if a.block_scales is None or b.block_scales is None else None
    return a_inputs | b_inputs, a_options | b_options | {"depth": depth, "alpha": a.alpha * b.alpha}


def gemm(
    ops: Ops,
    a: Operand,
    b: Operand,
    dtype: str,
    bias: Array | None = None,
    addend: Array | None = None,
    dge: Dge | None = None,
    **kernel_options: int,
) -> Array:
    """Return `a @ b.T * dge + bias + addend`, or with `in_place` write that into the addend.

    `kernel_options` may also hold `promote` and `spare_processors`; see GemmArgs in include/kernels.h.
    """
    inputs, options = gemm_arguments(a, b)
    inputs |= {"bias": bias, "addend": addend}
    if dge is not None:
        inputs |= {"dge_weight": dge.weight, "dge_scales": dge.scales}
        options |= {"dge_by_row": dge.by_row, "dge_k": DGE_K, "dge_limit": DGE_LIMIT}
    return ops.run("gemm", inputs, dtype=dtype, **options, **kernel_options).get("out")
