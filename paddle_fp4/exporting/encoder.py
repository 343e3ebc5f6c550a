"""Quantizes a model's linears for an export, and records where the result differs from training's weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from paddle_fp4.exporting import lora_weights
from paddle_fp4.exporting.plan import UNQUANTIZED, WeightPlan
from paddle_fp4.exporting.quantized_weight import (
    ExportedWeight,
    QuantizedWeight,
    dequantized_as_trained,
    encode,
    shared_scale,
    values_of,
)
from paddle_fp4.exporting.trained import TrainedModel
from paddle_fp4.integrations.reader.architecture import StoredLinear

_NEGLIGIBLE_SHARE = 2.0**-8  # of a norm. A server's own rounding to bfloat16 moves a value as far.

_WHY_INEXACT = {
    "adapter": "the adapter is merged before rounding, and training added it after",
    "blocks": "a tensor-parallel shard ended within a block, so the unsharded weight was quantized again",
    "exact scales": "each layer and shard had its own nvfp4 scale, and a server needs them shared",
    "range": "some blocks are too small for the scale that they share with other layers or shards",
    "vllm": "vLLM needs one FP8 scale per row",
}
_WHY_UNPACKED = {
    "blocks": "a tensor-parallel shard ended within a block",
    "range": "some rows are too small for the nvfp4 scale that they would share",
    "experts": "transformers reads all routed experts in one format, with one FP8 scale per row",
    "vllm": "vLLM needs the layers that it fuses in one format, and has no kernel for FP8 experts",
}


class Encoder:
    def __init__(
        self,
        model: TrainedModel,
        plans: Mapping[str, WeightPlan],
        dtype: np.dtype,
        merge_adapter: bool,
        may_unpack: bool,
    ) -> None:
        """`may_unpack` allows storing quantized values in 16 bits, where packing would change them."""
        self._model, self._plans, self.dtype = model, plans, dtype
        self._merge_adapter, self._may_unpack = merge_adapter, may_unpack
        self.retention = lora_weights.UpdateRetention()
        self._errors: dict[str, dict[str, float]] = defaultdict(dict)  # by cause, then by layer
        self._unpacked: dict[str, int] = defaultdict(int)  # by cause

    def weights(self, group: list[StoredLinear]) -> dict[str, ExportedWeight]:
        """Quantize linears that read the same input. Those in NVFP4 get the same global scale."""
        weights: dict[str, ExportedWeight] = {}
        for linear in group:
            weight = self._encode(linear)
            for name, rows in linear.parts.items():
                weights[name] = weight.rows(rows) if isinstance(weight, QuantizedWeight) else weight[rows]
        specs = [spec for linear in group for spec in self._plans[linear.name].scheme.weight]
        has_exact_scales = any(spec.format == "nvfp4" and spec.scaling == "exact" for spec in specs)
        nvfp4 = {
            name: w for name, w in weights.items() if isinstance(w, QuantizedWeight) and w.format == "nvfp4"
        }
        return weights | self._with_shared_scale(nvfp4, "exact scales" if has_exact_scales else "range")

    def _encode(self, linear: StoredLinear) -> ExportedWeight:
        """Quantize one linear, with its LoRA update merged in if that is wanted."""
        plan, update = self._plans[linear.name], lora_weights.update_of(self._model, linear)
        base = master = self._model.fused_tensor(linear)
        if update is not None and self._model.is_merged:
            base = master.astype(np.float32) - update
        elif update is not None:
            master = base.astype(np.float32) + update
        if not self._merge_adapter:
            master, update = base, None
        if plan.splits_blocks and self._model.lora and not self._merge_adapter and self._may_unpack:
            # The adapter was trained against exactly these values, so they must not be rounded again.
            self._unpacked["blocks"] += 1
            return dequantized_as_trained(base, plan.scheme, linear, plan.ranks)
        weight = self._quantize(master, linear)
        if update is not None:
            self.retention.add(update, values_of(weight), values_of(self._quantize(base, linear)))
        may_differ_from_training = plan.is_as_trained and (update is not None or plan.splits_blocks)
        if isinstance(weight, QuantizedWeight) and may_differ_from_training:
            trained, cause = dequantized_as_trained(base, plan.scheme, linear, plan.ranks), "blocks"
            if update is not None:
                trained, cause = trained + update, "adapter"
            for name, rows in linear.parts.items():
                self._record_error(cause, name, trained[rows], weight.rows(rows))
        return weight

    def _quantize(self, master: np.ndarray, linear: StoredLinear) -> ExportedWeight:
        plan = self._plans[linear.name]
        if plan.format == UNQUANTIZED:
            return master.astype(self.dtype, copy=False)
        return encode(master, plan.scheme, plan.format, linear, 1 if plan.splits_blocks else plan.ranks)

    def _with_shared_scale(
        self, weights: Mapping[str, QuantizedWeight], cause: str
    ) -> dict[str, ExportedWeight]:
        scale = shared_scale(weights.values())
        shared = {name: weight.with_scale(scale) for name, weight in weights.items()}
        # If unpacking is not allowed, judge the layer as a whole, so that a few tiny rows don't stop it.
        for name, weight in weights.items():
            if weight.underflow_share(shared[name], by_row=self._may_unpack) > _NEGLIGIBLE_SHARE:
                return self.unpacked("range", weights)
        for name, weight in weights.items():
            if shared[name].block_scales is not weight.block_scales:
                self._record_error(cause, name, weight.values(), shared[name])
        return dict(shared)

    def with_one_scale_per_row(self, name: str, weight: QuantizedWeight) -> QuantizedWeight:
        rescaled = weight.with_scale(weight.scales.max(1, keepdims=True))
        self._record_error("vllm", name, weight.values(), rescaled)
        return rescaled

    def unpacked(self, cause: str, weights: Mapping[str, ExportedWeight]) -> dict[str, ExportedWeight]:
        """The same quantized values, in the model's dtype."""
        self._unpacked[cause] += sum(isinstance(weight, QuantizedWeight) for weight in weights.values())
        return {name: values_of(weight).astype(self.dtype, copy=False) for name, weight in weights.items()}

    def _record_error(self, cause: str, name: str, wanted: np.ndarray, got: QuantizedWeight) -> None:
        if error := np.linalg.norm(got.values() - wanted):
            self._errors[cause][name] = float(error / np.linalg.norm(wanted))

    def notes(self) -> list[str]:
        notes = [
            f"Not exact in {len(errors)} layers, by at most {max(errors.values()):.1%} of a weight's norm: "
            f"{_WHY_INEXACT[cause]}."
            for cause, errors in self._errors.items()
        ]
        return notes + [
            f"{count} layers are stored unpacked, with their quantized values: {_WHY_UNPACKED[cause]}."
            for cause, count in self._unpacked.items()
            if count
        ]
