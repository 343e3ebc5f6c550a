"""A LoRA adapter in an export: merging it, measuring what rounding leaves of it, or writing it for PEFT."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.writing import write_json
from paddle_fp4.exporting import folder
from paddle_fp4.exporting.moe import Rescaling
from paddle_fp4.exporting.trained import TrainedModel
from paddle_fp4.integrations.reader.architecture import StoredLinear
from paddle_fp4.integrations.reader.quantized import PEFT_CONFIG, PEFT_FOLDER

_MIN_SHARE = 0.5


def adapted_linears(model: TrainedModel) -> list[StoredLinear]:
    return [linear for name, linear in model.linears.items() if f"{name}.lora_A" in model.tensors]


def _config(model: TrainedModel) -> Mapping[str, Any]:
    assert model.lora is not None
    return model.lora


def _scaling(lora: Mapping[str, Any]) -> float:
    return lora["lora_alpha"] / (math.sqrt(lora["r"]) if lora.get("rslora") else lora["r"])


def _matrices(model: TrainedModel, linear: StoredLinear) -> tuple[np.ndarray, np.ndarray]:
    """B, [out, r], and A, [r, in], in float32. PaddleNLP's mixer matrix, if any, is multiplied into B."""
    rank = _config(model)["r"]
    a = model.tensor(f"{linear.name}.lora_A", (rank, linear.inputs)).astype(np.float32)
    b = model.tensor(f"{linear.name}.lora_B", (linear.outputs, rank)).astype(np.float32)
    if f"{linear.name}.lora_AB" in model.tensors:
        b = b @ model.tensor(f"{linear.name}.lora_AB", (rank, rank)).astype(np.float32)
    return b, a


def update_of(model: TrainedModel, linear: StoredLinear) -> np.ndarray | None:
    """What the low-rank branch adds to the weight, if it adds anything."""
    if f"{linear.name}.lora_A" not in model.tensors:
        return None
    b, a = _matrices(model, linear)
    update = b * _scaling(_config(model)) @ a
    return update if update.any() else None


class UpdateRetention:
    """The share of the updates D that survives rounding: <Q(W + D) - Q(W), D> / <D, D>, over all layers."""

    def __init__(self) -> None:
        self._kept = self._total = 0.0

    def add(self, update: np.ndarray, merged: np.ndarray, base: np.ndarray) -> None:
        update = update.astype(np.float64)
        self._kept += float(np.vdot(merged.astype(np.float32) - base.astype(np.float32), update))
        self._total += float(np.vdot(update, update))

    @property
    def share(self) -> float | None:
        return self._kept / self._total if self._total else None

    def check(self) -> None:
        if self.share is not None and self.share < _MIN_SHARE:
            raise ConfigError(
                f"only {max(self.share, 0):.1%} of the adapter's update would survive merging and rounding, "
                "and an export keeps at least half. Pass --keep-adapter for the quantized base with the "
                "adapter beside it, or --recipe off for an unquantized model."
            )


def write_peft(model: TrainedModel, rescalings: Mapping[str, Rescaling], staging: Path, base: Path) -> int:
    """Write the adapter of the export in `base`, rescaled as its layers were. Returns its size in bytes."""
    tensors, layers = {}, []
    for linear in adapted_linears(model):
        b, a = _matrices(model, linear)
        # The parts of a fused layer each take its A, and their own rows of B.
        for name, rows in linear.parts.items():
            layer = model.architecture.exported_name(name)
            weight_factor = np.float32(rescalings.get(name, Rescaling()).weight)
            tensors[f"base_model.model.{layer}.lora_A.weight"] = a
            tensors[f"base_model.model.{layer}.lora_B.weight"] = b[rows] * weight_factor
            # transformers holds a block's routed experts in one module.
            layers.append(re.sub(r"(?<=\.experts)\.\d+", "", layer))
    lora = _config(model)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base),
        "inference_mode": True,
        "target_modules": list(dict.fromkeys(layers)),
        "r": lora["r"],
        # Not every server knows rsLoRA, so its scaling goes into alpha.
        "lora_alpha": lora["lora_alpha"] * math.sqrt(lora["r"]) if lora.get("rslora") else lora["lora_alpha"],
        "use_rslora": False,
        "bias": "none",
    }
    (staging / PEFT_FOLDER).mkdir()
    write_json(staging / PEFT_FOLDER / PEFT_CONFIG, config)
    size = folder.write_weights(staging / PEFT_FOLDER, [tensors])
    (staging / PEFT_FOLDER / "model.safetensors").rename(staging / PEFT_FOLDER / "adapter_model.safetensors")
    return size
