"""Quantizes a weight as training did, and holds its codes and scales in NumPy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from ml_dtypes import float8_e4m3fn

from paddle_fp4.core.formats import BLOCK_WIDTHS
from paddle_fp4.core.recipe import Scheme
from paddle_fp4.core.weight import quantize_weight
from paddle_fp4.integrations.reader.architecture import StoredLinear
from paddle_fp4.integrations.reader.quantized import E2M1_VALUES, unpack_codes
from paddle_fp4.ops import ops_for
from paddle_fp4.paddle_api.amp import exact_ops

_E4M3_VALUES = np.arange(256, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
_E8M0_VALUES = np.exp2(np.arange(-127.0, 128.0)).astype(np.float32)
_E4M3_MIN_NORMAL, _E4M3_MAX = 2.0**-6, 448.0
_MIN_GLOBAL_SCALE = np.float32(2.0**-110)  # as in training. Its reciprocal is finite.


def _to_e4m3(values: np.ndarray) -> np.ndarray:
    return values.astype(float8_e4m3fn).view(np.uint8)


def _repeat_columns(array: np.ndarray, columns: int) -> np.ndarray:
    return np.repeat(array, columns // array.shape[1], axis=1)


@dataclass(frozen=True)
class QuantizedWeight:
    """An [out, in] weight. Each row has scales of its own, so rows can be regrouped without loss."""

    format: str  # nvfp4, mxfp4 or fp8
    codes: np.ndarray  # uint8 [out, in], not packed
    block_scales: np.ndarray  # uint8 [out, blocks]. fp8 has no blocks.
    scales: np.ndarray  # float32 [out, shards of `in`]

    def rows(self, index: np.ndarray) -> QuantizedWeight:
        return QuantizedWeight(self.format, self.codes[index], self.block_scales[index], self.scales[index])

    def values(self) -> np.ndarray:
        columns = self.codes.shape[1]
        if self.format == "fp8":
            return _E4M3_VALUES[self.codes] * _repeat_columns(self.scales, columns)
        blocks = (_E4M3_VALUES if self.format == "nvfp4" else _E8M0_VALUES)[self.block_scales]
        return (
            E2M1_VALUES[self.codes] * _repeat_columns(blocks, columns) * _repeat_columns(self.scales, columns)
        )

    def with_scale(self, scale: np.ndarray) -> QuantizedWeight:
        """The nearest weight under a larger or equal `scale`, which is one number or one for each row."""
        scales = np.broadcast_to(scale, (len(self.codes), 1))
        if (self.scales == scales).all():
            return replace(self, scales=scales)
        ratio = self.scales / np.where(scales > 0, scales, np.float32(1))

        def rescaled(e4m3: np.ndarray) -> np.ndarray:
            return _to_e4m3(_E4M3_VALUES[e4m3] * _repeat_columns(ratio, e4m3.shape[1]))

        if self.format == "fp8":
            return replace(self, scales=scales, codes=rescaled(self.codes))
        # The 4-bit codes stay as they were trained, and only the block scales are rounded again.
        return replace(self, scales=scales, block_scales=rescaled(self.block_scales))

    def times(self, power_of_two: float) -> QuantizedWeight:
        if self.format != "mxfp4":
            return replace(self, scales=self.scales * np.float32(power_of_two))
        blocks = self.block_scales.astype(np.int16) + int(math.log2(power_of_two))
        return replace(self, block_scales=blocks.clip(0, 254).astype(np.uint8))

    def exact_shifts(self) -> range:
        """Each n for which nvfp4's block scales times 2^n are exact, and no more of them are subnormal."""
        blocks = _E4M3_VALUES[self.block_scales[self.block_scales > 0]]
        least = min(math.ceil(math.log2(_E4M3_MIN_NORMAL / blocks.min())), 0)
        return range(least, math.floor(math.log2(_E4M3_MAX / blocks.max())) + 1)

    def underflow_share(self, rescaled: QuantizedWeight, by_row: bool) -> float:
        """The share of the norm that lies in blocks whose scale has become subnormal in `rescaled`.

        Those have lost bits, and vLLM's Marlin kernel reads them as zero. `by_row` gives the worst row's.
        """
        is_subnormal = _E4M3_VALUES[rescaled.block_scales] < _E4M3_MIN_NORMAL
        at_risk = is_subnormal & (rescaled.block_scales != self.block_scales)
        if not at_risk.any():
            return 0.0
        squares = self.values().astype(np.float64) ** 2
        axis = 1 if by_row else None
        lost = (squares * _repeat_columns(at_risk, squares.shape[1])).sum(axis)
        total = squares.sum(axis)
        return math.sqrt(np.max(lost / np.where(total > 0, total, 1)))


