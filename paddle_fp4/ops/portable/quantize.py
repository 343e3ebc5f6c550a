"""The op quantize."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from paddle import Tensor

from paddle_fp4.core.formats import BLOCK_WIDTHS, FP8_FORMATS
from paddle_fp4.ops.portable import casts, groups, numbers, operands, outliers, scales
from paddle_fp4.ops.portable.noise import rounding_noise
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
    rows, cols = source.values.shape
    out: dict[str, Tensor] = {}
    if format in BLOCK_WIDTHS:
        scaled = _scale_blocks(source, format, granularity, scaling, amax)
    elif below + above:
        scaled = _scale_clamped(source, format, granularity, scaling, below, above, compensate)
    else:
        largest, out = scales.ranged_amax(
            source.values, groups.AXES[granularity], amax, history, margin, corrects
        )
        multiplier, scale = scales.group_scale(largest, format, scaling)
        scaled = _Scaled(scales.scaled(source.values, multiplier, largest), {"scales": scale.flatten()})

    noise = rounding_noise(seed, salt, rows, cols) if rounding == "stochastic" and rows * cols else None
    codes = numbers.encode("e2m1" if format in BLOCK_WIDTHS else format, scaled.values, rounding, noise)
    buffers = scaled.buffers
    if with_codes or joined:
        buffers["codes"] = codes.astype("uint8") if format in FP8_FORMATS else numbers.pack_pairs(codes)
    if operand or transposed_operand:
        # Operands that stand in for the codes are kept until backward, so they stay as small as native ones.
        make = _operand_maker(format, granularity, codes, scaled, as_bytes="codes" not in buffers)
        for name, transpose in [("operand", False)] * operand + [
            ("transposed_operand", True)
        ] * transposed_operand:
            out[name] = make(transpose)
            if (own_scales := operands.operand_scales(format, cols, buffers, transpose, joined)) is not None:
                out[f"{name}_scales"] = own_scales
    if not joined:
        return out | buffers
    out["records"] = join_records(format, granularity, cols, buffers)
    return out | {"tensor_scale": buffers["tensor_scale"]} if format == "nvfp4" else out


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
    source: Values, format: str, granularity: str, scaling: str, below: int, above: int, compensate: bool
) -> _Scaled:
    shape = source.values.shape
    grouped = groups.to_groups(source.values, granularity)
    clamped = outliers.clamp_groups(grouped, below, above, source.dtype if compensate else None)
    multiplier, scale = scales.group_scale(clamped.largest, format, scaling)
    values = groups.from_groups(clamped.values * multiplier, granularity, shape)
    scale += clamped.poison
    buffers = {"scales": scale.flatten(), **clamped.buffers}
    if not compensate or granularity != "token" or format in FP8_FORMATS:
        return _Scaled(values, buffers)
    folded = scales.folded_scale(scale, clamped.peak)
    return _Scaled(values, buffers | {"folded_scales": folded.flatten()}, (clamped.cut, scale, folded))


def _scale_blocks(
    source: Values, format: str, granularity: str, scaling: str, amax: Tensor | None
) -> _Scaled:
    width, height = BLOCK_WIDTHS[format], 16 if granularity == "tile" else 1
    padded = numbers.pad(numbers.pad(source.values, width), height, axis=0)
    rows, cols = padded.shape[0] // height, padded.shape[1] // width
    blocks = padded.reshape([rows, height, cols, width])
    largest = numbers.largest_magnitude(blocks, (1, 3), keepdim=True)
    buffers = {}
    if format == "mxfp4":
        multiplier, byte = scales.mxfp4_scale(largest, scaling)
    else:
        amax = casts.amax(source, finite_only=True)["amax"] if amax is None else amax
        buffers["tensor_scale"] = scales.nvfp4_tensor_scale(numbers.from_bits(amax))
        multiplier, byte = scales.nvfp4_scale(largest, buffers["tensor_scale"])
    buffers["scales"] = byte.reshape([rows, cols]).astype("uint8")
    values = scales.scaled(blocks, multiplier, largest).reshape(padded.shape)
    return _Scaled(values[: source.values.shape[0], : source.values.shape[1]], buffers)
