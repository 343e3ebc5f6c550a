"""The two checkpoint formats: how each names a quantized layer's tensors, and what it puts in config.json."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_dtypes import float8_e4m3fn

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.formats import BLOCK_WIDTHS
from paddle_fp4.core.recipe import describe
from paddle_fp4.exporting.moe import is_routed
from paddle_fp4.exporting.plan import UNQUANTIZED, WeightPlan
from paddle_fp4.exporting.quantized_weight import QuantizedWeight
from paddle_fp4.integrations.reader.architecture import Architecture

_FLOAT = {"type": "float", "symmetric": True, "dynamic": False}
_NVFP4 = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_FP8_ROWS = {"format": "float-quantized", "weights": _FLOAT | {"num_bits": 8, "strategy": "channel"}}
# transformers takes the experts' format from a pattern with that word in it. This one matches no layer.
_NO_PACKED_EXPERTS = _FP8_ROWS | {"targets": ["re:no experts are packed"]}
_FASTDEPLOY_TILE = 256
_VLLM_HINT = "For vLLM, use the default --format with --activations."


def _packed(weight: QuantizedWeight) -> np.ndarray:
    """Two 4-bit codes to a byte, the first in its low half."""
    return weight.codes[:, 0::2] | weight.codes[:, 1::2] << 4


class CompressedTensors:
    """For transformers and vLLM."""

    def __init__(self) -> None:
        self._targets: dict[str, list[str]] = defaultdict(list)  # by a config group's JSON

    def store(self, layer: str, weight: QuantizedWeight, input_scale: float | None) -> dict[str, np.ndarray]:
        """The layer's tensors, by their suffixes. An NVFP4 weight must have a single global scale."""
        group = self._group(weight)
        if input_scale is not None:
            group = group | {"input_activations": _FLOAT | _NVFP4 | {"dynamic": "local"}}
        self._targets[json.dumps(group)].append(layer)
        if weight.format == "fp8":
            return {"weight": weight.codes.view(float8_e4m3fn), "weight_scale": weight.scales}
        if weight.format == "mxfp4":
            return {"weight_packed": _packed(weight), "weight_scale": weight.block_scales}
        tensors = {"weight_packed": _packed(weight), "weight_scale": weight.block_scales.view(float8_e4m3fn)}
        tensors["weight_global_scale"] = 1 / weight.scales[0]
        if input_scale is not None:
            tensors["input_global_scale"] = np.array([1 / input_scale], np.float32)
        return tensors

    @staticmethod
    def _group(weight: QuantizedWeight) -> dict[str, Any]:
        """The entry of config_groups that describes such a weight."""
        if weight.format == "fp8":
            shards = weight.scales.shape[1]
            if shards == 1:
                return _FP8_ROWS
            by_shard = {"num_bits": 8, "strategy": "group", "group_size": weight.codes.shape[1] // shards}
            return _FP8_ROWS | {"weights": _FLOAT | by_shard}
        weights = _FLOAT | _NVFP4
        if weight.format == "mxfp4":
            weights |= {
                "strategy": "group",
                "group_size": BLOCK_WIDTHS["mxfp4"],
                "scale_dtype": "torch.uint8",
            }
        return {"format": f"{weight.format}-pack-quantized", "weights": weights}

    def config(self, ignored: list[str], hide_packed_experts: bool, for_peft: bool) -> dict[str, Any]:
        """The quantization_config for the layers stored so far. `ignored` names the unquantized ones.

        With `hide_packed_experts`, transformers expects unpacked experts, and fails if they are packed.
        """
        groups = [json.loads(group) | {"targets": names} for group, names in self._targets.items()]
        # In transformers the experts are not modules that a target could match. They get the first group.
        groups.sort(key=lambda group: not any(map(is_routed, group["targets"])))
        if len(groups) == 1:
            groups[0]["targets"] = ["Linear"]
        formats = {group["format"] for group in groups}
        # peft wraps only unpacked layers. transformers can unpack as it loads, if all are in one format.
        unpacks = for_peft and len(groups) == 1 and "input_activations" not in groups[0]
        if hide_packed_experts and formats != {_FP8_ROWS["format"]}:
            groups.append(_NO_PACKED_EXPERTS)
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": ignored,
        } | ({"dequantize": True} if unpacks else {})


class ModelOpt:
    """For FastDeploy, and vLLM too. It holds nvfp4 alone, and always with the inputs' scales."""

    @classmethod
    def check(cls, architecture: Architecture, plans: Mapping[str, WeightPlan]) -> None:
        """Refuse a model that FastDeploy would misread."""
        for name, plan in plans.items():
            if plan.format == UNQUANTIZED:
                raise cls.refusal(
                    f"{name} is unquantized. Quantize every layer, with --recipe "
                    "'nvfp4_qat:overrides=*_proj=nvfp4_qat'"
                )
            if not plan.has_nvfp4_input:
                raise ConfigError(
                    f"--format modelopt holds only nvfp4 weights and inputs, and {name} is under "
                    f"{describe(plan.recipe)}. Pass --recipe nvfp4_qat."
                )
        if not any(map(is_routed, plans)):
            return
        for key in ("hidden_size", "moe_intermediate_size"):
            if architecture.config[key] % _FASTDEPLOY_TILE:
                raise ConfigError(
                    f"this MoE model has {key}={architecture.config[key]}, and FastDeploy's nvfp4 experts "
                    f"need a multiple of {_FASTDEPLOY_TILE}. {_VLLM_HINT}"
                )

    @staticmethod
    def refusal(cause: str) -> ConfigError:
        return ConfigError(f"FastDeploy reads every linear of a block as nvfp4, and {cause}. {_VLLM_HINT}")

    def store(self, layer: str, weight: QuantizedWeight, input_scale: float | None) -> dict[str, np.ndarray]:
        return {
            "weight": _packed(weight),
            "weight_scale": weight.block_scales.view(float8_e4m3fn),
            "weight_scale_2": np.array(weight.scales[0, 0], np.float32),
            "input_scale": np.array(input_scale, np.float32),
        }

    def config(self, ignored: list[str], hide_packed_experts: bool, for_peft: bool) -> dict[str, Any]:
        # vLLM reads `ignore`.
        lists = {"ignore": ignored, "exclude_modules": ignored}
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16} | lists


FORMATS: dict[str, type[CompressedTensors | ModelOpt]] = {
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
}
