"""The op quantize, which turns a matrix into codes and scales, and into GEMM operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from paddle import Tensor

from paddle_fp4.core.formats import BLOCK_WIDTHS, FP8_FORMATS
from paddle_fp4.core.tensor import BUFFERS
from paddle_fp4.ops.portable import casts, groups, numbers, operands, scales
from paddle_fp4.ops.portable.expand import expand
from paddle_fp4.ops.portable.pieces import Span, concat_named_pieces
from paddle_fp4.ops.portable.records import join_records
from paddle_fp4.ops.portable.source import LazyMatrix


class _Folding(NamedTuple):
    """What `operands.fold` needs to add the outliers back."""

    clamp_error: Tensor
    scale: Tensor
    folded_scale: Tensor


class _Scaled(NamedTuple):
    values: Tensor  # ready to encode
    buffers: dict[str, Tensor]
    folding: _Folding | None = None


def quantize(
    source: LazyMatrix,
    format: str,
    granularity: str,
    scaling: str = "exact",
    rounding: str = "nearest_even",
    below: int = 0,
    above: int = 0,
    compensate: bool = False,
    group_size: int = 0,
    amax: Tensor | None = None,
    history: Tensor | None = None,
    margin: int = 0,
    corrects: bool = False,
    seed: Tensor | None = None,
    salt: int = 0,
    as_records: bool = False,
    with_codes: bool = True,
    operand: bool = False,
    transposed_operand: bool = False,
) -> dict[str, Tensor]:
    cols = source.shape[1]
    clamps = below + above > 0
    out: dict[str, Tensor] = {}
    # A quantile of a column or of the tensor needs all of its values at once.
    parts = [None] if clamps and granularity != "token" else source.row_spans()
    # The transposed operand's rows span all pieces, so it is then made from the codes.
    from_codes = transposed_operand and len(parts) > 1
    keeps_codes = with_codes or as_records
    shared_amax = None  # of groups that span all pieces
    if format == "nvfp4":
        amax = casts.amax(source, finite_only=True)["amax"] if amax is None else amax
        out = {} if history is None else {"next_history": scales.running_amax(history, amax)}
    elif granularity in ("tensor", "channel") and not clamps:
        axis = groups.AXES[granularity]
        shared_amax, out = scales.amax_with_history(source, axis, amax, history, margin, corrects)

    def scale(values: Tensor) -> _Scaled:
        if format in BLOCK_WIDTHS:
            return _scale_blocks(values, format, granularity, scaling, amax)
        if clamps:
            outlier_dtype = source.dtype if compensate else None
            return _scale_clamped(values, format, granularity, scaling, below, above, outlier_dtype)
        group_amax = shared_amax
        if group_amax is None:
            group_amax = numbers.largest_magnitude(values, 1, keepdim=True)
        multiplier, stored = scales.group_scale(group_amax, format, scaling)
        return _Scaled(scales.scaled(values, multiplier, group_amax), {"scales": stored.flatten()})

    def piece(span: Span) -> dict[str, Tensor]:
        scaled = scale(source.read(span, None))
        noise = None
        if rounding == "stochastic" and 0 not in source.shape:
            first_row = 0 if span is None else span.start
            noise = numbers.rounding_noise(seed, salt, scaled.values.shape[0], cols, first_row)
        codes = numbers.encode("e2m1" if format in BLOCK_WIDTHS else format, scaled.values, rounding, noise)
        buffers = scaled.buffers
        outputs: dict[str, Tensor] = {}
        if keeps_codes or from_codes:
            buffers["codes"] = codes.astype("uint8") if format in FP8_FORMATS else numbers.pack_pairs(codes)
        transposes = [False] if operand else []
        if transposed_operand and not from_codes:
            transposes.append(True)
        if transposes:
            # Operands that are saved in place of the codes live for a step, so they are held as bytes.
            make = _operand_maker(format, granularity, codes, scaled, as_bytes=not keeps_codes)
            for transpose in transposes:
                operand_scales = operands.operand_scales(format, cols, buffers, transpose, as_records)
                outputs |= _operand_outputs(transpose, make(transpose), operand_scales)
        if not as_records:
            return outputs | buffers
        outputs["records"] = join_records(format, granularity, cols, buffers)
        return outputs | {"tensor_scale": buffers["tensor_scale"]} if format == "nvfp4" else outputs

    shared = ["tensor_scale"] if shared_amax is None else ["tensor_scale", "scales"]
    out |= concat_named_pieces(piece, parts, shared)
    if from_codes:
        packed = {name: out[name] for name in BUFFERS if name in out}
        expanded = expand(
            format,
            granularity,
            cols,
            "operand",
            transpose=True,
            as_bytes=not keeps_codes,
            capacity=below + above if compensate else 0,
            outlier_dtype=source.dtype,
            **packed,
        )
        out |= _operand_outputs(True, expanded["out"], expanded.get("out_scales"))
    return {name: tensor for name, tensor in out.items() if keeps_codes or name != "codes"}


def _operand_outputs(transpose: bool, values: Tensor, operand_scales: Tensor | None) -> dict[str, Tensor]:
    name = "transposed_operand" if transpose else "operand"
    return {name: values} if operand_scales is None else {name: values, f"{name}_scales": operand_scales}


def _operand_maker(
    format: str, granularity: str, codes: Tensor, scaled: _Scaled, as_bytes: bool
) -> Callable[[bool], Tensor]:
    """Do the work that the two operands share, and return a function of `transpose` that finishes one."""
    if format in BLOCK_WIDTHS:
        decoded, block_scales = numbers.decode("e2m1", codes), scaled.buffers["scales"]
        return lambda transpose: operands.block_operand(
            format, granularity, decoded, block_scales, transpose, as_bytes
        )
    values = operands.operand_bytes(format, codes) if as_bytes else numbers.decode(format, codes)
    if scaled.folding:
        values = operands.fold(values, *scaled.folding)
    return lambda transpose: operands.lay_out(values, transpose, "uint8" if as_bytes else "bfloat16")


def _scale_clamped(
    x: Tensor, format: str, granularity: str, scaling: str, below: int, above: int, outlier_dtype: str | None
) -> _Scaled:
    clamped = groups.clamp_groups(groups.to_groups(x, granularity), below, above, outlier_dtype)
    multiplier, scale = scales.group_scale(clamped.amax, format, scaling)
    values = groups.from_groups(clamped.values * multiplier, granularity, x.shape)
    scale += clamped.nan_if_not_finite
    buffers = {"scales": scale.flatten(), **clamped.buffers}
    if not outlier_dtype or granularity != "token" or format in FP8_FORMATS:
        return _Scaled(values, buffers)
    folded = scales.folded_scale(scale, clamped.unclamped_amax)
    buffers["folded_scales"] = folded.flatten()
    return _Scaled(values, buffers, _Folding(clamped.clamp_error, scale, folded))


def _scale_blocks(x: Tensor, format: str, granularity: str, scaling: str, amax: Tensor | None) -> _Scaled:
    width = BLOCK_WIDTHS[format]
    height = 16 if granularity == "tile" else 1
    padded = numbers.pad(numbers.pad(x, width), height, axis=0)
    rows, cols = padded.shape[0] // height, padded.shape[1] // width
    blocks = padded.reshape([rows, height, cols, width])
    block_amax = numbers.largest_magnitude(blocks, (1, 3), keepdim=True)
    buffers = {}
    if format == "mxfp4":
        multiplier, byte = scales.mxfp4_scale(block_amax, scaling)
    else:
        buffers["tensor_scale"] = scales.nvfp4_tensor_scale(numbers.from_bits(amax), scaling)
        multiplier, byte = scales.nvfp4_scale(blocks, block_amax, buffers["tensor_scale"], scaling)
    buffers["scales"] = byte.reshape([rows, cols]).astype("uint8")
    values = scales.scaled(blocks, multiplier, block_amax).reshape(padded.shape)
    return _Scaled(values[: x.shape[0], : x.shape[1]], buffers)
