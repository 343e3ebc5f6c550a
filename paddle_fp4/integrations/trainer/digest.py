"""Checksums by which `export` verifies that a recipe record belongs to the weights beside it.

A digest covers the first values of a weight's first output channel. Those stay first when layers are fused or
split and when tensor-parallel shards are joined. So the first rank can digest every weight of a large model
alone, from a kilobyte of each.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_fp4.nn.names import usual_names, without_lora

_VALUES = 256
_WEIGHT = re.compile(r".*(_proj\.weight|experts\.(gate_up_proj|down_proj|weight1|weight2))")
_ADAPTER = re.compile(r".*[._]lora_[AB]")
DTYPES = {paddle.float32: "float32", paddle.bfloat16: "bfloat16", paddle.float16: "float16"}


class Digest(NamedTuple):
    dtype: str  # of the weight in training
    values: int  # how many it covers
    checksums: list[int]  # of those values, and of the same after a round trip through each other dtype

    def matches(self, channel: np.ndarray) -> bool:
        """Whether these values are the weight's first output channel. They may be its master weight's."""
        return _checksum(_rounded(channel[: self.values], self.dtype)) in self.checksums


def digests_of(model: Any, degree: int) -> dict[str, Digest]:
    """Digests by the weights' saved names. Under LoRA only the adapter is saved, so only it counts."""
    has_adapter = hasattr(model, "lora_config")
    inner, pattern = without_lora(model), _ADAPTER if has_adapter else _WEIGHT
    names, weights = usual_names(inner), {}
    for layer_name, layer in inner.named_sublayers():
        for role, weight in layer.named_parameters(include_sublayers=False):
            name = f"{names[layer_name]}.{role}"
            if (
                pattern.fullmatch(name)
                and _is_on_this_rank(weight)
                and not (has_adapter and weight.stop_gradient)
            ):
                weights[name] = weight
    if paddle.is_compiled_with_cuda() and weights:
        paddle.device.synchronize()  # Sharding may still be sending the step's weights, on another stream.
    return {name: _digest(weight) for name, weight in _without_replicas(weights, degree).items()}


def _is_on_this_rank(weight: Any) -> bool:
    """Sharding stage 3 and auto parallelism keep a weight's values on other ranks."""
    return weight._is_initialized() and not weight.is_dist() and weight.dtype in DTYPES and weight.ndim > 1


def _without_replicas(weights: Mapping[str, Any], degree: int) -> Mapping[str, Any]:
    """Leave out weights that tensor-parallel ranks replicate: copies may drift, and any may be saved."""
    shards = {name: weight for name, weight in weights.items() if weight.is_distributed}
    return shards if shards and degree > 1 else weights


def _digest(weight: paddle.Tensor) -> Digest:
    """A linear's weight is [in, out], and stacked experts' [experts, in, out]."""
    *experts, rows, _ = weight.shape
    ends = [1] * len(experts) + [min(_VALUES, rows), 1]
    axes = list(range(weight.ndim))
    corner = paddle.slice(weight.detach(), axes, starts=[0] * weight.ndim, ends=ends).numpy().ravel()
    if corner.dtype == np.uint16:  # bfloat16
        corner = (corner.astype(np.uint32) << 16).view(np.float32)
    dtype = DTYPES[weight.dtype]
    checksums = {_checksum(_rounded(_rounded(corner, saved), dtype)) for saved in DTYPES.values()}
    return Digest(dtype, len(corner), sorted(checksums))


def _rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """Round to the nearest values of that dtype, and return them as float32."""
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return values.astype(dtype).astype(np.float32)
    bits = values.astype(np.float32).view(np.uint32)
    half_to_even = 0x7FFF + ((bits >> 16) & 1)
    return ((bits + half_to_even) >> 16 << 16).view(np.float32)


def _checksum(values: np.ndarray) -> int:
    # A save may lose a zero's sign, or a NaN's bits.
    return zlib.crc32((np.nan_to_num(values) + np.float32(0)).astype("<f4").tobytes())