ExportedWeight = QuantizedWeight | np.ndarray  # An array is stored unpacked, in the model's dtype.


def values_of(weight: ExportedWeight) -> np.ndarray:
    return weight.values() if isinstance(weight, QuantizedWeight) else weight


def shared_scale(weights: Iterable[QuantizedWeight]) -> np.ndarray:
    """The global scale that nvfp4 weights, and their shards, can have in common."""
    return np.max([_MIN_GLOBAL_SCALE, *(weight.scales.max() for weight in weights)])


def encode(
    weight: np.ndarray, scheme: Scheme, format: str, linear: StoredLinear, ranks: int
) -> QuantizedWeight:
    """Quantize each rank's shard by itself, as training does."""
    pieces = [_encode_shard(shard, scheme, format) for shard in _shards(weight, linear, ranks)]
    if linear.is_row_parallel:
        return _concatenate(pieces, axis=1)
    return _concatenate(pieces, axis=0).rows(np.argsort(linear.rows_by_rank(ranks).ravel()))


def dequantized_as_trained(
    weight: np.ndarray, scheme: Scheme, linear: StoredLinear, ranks: int
) -> np.ndarray:
    """The values that training multiplied by. Unlike `encode`, it allows a shard to end within a block."""
    shards = [_quantize(shard, scheme).dequantize().numpy().T for shard in _shards(weight, linear, ranks)]
    if linear.is_row_parallel:
        return np.hstack(shards)
    return np.vstack(shards)[np.argsort(linear.rows_by_rank(ranks).ravel())]


def _shards(weight: np.ndarray, linear: StoredLinear, ranks: int) -> list[np.ndarray]:
    if linear.is_row_parallel:
        return np.split(weight, ranks, axis=1)
    return [weight[rows] for rows in linear.rows_by_rank(ranks)]


def _quantize(weight: np.ndarray, scheme: Scheme) -> Any:
    with exact_ops():
        tensor = paddle.to_tensor(np.ascontiguousarray(weight.T, np.float32))
        return quantize_weight(ops_for(tensor), scheme, tensor, "float32")[0]


def _encode_shard(weight: np.ndarray, scheme: Scheme, format: str) -> QuantizedWeight:
    packed, outputs = _quantize(weight, scheme), len(weight)
    codes, scales = packed.buffers["codes"].numpy(), packed.scales.numpy()
    if packed.format != "e4m3":
        codes = unpack_codes(codes)
    codes = codes if packed.transposed else codes[:, :outputs].T
    if packed.format == "e2m1" and format == "nvfp4":
        return _channels_as_nvfp4(codes, scales)
    if format == "fp8":
        # Every e2m1 value is an e4m3 value too.
        codes = codes if packed.format == "e4m3" else _to_e4m3(E2M1_VALUES)[codes]
        no_blocks = np.empty((outputs, 0), np.uint8)
        return QuantizedWeight("fp8", codes, no_blocks, np.broadcast_to(scales[:, None], (outputs, 1)))
    if packed.granularity == "tile":
        scales = np.repeat(scales.T, BLOCK_WIDTHS[packed.format], axis=0)[:outputs]
    global_scale = np.float32(1) if packed.tensor_scale is None else packed.tensor_scale.numpy()
    return QuantizedWeight(packed.format, codes, scales, np.broadcast_to(global_scale, (outputs, 1)))


def _channels_as_nvfp4(codes: np.ndarray, scales: np.ndarray) -> QuantizedWeight:
    """Split each row's scale, of four significant bits, into a large e4m3 value and a power of two."""
    fractions, _ = np.frexp(scales[:, None])
    blocks = np.where(fractions * 512 <= _E4M3_MAX, fractions * 512, fractions * 256)
    powers = scales[:, None] / np.where(blocks > 0, blocks, np.float32(1))
    return QuantizedWeight(
        "nvfp4", codes, _repeat_columns(_to_e4m3(blocks), codes.shape[1] // BLOCK_WIDTHS["nvfp4"]), powers
    )


def _concatenate(pieces: Sequence[QuantizedWeight], axis: int) -> QuantizedWeight:
    return QuantizedWeight(
        format=pieces[0].format,
        codes=np.concatenate([piece.codes for piece in pieces], axis),
        block_scales=np.concatenate([piece.block_scales for piece in pieces], axis),
        scales=np.concatenate([piece.scales for piece in pieces], axis),
    )
