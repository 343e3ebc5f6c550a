"""Turns a trained model's linears into a checkpoint's tensors, and keeps account of what was not exact."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.formats import BLOCK_WIDTHS
from paddle_fp4.core.recipe import Recipe, describe
from paddle_fp4.exporting.activations import InputScales
from paddle_fp4.exporting.architecture import ROUTER, Linear, kind_of
from paddle_fp4.exporting.choice import OFF
from paddle_fp4.exporting.coded import Coded, encode, multiplied
from paddle_fp4.exporting.formats import CompressedTensors, ModelOpt
from paddle_fp4.exporting.trained import Trained

Weight = Coded | np.ndarray

_CAUSES = {
    "adapter": "the adapter is merged before rounding, and training added it after",
    "blocks": "a tensor-parallel shard ended within a block, so the whole weight was rounded afresh",
    "shards": "each tensor-parallel shard had its own nvfp4 scale, and the format holds one for a layer",
    "range": "some blocks are too small for the scale that they share with other layers or shards",
    "vllm": "vLLM needs one FP8 scale a row, and one nvfp4 scale for q, k and v and one for gate and up",
}
_UNFIT_FOR_VLLM = {
    "scales": "vLLM would give wrong results: q, k and v must share an nvfp4 scale, as must gate and up",
    "groups": "vLLM has no kernel for FP8 with a scale for each tensor-parallel shard of a row",
    "mixed": "vLLM needs q, k and v in one format, and gate and up in one",
}


class Exporter:
    def __init__(
        self,
        model: Trained,
        recipes: Mapping[str, Recipe],
        format: CompressedTensors | ModelOpt,
        vllm: bool,
        inputs: InputScales | None,
    ) -> None:
        """With `inputs`, the layers whose weights and inputs are nvfp4 get an input scale."""
        self._model, self._recipes, self._format, self._vllm = model, recipes, format, vllm
        self.formats: dict[str, str] = {}  # by each layer's exported name
        self._errors: dict[str, dict[str, float]] = defaultdict(dict)  # by cause, then by layer
        self._unfit: set[str] = set()
        for linear in model.linears.values():
            self._check_width(linear)
        self._input_scales = {} if inputs is None else self._find_input_scales(inputs)
        # transformers unpacks 4-bit weights to bfloat16, and fails in a model of any other dtype.
        is_packed = any(self._block_width(linear) > 1 for linear in model.linears.values())
        self.dtype = np.dtype(bfloat16 if is_packed else model.tensors[model.architecture.embedding]().dtype)

    def _find_input_scales(self, inputs: InputScales) -> dict[str, float]:
        scales: dict[str, float] = {}
        for name, linear in self._model.linears.items():
            recipe = self._recipes[name]
            if {spec.format for spec in (*recipe.scheme.weight, *recipe.scheme.input)} == {"nvfp4"}:
                scales |= dict.fromkeys(linear.parts, inputs.of(name))
            elif recipe.scheme.weight and isinstance(self._format, ModelOpt):
                raise ConfigError(
                    f"--format modelopt holds only nvfp4 weights and inputs, and {name} is under "
                    f"{describe(recipe)}. Pass --recipe nvfp4_qat."
                )
        if not scales:
            raise ConfigError(
                "no layer has nvfp4 weights and inputs, which --activations is for. Pass --recipe nvfp4_qat."
            )
        return scales

    def unquantized(self, name: str, array: np.ndarray) -> np.ndarray:
        return array if self._model.architecture.keeps_dtype(name) else array.astype(self.dtype, copy=False)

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
        if all(_has_free_scale(self._recipes[linear.name]) for linear in siblings):
            largest = max(weight.scales.max() for weight in weights.values())
            weights = {
                name: self._rescale("range", name, weight, largest) for name, weight in weights.items()
            }
        self._unfit |= (faults := _faults_for_vllm(list(weights.values())))
        if self._vllm and faults:
            weights = self._fit_for_vllm(weights, faults)
        tensors: dict[str, np.ndarray] = {}
        for name, weight in weights.items():
            exported = self._model.architecture.exported_name(name)
            if isinstance(weight, Coded):
                stored = self._format.store(exported, weight, self._input_scales.get(name))
            else:
                stored = {"weight": self.unquantized(name, weight)}
            if f"{name}.bias" in self._model.tensors:
                bias = self._model.tensor(f"{name}.bias", (len(next(iter(stored.values()))),))
                stored["bias"] = self.unquantized(name, bias)
            tensors |= {f"{exported}.{role}": array for role, array in stored.items()}
            self.formats[exported] = weight.format if isinstance(weight, Coded) else "unquantized"
        return tensors

    def _parts(self, linear: Linear) -> dict[str, Any]:
        model, scheme = self._model, self._recipes[linear.name].scheme
        base, delta = model.joined(linear), model.adapter(linear)
        master = base if delta is None else base.astype(np.float32) + delta
        if not scheme.weight:
            return {name: master[rows] for name, rows in linear.parts.items()}
        as_trained = self._is_as_trained(linear.name)
        ranks = model.ranks_of(linear) if as_trained else 1
        splits_blocks = linear.splits_inputs and linear.inputs // ranks % self._block_width(linear) != 0
        whole = encode(master, scheme, linear, 1 if splits_blocks else ranks)
        if as_trained and (delta is not None or splits_blocks):
            trained = multiplied(base, scheme, linear, ranks) + (0 if delta is None else delta)
            for name, rows in linear.parts.items():
                self._note("blocks" if delta is None else "adapter", name, trained[rows], whole.rows(rows))
        parts = {name: whole.rows(rows) for name, rows in linear.parts.items()}
        if whole.format == "fp8":
            return dict(parts)
        cause = "range" if _has_free_scale(self._recipes[linear.name]) else "shards"
        return {name: self._rescale(cause, name, part, part.scales.max()) for name, part in parts.items()}

    def _fit_for_vllm(self, weights: dict[str, Any], faults: set[str]) -> dict[str, Weight]:
        if "mixed" in faults:
            return {name: w.values() if isinstance(w, Coded) else w for name, w in weights.items()}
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
        known = self._model.recipes or {}
        if any(
            r.name == "nvfp4" and known.get(name, OFF).name != "nvfp4" for name, r in self._recipes.items()
        ):
            notes.append(
                "nvfp4 rounds weights in 16 x 16 tiles, for pretraining. For a model that was not trained "
                "under it, --recipe nvfp4_qat loses less."
            )
        return notes + self._format.notes(self.formats)

    def quantization_config(self) -> dict[str, Any] | None:
        spared = [name for name, kind in self.formats.items() if kind == "unquantized"]
        architecture = self._model.architecture
        tensors = (architecture.exported_name(name) for name in architecture.other_shapes())
        routers = [name.removesuffix(".weight") for name in tensors if name.endswith(f".{ROUTER}.weight")]
        return (
            None if len(spared) == len(self.formats) else self._format.config([*spared, *routers, "lm_head"])
        )


def _has_free_scale(recipe: Recipe) -> bool:
    """Whether its tensor scale is a power of two, so that another one gives the same values."""
    return any(spec.scaling == "mse" for spec in recipe.scheme.weight)


def _faults_for_vllm(siblings: list[Any]) -> set[str]:
    formats = {weight.format if isinstance(weight, Coded) else None for weight in siblings}
    if len(formats) > 1:
        return {"mixed"}
    if formats == {"nvfp4"} and len({weight.scales[0, 0] for weight in siblings}) > 1:
        return {"scales"}
    return {"groups"} if formats == {"fp8"} and siblings[0].scales.shape[1] > 1 else set()
