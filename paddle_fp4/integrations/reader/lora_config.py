"""Reads and checks the config of a LoRA adapter that PaddleNLP or PaddleFormers saved."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.integrations import hub
from paddle_fp4.integrations.libraries.rows import Library
from paddle_fp4.integrations.reader.architecture import kind_of

DEGREES = ("tensor_parallel_degree", "tensor_model_parallel_size")  # PaddleNLP's key, and PaddleFormers'


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / hub.ADAPTER_CONFIG
    defaults = {"r": 8, "lora_alpha": 8, **dict.fromkeys(DEGREES, 1)}  # as the libraries'
    lora: dict[str, Any] = defaults | files.read_config(path)
    for key, kinds in (("r", int), ("lora_alpha", int | float), *((key, int) for key in DEGREES)):
        if not isinstance(lora[key], kinds) or not math.isfinite(lora[key]) or (key == "r" and lora[key] < 1):
            raise ConfigError(f"{path} has {key}={lora[key]!r}. It must be the number that training used.")
    return lora


def degree_of(lora: Mapping[str, Any]) -> int:
    return max(lora[key] for key in DEGREES)


def refuse(lora: Mapping[str, Any], options: Collection[str], library: Library) -> None:
    for option in filter(lora.get, options):
        raise ConfigError(f"an adapter with {option} cannot be merged here. Merge it with {library.title}.")


def check_is_whole(
    lora: Mapping[str, Any], layers: Collection[str], tensors: Collection[str], library: Library
) -> None:
    """Every adapted layer has all its factors, and no block's were left in another rank's file."""
    refuse(lora, ("pissa", "loraga"), library)  # Their base weights are not the base model's.
    roles = ["lora_A"] if lora.get("use_mora") else ["lora_A", "lora_B"]
    adapted = {layer for layer in layers if any(f"{layer}.{role}" in tensors for role in roles)}
    kinds = {kind_of(layer) for layer in adapted if ".experts." not in layer}
    for layer in layers:
        is_like_others = kind_of(layer) in kinds and ".experts." not in layer
        if layer in adapted or (is_like_others and _is_target(layer, lora.get("target_modules") or [])):
            for name in (f"{layer}.{role}" for role in roles if f"{layer}.{role}" not in tensors):
                raise ConfigError(f"{name} is missing. Gather every rank's files in one folder.")


def _is_target(layer: str, patterns: Any) -> bool:
    try:
        return any(
            re.fullmatch(each, layer) for each in ([patterns] if isinstance(patterns, str) else patterns)
        )
    except (re.error, TypeError):
        raise ConfigError(f"the adapter has target_modules={patterns!r}. It must list patterns.") from None
