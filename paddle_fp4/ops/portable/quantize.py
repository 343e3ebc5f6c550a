"""The op quantize."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_fp4.core.formats import BLOCK_WIDTHS, FP8_FORMATS
from paddle_fp4.core.tensor import BUFFERS
from paddle_fp4.ops.portable import casts, groups, numbers, operands, outliers, scales
from paddle_fp4.ops.portable.expand import expand
from paddle_fp4.ops.portable.noise import rounding_noise
from paddle_fp4.ops.portable.pieces import Span, stacked
from paddle_fp4.ops.portable.records import join_records
from paddle_fp4.ops.portable.source import Values


class _Scaled(NamedTuple):
    values: Tensor  # ready to encode
    buffers: dict[str, Tensor]
    # What `operands.fold` takes beside the decoded codes, where outliers are folded.
    folding: tuple[Tensor, Tensor, Tensor] | None = None


def quantize(
    source: Values,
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
    joined: bool = False,
    with_codes: bool = True,
    operand: bool = False,
    transposed_operand: bool = False,
) -> dict[str, Tensor]:
    cols, clamps = source.shape[1], below + above > 0
    out: dict[str, Tensor] = {}
    # A quantile of a column or of the tensor needs all of its values at once.
    parts = [None] if clamps and granularity != "token" else source.row_spans()
    # The transposed operand's rows span all pieces, so it is then made from the codes.
    from_codes = transposed_operand and len(parts) > 1
    keeps_codes, largest = with_codes or joined, None
    if format == "nvfp4":
        amax = casts.amax(source, finite_only=True)["amax"] if amax is None else amax
        out = {} if history is None else {"next_history": scales.running_amax(history, amax)}
    elif granularity in ("tensor", "channel") and not clamps:
        largest, out = scales.ranged_amax(source, groups.AXES[granularity], amax, history, margin, corrects)

    def scale(values: Tensor) -> _Scaled:
        if format in BLOCK_WIDTHS:
            return _scale_blocks(values, format, granularity, scaling, amax)
        if clamps:
            outlier_dtype = source.dtype if compensate else None
            return _scale_clamped(values, format, granularity, scaling, below, above, outlier_dtype)
        own = numbers.largest_magnitude(values, 1, keepdim=True) if largest is None else largest
        multiplier, stored = scales.group_scale(own, format, scaling)
        return _Scaled(scales.scaled(values, multiplier, own), {"scales": stored.flatten()})

    def piece(span: Span) -> dict[str, Tensor]:
        scaled, noise = scale(source.read(span, None)), None
        if rounding == "stochastic" and 0 not in source.shape:
            noise = rounding_noise(seed, salt, scaled.values.shape[0], cols, span[0] if span else 0)
        codes = numbers.encode("e2m1" if format in BLOCK_WIDTHS else format, scaled.values, rounding, noise)
        buffers = scaled.buffers
        made: dict[str, Tensor] = {}
        if keeps_codes or from_codes:
            buffers["codes"] = codes.astype("uint8") if format in FP8_FORMATS else numbers.pack_pairs(codes)
        if transposes := [False] * operand + [True] * (transposed_operand and not from_codes):
            # Operands that stand in for the codes may be kept for a step, so they stay in bytes.
            make = _operand_maker(format, granularity, codes, scaled, as_bytes=not keeps_codes)
            for transpose in transposes:
                own_scales = operands.operand_scales(format, cols, buffers, transpose, joined)
                made |= _named(transpose, make(transpose), own_scales)
        if not joined:
            return made | buffers
        made["records"] = join_records(format, granularity, cols, buffers)
        return made | {"tensor_scale": buffers["tensor_scale"]} if format == "nvfp4" else made

    out |= stacked(piece, parts, ["tensor_scale"] + ["scales"] * (largest is not None))
    if from_codes:
        packed = {name: out[name] for name in BUFFERS if name in out}
        told: dict[str, Any] = {"capacity": (below + above) * compensate, "outlier_dtype": source.dtype}
        expanded = expand(
            format, granularity, cols, "operand", transpose=True, as_bytes=not keeps_codes, **told, **packed
        )
        out |= _named(True, expanded["out"], expanded.get("out_scales"))
    return {name: tensor for name, tensor in out.items() if keeps_codes or name != "codes"}


def _named(transpose: bool, values: Tensor, own_scales: Tensor | None) -> dict[str, Tensor]:
    name = "transposed_operand" if transpose else "operand"
    return {name: values} if own_scales is None else {name: values, f"{name}_scales": own_scales}


def _operand_maker(
    format: str, granularity: str, codes: Tensor, scaled: _Scaled, as_bytes: bool
) -> Callable[[bool], Tensor]:
    """Return a function of `transpose`, having done what the two operands share."""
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
    clamped = outliers.clamp_groups(groups.to_groups(x, granularity), below, above, outlier_dtype)
    multiplier, scale = scales.group_scale(clamped.largest, format, scaling)
    values = groups.from_groups(clamped.values * multiplier, granularity, x.shape)
    scale += clamped.poison
    buffers = {"scales": scale.flatten(), **clamped.buffers}
    if not outlier_dtype or granularity != "token" or format in FP8_FORMATS:
        return _Scaled(values, buffers)
    folded = scales.folded_scale(scale, clamped.peak)
    return _Scaled(values, buffers | {"folded_scales": folded.flatten()}, (clamped.cut, scale, folded))


def _scale_blocks(x: Tensor, format: str, granularity: str, scaling: str, amax: Tensor | None) -> _Scaled:
    width, height = BLOCK_WIDTHS[format], 16 if granularity == "tile" else 1
    padded = numbers.pad(numbers.pad(x, width), height, axis=0)
    rows, cols = padded.shape[0] // height, padded.shape[1] // width
    blocks = padded.reshape([rows, height, cols, width])
    largest = numbers.largest_magnitude(blocks, (1, 3), keepdim=True)
    buffers = {}
    if format == "mxfp4":
        multiplier, byte = scales.mxfp4_scale(largest, scaling)
    else:
        buffers["tensor_scale"] = scales.nvfp4_tensor_scale(numbers.from_bits(amax), scaling)
        multiplier, byte = scales.nvfp4_scale(blocks, largest, buffers["tensor_scale"], scaling)
    buffers["scales"] = byte.reshape([rows, cols]).astype("uint8")
    values = scales.scaled(blocks, multiplier, largest).reshape(padded.shape)
    return _Scaled(values[: x.shape[0], : x.shape[1]], buffers)
