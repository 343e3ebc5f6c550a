"""Quantizes a model's linears into weights that readers can hold, and keeps account of what was not exact."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from paddle_fp4.exporting import lora_weights
from paddle_fp4.exporting.plan import UNQUANTIZED, WeightPlan
from paddle_fp4.exporting.quantized_weight import (
    ExportedWeight,
    QuantizedWeight,
    encode,
    multiplied,
    shared_scale,
    values_of,
)
from paddle_fp4.exporting.trained import Trained
from paddle_fp4.integrations.reader.architecture import Linear

_NEGLIGIBLE = 2.0**-8  # of a norm. A server's own rounding to bfloat16 moves a value as far.

_INEXACT = {
    "adapter": "the adapter is merged before rounding, and training added it after",
    "blocks": "a tensor-parallel shard ended within a block, so the whole weight was rounded afresh",
    "exact scales": "each layer and shard had its own nvfp4 scale, and a server needs them shared",
    "range": "some blocks are too small for the scale that they share with other layers or shards",
    "vllm": "vLLM needs one FP8 scale a row",
}
_UNPACKED = {
    "blocks": "a tensor-parallel shard ended within a block",
    "range": "some rows are too small for the nvfp4 scale that they would share",
    "experts": "transformers reads all routed experts in one format, with one FP8 scale a row",
    "vllm": "vLLM needs the layers that it joins in one format, and has no kernel for FP8 experts",
}


class Encoder:
    def __init__(
        self, model: Trained, plans: Mapping[str, WeightPlan], dtype: np.dtype, merges: bool, may_unpack: bool
    ) -> None:
        """`merges` adds an adapter to the weights. `may_unpack` allows 16 bits where 4 would be wrong."""
        self._model, self._plans, self.dtype = model, plans, dtype
        self._merges, self._may_unpack = merges, may_unpack
        self.survival = lora_weights.Survival()
        self._errors: dict[str, dict[str, float]] = defaultdict(dict)  # by cause, then by layer
        self._unpacked: dict[str, int] = defaultdict(int)  # by cause

    def weights(self, siblings: list[Linear]) -> dict[str, ExportedWeight]:
        """The weights of layers that read one input. Those in nvfp4 have one global scale."""
        weights: dict[str, ExportedWeight] = {}
        for linear in siblings:
            whole = self._whole(linear)
            for name, rows in linear.parts.items():
                weights[name] = whole.rows(rows) if isinstance(whole, QuantizedWeight) else whole[rows]
        specs = [spec for linear in siblings for spec in self._plans[linear.name].scheme.weight]
        has_exact_scales = any(spec.format == "nvfp4" and spec.scaling == "exact" for spec in specs)
        nvfp4 = {
            name: w for name, w in weights.items() if isinstance(w, QuantizedWeight) and w.format == "nvfp4"
        }
        return weights | self._sharing_a_scale(nvfp4, "exact scales" if has_exact_scales else "range")

    def _whole(self, linear: Linear) -> ExportedWeight:
        plan, update = self._plans[linear.name], lora_weights.update_of(self._model, linear)
        base = master = self._model.joined(linear)
        if update is not None and self._model.is_merged:
            base = master.astype(np.float32) - update
        elif update is not None:
            master = base.astype(np.float32) + update
        if not self._merges:
            master, update = base, None
        if plan.splits_blocks and self._model.lora and not self._merges and self._may_unpack:
            # The adapter belongs to the very weights that training multiplied.
            self._unpacked["blocks"] += 1
            return multiplied(base, plan.scheme, linear, plan.ranks)
        whole = self._rounded(master, linear)
        if update is not None:
            self.survival.add(update, values_of(whole), values_of(self._rounded(base, linear)))
        if (
            isinstance(whole, QuantizedWeight)
            and plan.is_as_trained
            and (update is not None or plan.splits_blocks)
        ):
            trained = multiplied(base, plan.scheme, linear, plan.ranks) + (0 if update is None else update)
            for name, rows in linear.parts.items():
                self._note("blocks" if update is None else "adapter", name, trained[rows], whole.rows(rows))
        return whole

    def _rounded(self, master: np.ndarray, linear: Linear) -> ExportedWeight:
        plan = self._plans[linear.name]
        if plan.format == UNQUANTIZED:
            return master.astype(self.dtype, copy=False)
        return encode(master, plan.scheme, plan.format, linear, 1 if plan.splits_blocks else plan.ranks)

    def _sharing_a_scale(
        self, weights: Mapping[str, QuantizedWeight], cause: str
    ) -> dict[str, ExportedWeight]:
        scale = shared_scale(weights.values())
        shared = {name: weight.under_scale(scale) for name, weight in weights.items()}
        # Where there is nothing to fall back on, a few faint rows are not worth a refusal.
        if any(w.share_at_risk(shared[n], by_row=self._may_unpack) > _NEGLIGIBLE for n, w in weights.items()):
            return self.unpacked("range", weights)
        for name, weight in weights.items():
            if shared[name].blocks is not weight.blocks:
                self._note(cause, name, weight.values(), shared[name])
        return dict(shared)

    def with_one_scale_a_row(self, name: str, weight: QuantizedWeight) -> QuantizedWeight:
        rescaled = weight.under_scale(weight.scales.max(1, keepdims=True))
        self._note("vllm", name, weight.values(), rescaled)
        return rescaled

    def unpacked(self, cause: str, weights: Mapping[str, ExportedWeight]) -> dict[str, ExportedWeight]:
        """The same quantized values, in the model's dtype."""
        self._unpacked[cause] += sum(isinstance(weight, QuantizedWeight) for weight in weights.values())
        return {name: values_of(weight).astype(self.dtype, copy=False) for name, weight in weights.items()}

    def _note(self, cause: str, name: str, wanted: np.ndarray, got: QuantizedWeight) -> None:
        if error := np.linalg.norm(got.values() - wanted):
            self._errors[cause][name] = float(error / np.linalg.norm(wanted))

    def notes(self) -> list[str]:
        notes = [
            f"Not exact in {len(errors)} layers, by at most {max(errors.values()):.1%} of a weight's norm: "
            f"{_INEXACT[cause]}."
            for cause, errors in self._errors.items()
        ]
        return notes + [
            f"{count} layers are stored unpacked, with their quantized values: {_UNPACKED[cause]}."
            for cause, count in self._unpacked.items()
            if count
        ]
