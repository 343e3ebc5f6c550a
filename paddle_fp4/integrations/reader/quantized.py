"""Reads an export back: its dequantized weights, its input scales and its adapter."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.integrations.reader import weight_files
from paddle_fp4.integrations.reader.architecture import Architecture
from paddle_fp4.integrations.reader.weight_files import LazyTensors
from paddle_fp4.integrations.reader.weights import check_shape, check_values

PEFT_FOLDER, PEFT_CONFIG = "adapter", "adapter_config.json"
E2M1_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)  # by code
_FORMATS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "float-quantized")
_NVFP4_INPUTS = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_ROLES = ("weight_packed", "weight_scale", "weight_global_scale", "weight_scale_2")
_INPUT_ROLES = ("input_global_scale", "input_scale")
# With any of these, a PEFT adapter is more than a product of two matrices.
_PEFT_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "layer_replication")


class LoraMatrices(NamedTuple):
    """A layer's LoRA adapter, which adds `up @ down` to its [out, in] weight."""

    down: np.ndarray
    up: np.ndarray


@dataclass
class ServingExtras:
    """What a server applies on top of an export's weights, by Hugging Face's names of the layers."""

    input_scales: dict[str, float] = field(default_factory=dict)  # they multiply nvfp4's block scales
    adapter: dict[str, LoraMatrices] = field(default_factory=dict)


def unpack_codes(packed: np.ndarray) -> np.ndarray:
    """4-bit codes, [rows, 2n], from bytes, [rows, n]. A byte's low half comes first."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)


def is_export(folder: Path, config: Mapping[str, Any]) -> bool:
    """Whether the folder has quantized weights or a PEFT adapter, as an export does."""
    quantization = config.get("quantization_config")
    is_quantized = isinstance(quantization, dict) and "quant_method" in quantization
    return is_quantized or _peft_folder(folder) is not None


def read(folder: Path, tensors: LazyTensors, architecture: Architecture) -> tuple[LazyTensors, ServingExtras]:
    """Return the tensors with each linear's weight dequantized, and what else a server applies."""
    config = architecture.config.get("quantization_config") or {}
    tensors, served = dict(tensors), ServingExtras(adapter=_read_adapter(folder, architecture))
    if "quant_method" not in config:
        return tensors, served
    _check_is_supported(config, architecture.source)
    for layer, linear in architecture.linears(set()).items():
        if f"{layer}.weight_scale" not in tensors:
            continue
        name = architecture.exported_name(layer)
        roles = [role for role in ("weight", *_ROLES, *_INPUT_ROLES) if f"{layer}.{role}" in tensors]
        stored = {role: tensors.pop(f"{layer}.{role}") for role in roles}
        layout, has_inputs = _layout_of(name, config)
        tensors[f"{layer}.weight"] = partial(
            _dequantize, name, stored, layout, (linear.outputs, linear.inputs)
        )
        if has_inputs and layout == "modelopt":
            served.input_scales[name] = _scale(name, stored, "input_scale")
        elif has_inputs:
            served.input_scales[name] = 1 / _scale(name, stored, "input_global_scale")
    return tensors, served


def _check_is_supported(config: Mapping[str, Any], source: object) -> None:
    """Refuse any quantization_config that `export` could not have written."""

    def require(key: str, value: Any, holds: bool) -> None:
        if not holds:
            raise ConfigError(
                f"{source} has a quantization_config with {key}={value!r}, which `export` does not write. "
                "Give the model that it was made from."
            )

    method = config["quant_method"]
    require("quant_method", method, method in ("compressed-tensors", "modelopt"))
    for key in ("kv_cache_scheme", "kv_cache_quant_algo", "sparsity_config", "transform_config"):
        require(key, config.get(key), not config.get(key))
    if method == "modelopt":
        return require("quant_algo", config.get("quant_algo"), config.get("quant_algo") == "NVFP4")
    groups = config.get("config_groups")
    require("config_groups", groups, isinstance(groups, dict))
    for group in config["config_groups"].values():
        require("config_groups", groups, isinstance(group, dict) and isinstance(group.get("targets"), list))
        layout, inputs = group.get("format") or config.get("format"), group.get("input_activations")
        require("format", layout, layout in _FORMATS)
        is_nvfp4 = (
            layout == "nvfp4-pack-quantized"
            and isinstance(inputs, dict)
            and _NVFP4_INPUTS.items() <= inputs.items()
        )
        require("input_activations", inputs, not inputs or is_nvfp4)
        require("output_activations", group.get("output_activations"), not group.get("output_activations"))


