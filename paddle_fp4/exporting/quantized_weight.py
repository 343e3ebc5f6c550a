"""A quantized weight as training multiplied it."""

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
from paddle_fp4.integrations.reader.architecture import Linear
from paddle_fp4.ops import ops_for
from paddle_fp4.paddle_api.amp import exact_ops

_E2M1 = np.outer([1.0, -1.0], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
_E4M3 = np.arange(256, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
_E8M0 = np.exp2(np.arange(-127.0, 128.0)).astype(np.float32)
_LEAST_NORMAL, _LARGEST = 2.0**-6, 448.0  # of e4m3
_LEAST_GLOBAL_SCALE = np.float32(2.0**-110)  # as in training. Its reciprocal is finite.


def _to_e4m3(values: np.ndarray) -> np.ndarray:
    return values.astype(float8_e4m3fn).view(np.uint8)


def _widen(array: np.ndarray, columns: int) -> np.ndarray:
    return np.repeat(array, columns // array.shape[1], axis=1)


@dataclass(frozen=True)
class QuantizedWeight:
    """An [out, in] weight. Each row has scales of its own, so rows can be regrouped without loss."""

    format: str  # nvfp4, mxfp4 or fp8
    codes: np.ndarray  # uint8, one a value
    blocks: np.ndarray  # uint8 [out, blocks]: the block scales, of which fp8 has none
    scales: np.ndarray  # float32 [out, shards of `in`]

    def rows(self, index: np.ndarray) -> QuantizedWeight:
        return QuantizedWeight(self.format, self.codes[index], self.blocks[index], self.scales[index])

    def values(self) -> np.ndarray:
        columns = self.codes.shape[1]
        if self.format == "fp8":
            return _E4M3[self.codes] * _widen(self.scales, columns)
        blocks = (_E4M3 if self.format == "nvfp4" else _E8M0)[self.blocks]
        return _E2M1[self.codes] * _widen(blocks, columns) * _widen(self.scales, columns)

    def under_scale(self, scale: np.ndarray) -> QuantizedWeight:
        """The nearest weight with `scale`, one for all or for each row, which must be at least its own."""
        scales = np.broadcast_to(scale, (len(self.codes), 1))
        if (self.scales == scales).all():
            return replace(self, scales=scales)
        ratio = self.scales / np.where(scales > 0, scales, np.float32(1))
        # Under nvfp4 the 4-bit codes stay as they were trained, and the block scales are rounded again.
        name = "codes" if self.format == "fp8" else "blocks"
        old = getattr(self, name)
        changed: dict[str, Any] = {name: _to_e4m3(_E4M3[old] * _widen(ratio, old.shape[1]))}
        return replace(self, scales=scales, **changed)

    def times(self, power_of_two: float) -> QuantizedWeight:
        if self.format != "mxfp4":
            return replace(self, scales=self.scales * np.float32(power_of_two))
        blocks = self.blocks.astype(np.int16) + int(math.log2(power_of_two))
        return replace(self, blocks=blocks.clip(0, 254).astype(np.uint8))

    def exact_shifts(self) -> range:
        """Each n for which nvfp4's block scales times 2^n are exact, and no more of them are subnormal."""
        blocks = _E4M3[self.blocks[self.blocks > 0]]
        least = min(math.ceil(math.log2(_LEAST_NORMAL / blocks.min())), 0)
        return range(least, math.floor(math.log2(_LARGEST / blocks.max())) + 1)

    def share_at_risk(self, rescaled: QuantizedWeight, by_row: bool) -> float:
        """The share of the norm, or the largest of a row's, in blocks whose scale has become subnormal.

        Those have lost bits, and vLLM's Marlin kernel reads them as zero.
        """
        at_risk = (_E4M3[rescaled.blocks] < _LEAST_NORMAL) & (rescaled.blocks != self.blocks)
        if not at_risk.any():
            return 0.0
        squares, axis = self.values().astype(np.float64) ** 2, 1 if by_row else None
        lost, whole = (squares * _widen(at_risk, squares.shape[1])).sum(axis), squares.sum(axis)
        return math.sqrt(np.max(lost / np.where(whole > 0, whole, 1)))


ExportedWeight = QuantizedWeight | np.ndarray


def values_of(weight: ExportedWeight) -> np.ndarray:
    return weight.values() if isinstance(weight, QuantizedWeight) else weight


def shared_scale(weights: Iterable[QuantizedWeight]) -> np.ndarray:
    """The global scale that nvfp4 weights, and their shards, can have in common."""
    return np.max([_LEAST_GLOBAL_SCALE, *(weight.scales.max() for weight in weights)])


def encode(weight: np.ndarray, scheme: Scheme, format: str, linear: Linear, ranks: int) -> QuantizedWeight:
    """Quantize each rank's shard by itself, as training does."""
    pieces = [_encode_whole(shard, scheme, format) for shard in _shards(weight, linear, ranks)]
    if linear.splits_inputs:
        return _concatenate(pieces, axis=1)
    return _concatenate(pieces, axis=0).rows(np.argsort(linear.rows_by_rank(ranks).ravel()))


def multiplied(weight: np.ndarray, scheme: Scheme, linear: Linear, ranks: int) -> np.ndarray:
    """The values that training multiplied, even where a shard ends within a block."""
    shards = [_quantize(shard, scheme).dequantize().numpy().T for shard in _shards(weight, linear, ranks)]
    if linear.splits_inputs:
        return np.hstack(shards)
    return np.vstack(shards)[np.argsort(linear.rows_by_rank(ranks).ravel())]


def _shards(weight: np.ndarray, linear: Linear, ranks: int) -> list[np.ndarray]:
    if linear.splits_inputs:
        return np.split(weight, ranks, axis=1)
    return [weight[rows] for rows in linear.rows_by_rank(ranks)]


def _quantize(weight: np.ndarray, scheme: Scheme) -> Any:
    with exact_ops():
        tensor = paddle.to_tensor(np.ascontiguousarray(weight.T, np.float32))
        return quantize_weight(ops_for(tensor), scheme, tensor, "float32")[0]


def _encode_whole(weight: np.ndarray, scheme: Scheme, format: str) -> QuantizedWeight:
    packed, outputs = _quantize(weight, scheme), len(weight)
    codes, scales = packed.buffers["codes"].numpy(), packed.scales.numpy()
    if packed.format != "e4m3":
        codes = np.stack([codes & 15, codes >> 4], axis=2).reshape(len(codes), -1)
    codes = codes if packed.transposed else codes[:, :outputs].T
    if packed.format == "e2m1" and format == "nvfp4":
        return _channels_as_nvfp4(codes, scales)
    if format == "fp8":
        # Every e2m1 value is an e4m3 value too.
        codes = codes if packed.format == "e4m3" else _to_e4m3(_E2M1)[codes]
        no_blocks = np.empty((outputs, 0), np.uint8)
        return QuantizedWeight("fp8", codes, no_blocks, np.broadcast_to(scales[:, None], (outputs, 1)))
    if packed.granularity == "tile":
        scales = np.repeat(scales.T, BLOCK_WIDTHS[packed.format], axis=0)[:outputs]
    outer = np.float32(1) if packed.tensor_scale is None else packed.tensor_scale.numpy()
    return QuantizedWeight(packed.format, codes, scales, np.broadcast_to(outer, (outputs, 1)))


def _channels_as_nvfp4(codes: np.ndarray, scales: np.ndarray) -> QuantizedWeight:
    """Split each row's scale, of four significant bits, into a large e4m3 value and a power of two."""
    fractions, _ = np.frexp(scales[:, None])
    blocks = np.where(fractions * 512 <= _LARGEST, fractions * 512, fractions * 256)
    powers = scales[:, None] / np.where(blocks > 0, blocks, np.float32(1))
    return QuantizedWeight(
        "nvfp4", codes, _widen(_to_e4m3(blocks), codes.shape[1] // BLOCK_WIDTHS["nvfp4"]), powers
    )


def _concatenate(pieces: Sequence[QuantizedWeight], axis: int) -> QuantizedWeight:
    arrays = ([getattr(piece, name) for piece in pieces] for name in ("codes", "blocks", "scales"))
    return QuantizedWeight(pieces[0].format, *(np.concatenate(array, axis) for array in arrays))
