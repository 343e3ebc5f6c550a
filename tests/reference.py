"""The arithmetic of docs/numerics.md in NumPy and ml_dtypes. It shares no code with the package."""

import math
from fractions import Fraction
from types import SimpleNamespace

import ml_dtypes
import numpy as np

F32 = np.float32
TYPES = {"e2m1": ml_dtypes.float4_e2m1fn, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
MAX = {"e2m1": 6.0, "e1m2": 7.0, "e4m3": 448.0, "e5m2": 57344.0}


def code_values(format):
    if format == "e1m2":
        return np.concatenate([np.arange(8.0), -np.arange(8.0)]).astype(F32)
    return np.arange(16 if format == "e2m1" else 256, dtype=np.uint8).view(TYPES[format]).astype(F32)


def to_codes(scaled, format, rounding="nearest_even"):
    scaled = np.clip(scaled, -MAX[format], MAX[format]).astype(F32)
    values = code_values(format)
    sign = np.signbit(scaled) * np.uint8(len(values) // 2)
    if rounding == "nearest_even" and format == "e1m2":
        return np.rint(np.abs(scaled)).astype(np.uint8) + sign
    if rounding == "nearest_even":
        return scaled.astype(TYPES[format]).view(np.uint8)
    grid = values[: len(values) // 2].astype(np.float64)
    grid = grid[np.isfinite(grid)]
    midpoints = (grid[1:] + grid[:-1]) / 2
    away, inward = (np.searchsorted(midpoints, np.abs(scaled), side) for side in ("right", "left"))
    return np.where(np.signbit(scaled), inward, away).astype(np.uint8) + sign


def pack(codes, format):
    if format in ("e4m3", "e5m2"):
        return codes
    codes = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
    return codes[:, 0::2] | codes[:, 1::2] << 4


def multiplier_and_scale(amax, format, scaling):
    if amax == 0:
        return F32(0), F32(0)
    top = F32(MAX[format])
    amax = max(F32(amax), top * F32(2.0**-126))
    if scaling == "exact":
        return top / amax, amax / top
    if scaling == "rounded_up":
        mantissa, exponent = math.frexp(float(amax) / float(top))
        scale = F32(math.ldexp(math.ceil(mantissa * 16), exponent - 4))
        return F32(1) / scale, scale
    ratio, exponent = Fraction(float(top)) / Fraction(float(amax)), 128
    while Fraction(2) ** exponent > ratio:
        exponent -= 1
    return F32(2.0**exponent), F32(2.0**-exponent)


def quantize(
    x,
    format="e2m1",
    granularity="token",
    scaling=None,
    rounding="nearest_even",
    clip=None,
    compensate=True,
    amax=None,
):
    """`x` is a float32 matrix. `amax` stands in for the tensor's own."""
    if format in ("mxfp4", "nvfp4"):
        return quantize_blocks(x, format, 16 if granularity == "tile" else 1, scaling, rounding)
    groups = {"token": x, "channel": x.T, "tensor": x.reshape(1, -1)}[granularity]
    codes, values = np.zeros(groups.shape, np.uint8), np.full(groups.shape, np.nan, F32)
    scales = np.full(len(groups), np.nan, F32)
    for i, group in enumerate(groups):
        if not np.isfinite(group).all():
            continue
        clamped, n = group, len(group)
        if clip is not None:
            ordered = np.sort(group)
            low, high = ordered[int((1 - clip) * n)] + F32(0), ordered[min(int(clip * n), n - 1)] + F32(0)
            clamped = np.where(group < low, low, np.where(group > high, high, group))
        largest = np.abs(clamped).max(initial=0) if amax is None else amax
        multiplier, scales[i] = multiplier_and_scale(largest, format, scaling or "exact")
        with np.errstate(over="ignore"):
            codes[i] = to_codes(clamped * multiplier, format, rounding)
            values[i] = code_values(format)[codes[i]] * scales[i]
            outliers = (group != clamped) & compensate
            values[i, outliers] += (group - clamped)[outliers]

    def matrix(a):
        return a.T if granularity == "channel" else a.reshape(x.shape)

    values = np.clip(values, np.finfo(F32).min, np.finfo(F32).max)
    return SimpleNamespace(codes=pack(matrix(codes), format), scales=scales, values=matrix(values))


def quantize_blocks(x, format, height, scaling, rounding):
    width = 32 if format == "mxfp4" else 16
    codes, values = np.zeros(x.shape, np.uint8), np.full(x.shape, np.nan, F32)
    scales = np.zeros((math.ceil(x.shape[0] / height), math.ceil(x.shape[1] / width)), np.uint8)
    tensor_scale = max(np.abs(x[np.isfinite(x)]).max(initial=0) / F32(2688), F32(2.0**-120))
    for_server = format == "nvfp4" and scaling in ("pow2", "mse")
    if for_server:
        peak = max(float(np.abs(x[np.isfinite(x)]).max(initial=0)), 1e-60)
        tensor_scale = F32(2.0 ** max(math.ceil(math.log2(peak / 1536)), -110))
    for i, j in np.ndindex(scales.shape):
        where = np.s_[i * height : (i + 1) * height, j * width : (j + 1) * width]
        amax = np.abs(x[where]).max()
        if not np.isfinite(amax):
            scales[i, j] = 255 if format == "mxfp4" else 0x7F
            continue
        if format == "mxfp4":
            size = max(float(amax), 1e-60)
            exponent = (
                math.ceil(math.log2(size / 6)) if scaling == "rceil" else math.floor(math.log2(size)) - 2
            )
            exponent = max(exponent, -127)
            scales[i, j], multiplier, block_scale, outer = (
                exponent + 127,
                F32(2.0**-exponent),
                F32(2.0**exponent),
                1,
            )
        else:
            byte = np.clip(amax / F32(6) / tensor_scale, F32(0 if for_server else 2.0**-6), F32(448))
            byte = int(byte.astype(TYPES["e4m3"]).view(np.uint8))
            if scaling == "mse":
                tried = np.clip(np.arange(byte - 1, byte + 7), 1, 126)
                byte = min(tried, key=lambda byte: block_error(x[where], tensor_scale, byte))
            scales[i, j], block_scale, outer = byte, code_values("e4m3")[byte], tensor_scale
            multiplier = F32(1) / tensor_scale / block_scale if byte else F32(0)
        with np.errstate(over="ignore"):
            codes[where] = to_codes(x[where] * multiplier, "e2m1", rounding)
            values[where] = code_values("e2m1")[codes[where]] * block_scale * F32(outer)
    values = np.clip(values, np.finfo(F32).min, np.finfo(F32).max)
    return SimpleNamespace(codes=pack(codes, format), scales=scales, values=values, tensor_scale=tensor_scale)


def block_error(block, tensor_scale, byte):
    """The squared error under this block scale, with each value's cut to 1024ths of the scale."""
    unit = code_values("e4m3")[byte]
    sizes = np.abs(block) * (F32(1) / tensor_scale / unit)
    errors = np.minimum(sizes - code_values("e2m1")[to_codes(sizes, "e2m1")], 8)
    return F32(np.square(np.trunc(errors * 1024).astype(int)).sum()) * (unit * unit)


def sampled_cast(x, format):
    """Return the codes and the scale of an FP8 cast whose power of two comes from a sample of the rows."""
    if not np.isfinite(x).all():
        return np.zeros(x.shape, np.uint8), F32(np.nan)
    rows = [row for row in range(len(x)) if row % 32 == row // 32 % 32]
    amax, roomy = float(np.abs(x).max(initial=0)), 64 * float(np.abs(x[rows]).max(initial=0))
    multiplier, scale = multiplier_and_scale(roomy if roomy < 2.0**128 else 0, format, "pow2")
    if not multiplier or amax * float(multiplier) > MAX[format]:
        multiplier, scale = multiplier_and_scale(amax, format, "pow2")
    return to_codes(x * multiplier, format), scale


def token_factors(input_amaxes, gradient_amaxes):
    """Return what nvfp4 multiplies each token's input and gradient by, ahead of the Hadamard transform."""
    x, grad = input_amaxes.astype(np.float64), gradient_amaxes.astype(np.float64)
    with np.errstate(all="ignore"):
        factors = np.exp2(np.floor(np.log2(grad / x) / 2 + 0.5))
        both = np.where(x * grad == 0, 0, [factors, 1 / factors])
    return np.where(np.isfinite(x + grad), both, 1).astype(F32)


def dge(scaled, k=5.0, limit=3.0):
    size = np.abs(np.asarray(scaled, np.float64))
    grid = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    interval = np.clip(np.searchsorted(grid, size, "right") - 1, 0, 6)
    low, width = grid[interval], np.diff(grid)[interval]
    with np.errstate(divide="ignore"):
        slope = np.minimum(limit, np.abs(2 * (np.minimum(size, 6) - low) / width - 1) ** (1 / k - 1) / k)
    return np.where(size > 6.000002, 0, slope)


def recipe_operands(name, x, w, weight=True, activation=True):
    """Return what a recipe makes of the input and the weight, with exact residuals, and DGE's factors."""
    fp8 = {"format": "e4m3", "granularity": "tensor"}
    slope = np.ones_like(w)
    if name == "off":
        return x, w, slope
    if name == "fp4":
        x = (quantize(x, clip=0.99) if activation else quantize(x, "e4m3")).values
        packed = quantize(w, "e2m1", "channel", "rounded_up") if weight else quantize(w, "e4m3", "channel")
        return x, packed.values, dge(w / np.where(packed.scales, packed.scales, 1)) if weight else slope
    if name == "msamp":
        options = {"scaling": "pow2", "rounding": "nearest_up"}
        x = quantize(x, clip=0.99, compensate=False, **options).values if activation else x
        if weight:
            packed = quantize(w, **options)
            w, slope = packed.values, dge(w / np.where(packed.scales, packed.scales, 1)[:, None])
    if name in ("fp8", "msamp"):
        return quantize(x, **fp8).values, quantize(w, **fp8).values, slope
    if name == "nvfp4_qat":
        x = quantize(x, "nvfp4", scaling="pow2") if activation else quantize(x, **fp8)
        return (
            x.values,
            (quantize(w.T, "nvfp4", scaling="mse") if weight else quantize(w.T, **fp8)).values.T,
            slope,
        )
    scaling = "floor" if name == "mxfp4" else "pow2"
    x = quantize(x, name, scaling=scaling).values if activation else quantize(x, **fp8).values
    if not weight:
        return x, quantize(w, **fp8).values, slope
    if name == "mxfp4":
        return x, quantize(w.T, name).values.T, slope
    return x, quantize(w, name, "tile", scaling).values, slope


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def silu_and_slope(x):
    gate = 1 / (1 + np.exp(-x.astype(np.float64)))
    return x * gate, gate + x * gate * (1 - gate)


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def sylvester(x):
    """Multiply the last axis by the Hadamard matrix of its size, in the dtype of `x`."""
    if x.shape[-1] == 1:
        return x
    low, high = map(sylvester, np.split(x, 2, axis=-1))
    return np.concatenate([low + high, low - high], axis=-1)


def wire_round(blocks):
    """Return the int8 codes and bf16 scales of transformed values, [rows, blocks, 32]."""
    amax = np.abs(blocks).max(axis=-1, keepdims=True)
    finite = np.isfinite(amax)
    mantissa, exponent = np.frexp(np.maximum(np.where(finite, amax, 0) * F32(1 / 127), F32(2.0**-126)))
    scales = np.ldexp(np.ceil(mantissa * 256) / 256, exponent).astype(F32)
    codes = np.rint(np.where(finite, blocks, 0) * (F32(1) / scales)).astype(np.int8)
    return codes, np.where(finite, scales, np.nan).astype(ml_dtypes.bfloat16)


@np.errstate(invalid="ignore")
def wire_encode(x):
    rows, blocks = len(x), math.ceil(x.shape[1] / 32)
    padded = np.pad(x.astype(F32), [(0, 0), (0, -x.shape[1] % 32)])
    return wire_round(sylvester(padded.reshape(rows, 2 * blocks, 16) / F32(16)).reshape(rows, blocks, 32))


@np.errstate(over="ignore", invalid="ignore")
def wire_add(parts):
    """Add encoded parts in their order. The sum is still transformed."""
    return sum(codes.astype(F32) * scales.astype(F32) for codes, scales in parts)


@np.errstate(over="ignore", invalid="ignore")
def wire_decode(blocks, cols):
    rows, count, _ = blocks.shape
    return sylvester(blocks.reshape(rows, 2 * count, 16)).reshape(rows, 32 * count)[:, :cols]


def wire_words(codes, scales):
    """Return the int32 rows that travel."""
    rows, blocks, _ = codes.shape
    tail = np.pad(scales.reshape(rows, blocks).view(np.int8), [(0, 0), (0, -2 * blocks % 16)])
    return np.concatenate([codes.reshape(rows, 32 * blocks), tail], axis=1).view(np.int32)


def wire_sum(products, all_reduce=False):
    """Return what the ranks' products add up to at wire=8. Past two ranks, an all-reduce rounds again."""
    total = wire_add(map(wire_encode, products))
    if all_reduce and len(products) > 2:
        total = wire_add([wire_round(total)])
    return wire_decode(total, products[0].shape[1])