def _layout_of(layer: str, config: Mapping[str, Any]) -> tuple[str, bool]:
    """How a layer's weight is stored, and whether its input is quantized."""
    if config["quant_method"] == "modelopt":
        return "modelopt", True
    for target in (layer, "Linear"):
        for group in config["config_groups"].values():
            if target in group["targets"]:
                return group.get("format") or config["format"], bool(group.get("input_activations"))
    raise ConfigError(f"{layer} is quantized, and no group of the quantization_config names it.")


def _tensor(layer: str, stored: LazyTensors, role: str, dtype: Any = None) -> np.ndarray:
    if role not in stored:
        raise ConfigError(f"{layer}.{role} is missing. Export the model again.")
    array = stored[role]()
    if dtype is not None and array.dtype != dtype:
        raise ConfigError(f"{layer}.{role} is stored as {array.dtype}. It must be {np.dtype(dtype)}.")
    return array


def _scale(layer: str, stored: LazyTensors, role: str) -> float:
    scale = _tensor(layer, stored, role)
    if scale.size != 1 or not 0 < scale.item() < math.inf:
        raise ConfigError(f"{layer}.{role} must be one number above 0. Export the model again.")
    return float(scale.item())


def _dequantize(layer: str, stored: LazyTensors, layout: str, shape: tuple[int, int]) -> np.ndarray:
    rows, columns = shape
    if layout == "float-quantized":
        values = check_shape(
            f"{layer}.weight", _tensor(layer, stored, "weight", ml_dtypes.float8_e4m3fn), shape
        )
        scales = _tensor(layer, stored, "weight_scale").astype(np.float64)
        groups = math.gcd(scales.shape[-1], columns) if scales.ndim else 1
    else:
        role = "weight" if layout == "modelopt" else "weight_packed"
        packed = check_shape(f"{layer}.{role}", _tensor(layer, stored, role, np.uint8), (rows, columns // 2))
        values = E2M1_VALUES[unpack_codes(packed)]
        if layout == "mxfp4-pack-quantized":
            scales = 2.0 ** (_tensor(layer, stored, "weight_scale", np.uint8) - 127.0)
            groups = columns // 32
        else:
            scales = _tensor(layer, stored, "weight_scale", ml_dtypes.float8_e4m3fn).astype(np.float64)
            groups = columns // 16
            if layout == "modelopt":
                scales = scales * _scale(layer, stored, "weight_scale_2")
            else:
                scales = scales / _scale(layer, stored, "weight_global_scale")
    check_shape(f"{layer}.weight_scale", scales, (rows, groups))
    blocks = values.astype(np.float32).reshape(rows, groups, -1)
    return (blocks * scales.astype(np.float32)[..., None]).reshape(shape)


def _peft_folder(folder: Path) -> Path | None:
    return next((place for place in (folder, folder / PEFT_FOLDER) if (place / PEFT_CONFIG).is_file()), None)


def _read_adapter(export: Path, architecture: Architecture) -> dict[str, LoraMatrices]:
    if (folder := _peft_folder(export)) is None:
        return {}
    config = files.read_config(folder / PEFT_CONFIG)
    rank, alpha = config.get("r"), config.get("lora_alpha")
    is_plain = config.get("peft_type") == "LORA" and not any(map(config.get, _PEFT_VARIANTS))
    if not (is_plain and type(rank) is int and rank > 0 and isinstance(alpha, int | float)):
        raise ConfigError(
            f"{folder / PEFT_CONFIG} must be a plain LORA's, with r and lora_alpha, "
            f"and without {', '.join(_PEFT_VARIANTS)}."
        )
    scaling = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    tensors, _ = weight_files.read_file(folder / "adapter_model.safetensors")

    def take(name: str, shape: tuple[int, int]) -> np.ndarray:
        if name not in tensors:
            raise ConfigError(f"{name} is missing from the adapter in {folder}.")
        return check_values(name, check_shape(name, tensors.pop(name)(), shape)).astype(np.float32)

    adapter, adapted = {}, {re.sub(r"\.lora_[AB]\.weight$", "", name) for name in tensors}
    for layer, linear in architecture.linears(set()).items():
        name = architecture.exported_name(layer)
        if (stored := f"base_model.model.{name}") in adapted:
            down = take(f"{stored}.lora_A.weight", (rank, linear.inputs))
            adapter[name] = LoraMatrices(
                down, take(f"{stored}.lora_B.weight", (linear.outputs, rank)) * scaling
            )
    if tensors:
        raise ConfigError(f"{min(tensors)} in {folder} is not a LoRA matrix of any of the model's linears.")
    return adapter
