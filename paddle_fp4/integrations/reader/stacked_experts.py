"""Splits the tensors of stacked experts into one per expert, as Hugging Face's folders have them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial

import numpy as np

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.integrations.reader.architecture import Architecture

Loader = Callable[[], np.ndarray]

_LAYER = r"(?P<mlp>.*\.mlp)\.(?:grouped_gemm_)?experts"
_TENSOR = re.compile(
    rf"{_LAYER}\.(?P<weight>gate_up_proj|down_proj|weight1|weight2)(?:_(?P<role>lora_[AB]))?"
)
_KINDS = {
    "gate_up_proj": "up_gate_proj",
    "weight1": "up_gate_proj",
    "down_proj": "down_proj",
    "weight2": "down_proj",
}


def is_stacked(tensor: str) -> bool:
    return _TENSOR.fullmatch(tensor) is not None


def listed_layers(layers: Iterable[str], architecture: Architecture) -> dict[str, str]:
    """Map each linear to the one of `layers` that holds it: itself, or the stack that its expert is in."""
    found: dict[str, str] = {}
    for layer in layers:
        if (stack := re.fullmatch(_LAYER, layer)) and architecture.experts:
            mlps = (f"{stack['mlp']}.experts.{expert}" for expert in range(architecture.experts))
            found |= {f"{mlp}.{kind}": layer for mlp in mlps for kind in _KINDS.values()}
        else:
            found[layer] = layer
    return found


def unstacked(
    tensors: Mapping[str, Loader], architecture: Architecture, is_transposed: bool = False
) -> dict[str, Loader]:
    """The tensors with each stack replaced by its experts' [out, in] weights.

    A stack is [experts, in, out], or [experts * in, out]. With `is_transposed`, as transformers saves it,
    it is [experts, out, in].
    """

    @lru_cache(maxsize=6)  # A block's two stacks, and a pair of LoRA matrices for each.
    def stack(name: str) -> np.ndarray:
        array, experts = tensors[name](), architecture.experts
        fits = len(array) == experts if array.ndim == 3 else array.ndim == 2 and len(array) % experts == 0
        if not fits:
            raise ConfigError(
                f"{name} has shape {list(array.shape)}, and the config gives {experts} experts. "
                "An expert-parallel rank's file may be missing."
            )
        return array.reshape(experts, -1, array.shape[-1])

    def load(name: str, expert: int) -> np.ndarray:
        return stack(name)[expert] if is_transposed else stack(name)[expert].T

    result = {}
    for name, loader in tensors.items():
        if not (architecture.experts and (match := _TENSOR.fullmatch(name))):
            result[name] = loader
            continue
        for expert in range(architecture.experts):
            layer = f"{match['mlp']}.experts.{expert}.{_KINDS[match['weight']]}"
            result[f"{layer}.{match['role'] or 'weight'}"] = partial(load, name, expert)
    return result
