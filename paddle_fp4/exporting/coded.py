"""A quantized weight as training multiplied it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from ml_dtypes import float8_e4m3fn

from paddle_fp4.core.formats import BLOCK_WIDTHS
from paddle_fp4.core.recipe import Scheme
from paddle_fp4.core.weight import quantize_weight
from paddle_fp4.exporting.architecture import Linear
from paddle_fp4.ops import ops_for
from paddle_fp4.paddle_api.amp import exact_ops

_E2M1 = np.outer([1.0, -1.0], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
_E4M3 = np.arange(256, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
_E8M0 = np.exp2(np.arange(-127.0, 128.0)).astype(np.float32)


def _to_e4m3(values: np.ndarray) -> np.ndarray:
    return values.astype(float8_e4m3fn).view(np.uint8)


def _widen(array: np.ndarray, columns: int) -> np.ndarray:
    return np.repeat(array, columns // array.shape[1], axis=1)


@dataclass(frozen=True)
class Coded:
    """An [out, in] weight. Each row has scales of its own, so rows can be regrouped without loss."""

    format: str  # nvfp4, mxfp4 or fp8
    codes: np.ndarray  # uint8, one a value
    blocks: np.ndarray  # uint8 [out, blocks]: the block scales, of which fp8 has none
    scales: np.ndarray  # float32 [out, shards of `in`]

    def rows(self, index: np.ndarray) -> Coded:
        return Coded(self.format, self.codes[index], self.blocks[index], self.scales[index])

    def values(self) -> np.ndarray:
        columns = self.codes.shape[1]
        if self.format == "fp8":
            return _E4M3[self.codes] * _widen(self.scales, columns)
        blocks = (_E4M3 if self.format == "nvfp4" else _E8M0)[self.blocks]
        return _E2M1[self.codes] * _widen(blocks, columns) * _widen(self.scales, columns)

    def under_scale(self, scale: np.ndarray) -> Coded:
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


def encode(weight: np.ndarray, scheme: Scheme, linear: Linear, ranks: int) -> Coded:
    """Quantize each rank's shard by itself, as training does."""
    pieces = [_encode_whole(shard, scheme) for shard in _shards(weight, linear, ranks)]
    if linear.splits_inputs:
        return _concatenate(pieces, axis=1)
    return _concatenate(pieces, axis=0).rows(np.argsort(linear.rows_by_rank(ranks).ravel()))


def multiplied(weight: np.ndarray, scheme: Scheme, linear: Linear, ranks: int) -> np.ndarray:
    """The values that training multiplied, even where a shard ends within a block."""
    if linear.splits_inputs:
        shards = _shards(weight, linear, ranks)
        return np.hstack([_quantize(shard, scheme).dequantize().numpy().T for shard in shards])
    return encode(weight, scheme, linear, ranks).values()


def _shards(weight: np.ndarray, linear: Linear, ranks: int) -> list[np.ndarray]:
    if linear.splits_inputs:
        return np.split(weight, ranks, axis=1)
    return [weight[rows] for rows in linear.rows_by_rank(ranks)]


def _quantize(weight: np.ndarray, scheme: Scheme) -> Any:
    with exact_ops():
        tensor = paddle.to_tensor(np.ascontiguousarray(weight.T, np.float32))
        return quantize_weight(ops_for(tensor), scheme, tensor, "float32")[0]


def _encode_whole(weight: np.ndarray, scheme: Scheme) -> Coded:
    packed, outputs = _quantize(weight, scheme), len(weight)
    codes, scales = packed.buffers["codes"].numpy(), packed.scales.numpy()
    if packed.format != "e4m3":
        codes = np.stack([codes & 15, codes >> 4], axis=2).reshape(len(codes), -1)
    codes = codes if packed.transposed else codes[:, :outputs].T
    if packed.format not in BLOCK_WIDTHS:
        # Every e2m1 value is an e4m3 value too.
        codes = codes if packed.format == "e4m3" else _to_e4m3(_E2M1)[codes]
        no_blocks = np.empty((outputs, 0), np.uint8)
        return Coded("fp8", codes, no_blocks, np.broadcast_to(scales[:, None], (outputs, 1)))
    if packed.granularity == "tile":
        scales = np.repeat(scales.T, BLOCK_WIDTHS[packed.format], axis=0)[:outputs]
    outer = np.float32(1) if packed.tensor_scale is None else packed.tensor_scale.numpy()
    return Coded(packed.format, codes, scales, np.broadcast_to(outer, (outputs, 1)))


def _concatenate(pieces: Sequence[Coded], axis: int) -> Coded:
    arrays = ([getattr(piece, name) for piece in pieces] for name in ("codes", "blocks", "scales"))
    return Coded(pieces[0].format, *(np.concatenate(array, axis) for array in arrays))
