"""Turns a trained model's linears into a checkpoint's tensors, and keeps account of what was not exact."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.formats import BLOCK_WIDTHS
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.exporting.architecture import Linear, kind_of
from paddle_fp4.exporting.choice import OFF
from paddle_fp4.exporting.coded import Coded, encode, multiplied
from paddle_fp4.exporting.trained import Trained

Weight = Coded | np.ndarray

_CAUSES = {
    "adapter": "the adapter is merged before rounding, and training added it after",
    "blocks": "a tensor-parallel shard ended within a block, so the whole weight was rounded afresh",
    "shards": "each tensor-parallel shard had its own nvfp4 scale, and the format holds one for a layer",
    "vllm": "vLLM needs one FP8 scale a row, and one nvfp4 scale for q, k and v and one for gate and up",
}
_UNFIT_FOR_VLLM = {
    "scales": "vLLM would give wrong results: q, k and v must share an nvfp4 scale, as must gate and up",
    "groups": "vLLM has no kernel for FP8 with a scale for each tensor-parallel shard of a row",
    "mixed": "vLLM needs q, k and v in one format, and gate and up in one",
}


class Exporter:
    def __init__(self, model: Trained, recipes: Mapping[str, Recipe], vllm: bool) -> None:
        self._model, self._recipes, self._vllm = model, recipes, vllm
        self.formats: dict[str, str] = {}  # by each layer's exported name
        self._targets: dict[str, list[str]] = defaultdict(list)  # by a config group's JSON
        self._errors: dict[str, dict[str, float]] = defaultdict(dict)  # by cause, then by layer
        self._unfit: set[str] = set()
        for linear in model.linears.values():
            self._check_width(linear)

    def _block_width(self, linear: Linear) -> int:
        chain = self._recipes[linear.name].scheme.weight
        return BLOCK_WIDTHS.get(chain[-1].format, 1) if chain else 1

    def _check_width(self, linear: Linear) -> None:
        if linear.inputs % (width := self._block_width(linear)):
            name = self._recipes[linear.name].name
            raise ConfigError(
                f"{linear.name} has {linear.inputs} inputs, and packed {name} needs a multiple of {width}. "
                f"Leave it unquantized with --recipe {name}:skip={kind_of(linear.name)}."
            )

    def _is_as_trained(self, name: str) -> bool:
        known = self._model.recipes
        return known is None or known.get(name, OFF).scheme.weight == self._recipes[name].scheme.weight

    def tensors(self, siblings: list[Linear]) -> dict[str, np.ndarray]:
        """The tensors of layers that read the same input, which vLLM joins into one."""
        weights = {name: part for linear in siblings for name, part in self._parts(linear).items()}
        self._unfit |= (faults := _faults_for_vllm(list(weights.values())))
        if self._vllm and faults:
            weights = self._fit_for_vllm(weights, faults)
        tensors: dict[str, np.ndarray] = {}
        for name, weight in weights.items():
            exported = self._model.architecture.exported_name(name)
            stored = weight.stored() if isinstance(weight, Coded) else {"weight": weight}
            if f"{name}.bias" in self._model.tensors:
                stored["bias"] = self._model.tensor(f"{name}.bias", (len(next(iter(stored.values()))),))
            tensors |= {f"{exported}.{role}": array for role, array in stored.items()}
            self.formats[exported] = weight.format if isinstance(weight, Coded) else "unquantized"
            if isinstance(weight, Coded):
                self._targets[json.dumps(weight.config_group())].append(exported)
        return tensors

    def _parts(self, linear: Linear) -> dict[str, Weight]:
        model, scheme = self._model, self._recipes[linear.name].scheme
        base, delta = model.joined(linear), model.adapter(linear)
        master = base if delta is None else base.astype(np.float32) + delta
        if not scheme.weight:
            return {name: master[rows].astype(base.dtype) for name, rows in linear.parts.items()}
        as_trained = self._is_as_trained(linear.name)
        ranks = model.architecture.ranks_of(linear, model.degree) if as_trained else 1
        splits_blocks = linear.splits_inputs and linear.inputs // ranks % self._block_width(linear) != 0
        whole = encode(master, scheme, linear, 1 if splits_blocks else ranks)
        if as_trained and (delta is not None or splits_blocks):
            trained = multiplied(base, scheme, linear, ranks) + (0 if delta is None else delta)
            for name, rows in linear.parts.items():
                self._note("blocks" if delta is None else "adapter", name, trained[rows], whole.rows(rows))
        parts = {name: whole.rows(rows) for name, rows in linear.parts.items()}
        if whole.format == "fp8":
            return dict(parts)
        return {name: self._rescale("shards", name, part, part.scales.max()) for name, part in parts.items()}

    def _fit_for_vllm(self, weights: dict[str, Any], faults: set[str]) -> dict[str, Weight]:
        if "mixed" in faults:
            dtype = self._model.tensors[f"{next(iter(weights))}.weight"]().dtype
            return {n: w.values().astype(dtype) if isinstance(w, Coded) else w for n, w in weights.items()}
        largest = max(weight.scales.max() for weight in weights.values())
        return {
            name: self._rescale("vllm", name, w, largest if "scales" in faults else w.scales.max(1)[:, None])
            for name, w in weights.items()
        }

    def _rescale(self, cause: str, name: str, weight: Coded, scale: np.ndarray) -> Coded:
        rescaled = weight.under_scale(scale)
        if rescaled.codes is not weight.codes or rescaled.blocks is not weight.blocks:
            self._note(cause, name, weight.values(), rescaled)
        return rescaled

    def _note(self, cause: str, name: str, wanted: np.ndarray, got: Coded) -> None:
        if error := np.linalg.norm(got.values() - wanted):
            self._errors[cause][name] = float(error / np.linalg.norm(wanted))

    def notes(self) -> list[str]:
        notes = [
            f"Not exact in {len(errors)} layers, by at most {max(errors.values()):.1%} of a weight's norm: "
            f"{_CAUSES[cause]}."
            for cause, errors in self._errors.items()
        ]
        if changed := sum(not self._is_as_trained(name) for name in self._recipes):
            notes.append(
                f"{changed} layers were trained in another format, and come from the master weights."
            )
        if self._vllm and "mixed" in self._unfit:
            notes.append(f"Some layers are stored unpacked, because {_UNFIT_FOR_VLLM['mixed']}.")
        elif not self._vllm:
            notes += [
                f"{_UNFIT_FOR_VLLM[key]}. To serve it there, add --vllm." for key in sorted(self._unfit)
            ]
        return notes

    def quantization_config(self) -> dict[str, Any] | None:
        groups = [json.loads(group) | {"targets": names} for group, names in self._targets.items()]
        if not groups:
            return None
        if len(groups) == 1:
            groups[0]["targets"] = ["Linear"]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": [*(name for name, kind in self.formats.items() if kind == "unquantized"), "lm_head"],
        }


def _faults_for_vllm(siblings: list[Any]) -> set[str]:
    formats = {weight.format if isinstance(weight, Coded) else None for weight in siblings}
    if len(formats) > 1:
        return {"mixed"}
    if formats == {"nvfp4"} and len({weight.scales[0, 0] for weight in siblings}) > 1:
        return {"scales"}
    return {"groups"} if formats == {"fp8"} and siblings[0].scales.shape[1] > 1 else set()
