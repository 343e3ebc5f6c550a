"""How each kind of checkpoint names a quantized layer's tensors, and describes them in its config."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_dtypes import float8_e4m3fn

from paddle_fp4.core.formats import BLOCK_WIDTHS
from paddle_fp4.exporting.coded import Coded

_FLOATS = {"type": "float", "symmetric": True, "dynamic": False}
_NVFP4 = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}


def _packed(weight: Coded) -> np.ndarray:
    return weight.codes[:, 0::2] | weight.codes[:, 1::2] << 4


class CompressedTensors:
    """For transformers and vLLM."""

    def __init__(self) -> None:
        self._targets: dict[str, list[str]] = defaultdict(list)  # by a config group's JSON

    def store(self, layer: str, weight: Coded, input_scale: float | None) -> dict[str, np.ndarray]:
        """The layer's tensors. An nvfp4 weight must have one scale by now."""
        inputs = {} if input_scale is None else {"input_activations": _FLOATS | _NVFP4 | {"dynamic": "local"}}
        self._targets[json.dumps(self._group(weight) | inputs)].append(layer)
        if weight.format == "fp8":
            return {"weight": weight.codes.view(float8_e4m3fn), "weight_scale": weight.scales}
        if weight.format == "mxfp4":
            return {"weight_packed": _packed(weight), "weight_scale": weight.blocks}
        tensors = {"weight_packed": _packed(weight), "weight_scale": weight.blocks.view(float8_e4m3fn)}
        tensors["weight_global_scale"] = 1 / weight.scales[0]
        if input_scale is not None:
            tensors["input_global_scale"] = np.array([1 / input_scale], np.float32)
        return tensors

    @staticmethod
    def _group(weight: Coded) -> dict[str, Any]:
        if weight.format == "fp8":
            shards = weight.scales.shape[1]
            by_shard = {"strategy": "group", "group_size": weight.codes.shape[1] // shards}
            scales = {"strategy": "channel"} if shards == 1 else by_shard
            return {"format": "float-quantized", "weights": _FLOATS | {"num_bits": 8} | scales}
        mxfp4 = {"strategy": "group", "group_size": BLOCK_WIDTHS["mxfp4"], "scale_dtype": "torch.uint8"}
        weights = _FLOATS | _NVFP4 | (mxfp4 if weight.format == "mxfp4" else {})
        return {"format": f"{weight.format}-pack-quantized", "weights": weights}

    def config(self, ignored: list[str]) -> dict[str, Any]:
        groups = [json.loads(group) | {"targets": names} for group, names in self._targets.items()]
        # transformers takes the first group for the experts, which are no modules there.
        groups.sort(key=lambda group: not any(".experts." in name for name in group["targets"]))
        if len(groups) == 1:
            groups[0]["targets"] = ["Linear"]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": ignored,
        }

    def notes(self, formats: Mapping[str, str]) -> list[str]:
        experts = {kind for name, kind in formats.items() if ".experts." in name}
        if len(experts) > 1:
            return ["The experts are in several formats, and transformers reads them all in one."]
        if experts == {"nvfp4"}:
            return [
                "transformers 5.27 drops the global scales of nvfp4 experts, and gives wrong results. "
                "For it, export them in another format, as with --recipe nvfp4_qat:overrides=experts=fp8."
            ]
        return []


class ModelOpt:
    """For FastDeploy, and vLLM too. It holds nvfp4 alone, and always with the inputs' scales."""

    def store(self, layer: str, weight: Coded, input_scale: float | None) -> dict[str, np.ndarray]:
        return {
            "weight": _packed(weight),
            "weight_scale": weight.blocks.view(float8_e4m3fn),
            "weight_scale_2": np.array(weight.scales[0, 0], np.float32),
            "input_scale": np.array(input_scale, np.float32),
        }

    def config(self, ignored: list[str]) -> dict[str, Any]:
        # vLLM reads `ignore`.
        lists = {"ignore": ignored, "exclude_modules": ignored}
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16} | lists

    def notes(self, formats: Mapping[str, str]) -> list[str]:
        spared = [name for name, kind in formats.items() if kind == "unquantized"]
        warning = "FastDeploy 2.5 ignores exclude_modules, and would read them as quantized"
        return [f"{len(spared)} layers are unquantized, such as {spared[0]}. {warning}."] if spared else []


FORMATS: dict[str, type[CompressedTensors | ModelOpt]] = {
    "compressed-tensors": CompressedTensors,
    "modelopt": ModelOpt,
}
