"""Reads and checks the config of a LoRA adapter that PaddleNLP or PaddleFormers saved."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries.rows import Library
from paddle_fp4.integrations import hub
from paddle_fp4.integrations.reader.architecture import kind_of

DEGREE_KEYS = ("tensor_parallel_degree", "tensor_model_parallel_size")  # PaddleNLP's key, and PaddleFormers'


def read_config(folder: Path) -> dict[str, Any]:
    """The adapter's lora_config.json, with the libraries' defaults filled in."""
    path = folder / hub.ADAPTER_CONFIG
    defaults = {"r": 8, "lora_alpha": 8, **dict.fromkeys(DEGREE_KEYS, 1)}
    lora: dict[str, Any] = defaults | files.read_config(path)
    for key in defaults:
        number_types = (int, float) if key == "lora_alpha" else (int,)
        is_number = isinstance(lora[key], number_types) and math.isfinite(lora[key])
        if not is_number or (key == "r" and lora[key] < 1):
            raise ConfigError(f"{path} has {key}={lora[key]!r}. It must be the number that training used.")
    return lora


def degree_of(lora: Mapping[str, Any]) -> int:
    """The number of tensor-parallel ranks that the adapter was saved from."""
    return max(lora[key] for key in DEGREE_KEYS)


def refuse_options(lora: Mapping[str, Any], options: Collection[str], library: Library) -> None:
    """Raise if the adapter was trained with any of these options."""
    for option in options:
        if lora.get(option):
            raise ConfigError(
                f"an adapter with {option} cannot be merged here. Merge it with {library.title}."
            )


def check_is_complete(
    lora: Mapping[str, Any], layers: Collection[str], tensors: Collection[str], library: Library
) -> None:
    """Raise if an adapted layer lacks a LoRA matrix, as when a pipeline stage's file is missing."""
    refuse_options(lora, ("pissa", "loraga"), library)  # They also change the base model's weights.
    roles = ["lora_A"] if lora.get("use_mora") else ["lora_A", "lora_B"]
    adapted = {layer for layer in layers if any(f"{layer}.{role}" in tensors for role in roles)}
    adapted_kinds = {kind_of(layer) for layer in adapted if ".experts." not in layer}
    for layer in layers:
        is_like_adapted = kind_of(layer) in adapted_kinds and ".experts." not in layer
        if layer in adapted or (is_like_adapted and _is_target(layer, lora.get("target_modules") or [])):
            for role in roles:
                if f"{layer}.{role}" not in tensors:
                    raise ConfigError(f"{layer}.{role} is missing. Gather every rank's files in one folder.")


def _is_target(layer: str, patterns: Any) -> bool:
    try:
        listed = [patterns] if isinstance(patterns, str) else patterns
        return any(re.fullmatch(pattern, layer) for pattern in listed)
    except (re.error, TypeError):
        raise ConfigError(f"the adapter has target_modules={patterns!r}. It must list patterns.") from None
