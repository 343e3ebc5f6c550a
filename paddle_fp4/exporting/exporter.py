"""Turns a trained model into an export's tensors, in a form that each server reads correctly or refuses."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.formats import BLOCK_WIDTHS
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.exporting import lora_weights, moe
from paddle_fp4.exporting.checkpoint_formats import CompressedTensors, ModelOpt
from paddle_fp4.exporting.encoder import Encoder
from paddle_fp4.exporting.input_scales import InputScales
from paddle_fp4.exporting.moe import Rescaling, is_routed
from paddle_fp4.exporting.plan import UNQUANTIZED, WeightPlan, format_of_experts, make_plans, notes_on
from paddle_fp4.exporting.quantized_weight import ExportedWeight, QuantizedWeight
from paddle_fp4.exporting.trained import TrainedModel
from paddle_fp4.integrations.reader.architecture import ROUTER, StoredLinear

_REFUSED_BY_VLLM = {
    "mixed": "vLLM needs q, k and v in one format, gate and up in one, and a block's experts in one",
    "shards": "vLLM has no kernel for FP8 with a scale for each tensor-parallel shard of a row",
    "experts": "vLLM has no kernel for experts whose weights alone are FP8",
}


class Exporter:
    """Produces an export's tensors with `batches`. After that, it gives their config and its notes."""

    def __init__(
        self,
        model: TrainedModel,
        recipes: Mapping[str, Recipe],
        format: CompressedTensors | ModelOpt,
        *,
        vllm: bool,
        inputs: InputScales | None,
        keep_adapter: bool,
    ) -> None:
        """With `inputs`, the layers whose weights and inputs are nvfp4 get an input scale."""
        self._model, self._format, self._vllm = model, format, vllm
        self._keeps_adapter = keep_adapter
        self._plans = make_plans(model, recipes)
        self._is_modelopt = isinstance(format, ModelOpt)
        if self._is_modelopt:
            ModelOpt.check(model.architecture, self._plans)
        self._input_scales = {} if inputs is None else self._find_input_scales(inputs)
        expert_formats = [*BLOCK_WIDTHS] if vllm else [*BLOCK_WIDTHS, "fp8"]
        self._experts_format = format_of_experts(self._plans, expert_formats)
        self.dtype = _choose_dtype(model, self._plans, merge_adapter=not keep_adapter)
        self._encoder = Encoder(
            model, self._plans, self.dtype, merge_adapter=not keep_adapter, may_unpack=not self._is_modelopt
        )
        self.retention = self._encoder.retention
        self.formats: dict[str, str] = {}  # by each layer's exported name
        self.rescalings: dict[str, Rescaling] = {}  # of the layers that `moe.find_rescalings` has changed
        self._vllm_problems: set[str] = set()  # keys of _REFUSED_BY_VLLM
        self._scaled_moe_blocks: list[str] = []  # those whose experts keep their global scales

    def _find_input_scales(self, inputs: InputScales) -> dict[str, float]:
        scales: dict[str, float] = {}
        for module in _attentions_and_mlps(self._model):
            for fused in _vllm_fused_groups(module):
                if all(self._plans[linear.name].has_nvfp4_input for linear in fused):
                    scales |= {name: inputs.of(linear.name) for linear in fused for name in linear.parts}
        if not scales:
            raise ConfigError(
                "no layer has nvfp4 weights and inputs, which --activations is for. Pass --recipe nvfp4_qat."
            )
        return scales

    def batches(self) -> Iterator[dict[str, np.ndarray]]:
        """Yield all the tensors. Norms and routers come last, since rescaling the experts changes them."""
        for module in _attentions_and_mlps(self._model):
            yield self._module_tensors(self._weights(module))
        self.retention.check()
        architecture = self._model.architecture
        for name, shape in architecture.other_shapes().items():
            factor = self.rescalings.get(name.removesuffix(".weight"), Rescaling()).weight
            array = _times(self._model.tensor(name, shape), factor)
            array = array if architecture.keeps_dtype(name) else array.astype(self.dtype, copy=False)
            yield {architecture.exported_name(name): array}

    def _weights(self, module: list[list[StoredLinear]]) -> dict[str, ExportedWeight]:
        """Quantize one attention or MLP module, and adapt the result to transformers and vLLM."""
        weights = {name: w for group in module for name, w in self._encoder.weights(group).items()}
        for stack in _stacks(weights).values():
            if any(_format_of(w) != self._experts_format or _has_scale_per_shard(w) for w in stack.values()):
                weights |= self._encoder.unpacked("vllm" if self._vllm else "experts", stack)
        for fused in _vllm_fused_groups(module):
            weights |= self._for_vllm({name: weights[name] for linear in fused for name in linear.parts})
        has_nvfp4_experts = any(is_routed(name) and _format_of(w) == "nvfp4" for name, w in weights.items())
        if has_nvfp4_experts and not self._is_modelopt:
            return self._without_global_scales(weights)
        return weights

    def _for_vllm(self, fused: dict[str, ExportedWeight]) -> dict[str, ExportedWeight]:
        """Make layers that vLLM fuses acceptable to it, or without `vllm` only note why they are not."""
        problem = _problem_for_vllm(fused)
        if problem and not self._vllm:
            self._vllm_problems.add(problem)
        elif problem == "shards":
            return {
                name: self._encoder.with_one_scale_per_row(name, weight)
                for name, weight in fused.items()
                if isinstance(weight, QuantizedWeight)
            }
        elif problem:
            return self._encoder.unpacked("vllm", fused)
        return fused

    def _without_global_scales(self, weights: dict[str, ExportedWeight]) -> dict[str, ExportedWeight]:
        """Rescale a block's NVFP4 experts to a global scale of 1. See `moe`."""
        routed = list(filter(is_routed, weights))
        rescalings = moe.find_rescalings(weights, has_input_scales=routed[0] in self._input_scales)
        if rescalings is None:
            mlp = routed[0].partition(".experts.")[0]
            self._scaled_moe_blocks.append(mlp)
            if self._vllm:
                return weights
            raise ConfigError(
                f"the nvfp4 experts of {mlp} are not exact without their global scales, which transformers "
                "drops. Pass --vllm for an export that only vLLM reads. For transformers, give the experts "
                "another format, as in --recipe nvfp4_qat:overrides=experts=fp8."
            )
        self.rescalings |= rescalings
        rescaled: dict[str, ExportedWeight] = {}
        for name, weight in weights.items():
            factor = rescalings.get(name, Rescaling()).weight
            if not isinstance(weight, QuantizedWeight):
                rescaled[name] = _times(weight, factor)
            elif is_routed(name):
                rescaled[name] = weight.times(factor).with_scale(np.ones((), np.float32))
            else:
                rescaled[name] = weight.times(factor)
        return rescaled

    def _module_tensors(self, weights: dict[str, ExportedWeight]) -> dict[str, np.ndarray]:
        exported_name = self._model.architecture.exported_name
        tensors: dict[str, np.ndarray] = {}
        for name, weight in weights.items():
            self.formats[exported_name(name)] = _format_of(weight)
            stored = self._layer_tensors(name, weight)
            tensors |= {f"{exported_name(name)}.{role}": array for role, array in stored.items()}
        if self._experts_format not in BLOCK_WIDTHS:
            return tensors
        # In a model with packed experts, transformers finds the unpacked ones only if they are stacked.
        for name, stack in _stacks(weights).items():
            if not any(isinstance(weight, QuantizedWeight) for weight in stack.values()):
                layers = {layer: tensors.pop(f"{exported_name(layer)}.weight") for layer in stack}
                tensors[exported_name(name)] = moe.stacked(layers)
        return tensors

    def _layer_tensors(self, name: str, weight: ExportedWeight) -> dict[str, np.ndarray]:
        rescaling = self.rescalings.get(name, Rescaling())
        if isinstance(weight, QuantizedWeight):
            scale = self._input_scales[name] * rescaling.input if name in self._input_scales else None
            tensors = self._format.store(self._model.architecture.exported_name(name), weight, scale)
        elif self._is_modelopt:
            raise ModelOpt.refusal(f"{name} or a layer beside it is too small for the scale that they share")
        else:
            tensors = {"weight": weight.astype(self.dtype, copy=False)}
        if f"{name}.bias" in self._model.tensors:
            outputs = len(weight.codes if isinstance(weight, QuantizedWeight) else weight)
            bias = _times(self._model.tensor(f"{name}.bias", (outputs,)), rescaling.output)
            tensors["bias"] = bias.astype(self.dtype, copy=False)
        return tensors

    def notes(self) -> list[str]:
        notes = self._encoder.notes()
        is_quantized = any(plan.format != UNQUANTIZED for plan in self._plans.values())
        if self.retention.share is not None and is_quantized:
            notes.append(
                f"{self.retention.share:.0%} of the adapter's update survives merging and rounding. "
                "--keep-adapter keeps it exactly."
            )
        notes += [
            f"{_REFUSED_BY_VLLM[key]}. To serve it there, add --vllm." for key in sorted(self._vllm_problems)
        ]
        if self._scaled_moe_blocks:
            notes.append(
                f"transformers will refuse this export: the experts of {self._scaled_moe_blocks[0]} "
                "need their global scales, which it drops."
            )
        return notes + notes_on(self._plans, self._model)

    def quantization_config(self) -> dict[str, Any] | None:
        unquantized = [name for name, kind in self.formats.items() if kind == UNQUANTIZED]
        if len(unquantized) == len(self.formats):
            return None
        architecture = self._model.architecture
        tensors = (architecture.exported_name(name) for name in architecture.other_shapes())
        routers = [name.removesuffix(".weight") for name in tensors if name.endswith(f".{ROUTER}.weight")]
        lists_unpacked = self._experts_format not in BLOCK_WIDTHS and any(map(is_routed, unquantized))
        hide_packed_experts = lists_unpacked or bool(self._scaled_moe_blocks)
        ignored = [*unquantized, *routers, "lm_head"]
        return self._format.config(ignored, hide_packed_experts, for_peft=self._keeps_adapter)


def _attentions_and_mlps(model: TrainedModel) -> Iterator[list[list[StoredLinear]]]:
    """Each attention and MLP module, as groups of linears that read the same input."""
    everything = model.architecture.linear_groups(model.fused)
    for _, module in itertools.groupby(everything, lambda group: ".mlp." in group[0].name):
        yield list(module)


def _choose_dtype(model: TrainedModel, plans: Mapping[str, WeightPlan], merge_adapter: bool) -> np.dtype:
    """The dtype of everything that is not quantized."""
    formats = {plan.format for plan in plans.values()}
    if formats & BLOCK_WIDTHS.keys():
        # transformers unpacks 4-bit weights to bfloat16, and fails in a model of any other dtype.
        return np.dtype(bfloat16)
    model_dtype = model.tensors[model.architecture.embedding]().dtype
    if formats != {UNQUANTIZED} or model_dtype == np.float32:
        return model_dtype
    # An unquantized export rounds nothing.
    updates = (lora_weights.update_of(model, linear) for linear in lora_weights.adapted_linears(model))
    if merge_adapter and any(update is not None for update in updates):
        return np.dtype(np.float32)
    names = (name for name in model.tensors if name.endswith((".weight", ".bias")))
    arrays = (model.tensors[name]() for name in names if not model.architecture.keeps_dtype(name))
    fits = all(
        array.dtype == model_dtype or np.array_equal(array.astype(model_dtype), array) for array in arrays
    )
    return model_dtype if fits else np.dtype(np.float32)


def _times(array: np.ndarray, factor: float) -> np.ndarray:
    return array if factor == 1 else array.astype(np.float32) * np.float32(factor)


def _format_of(weight: ExportedWeight) -> str:
    return weight.format if isinstance(weight, QuantizedWeight) else UNQUANTIZED


def _has_scale_per_shard(weight: ExportedWeight) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.format == "fp8" and weight.scales.shape[1] > 1


def _stacks(weights: Mapping[str, ExportedWeight]) -> dict[str, dict[str, ExportedWeight]]:
    """The routed experts' weights, grouped by the stacked tensor that transformers holds them in."""
    stacks: dict[str, dict[str, ExportedWeight]] = defaultdict(dict)
    for name in filter(is_routed, weights):
        stacks[moe.stack_of(name)][name] = weights[name]
    return stacks


def _vllm_fused_groups(module: list[list[StoredLinear]]) -> list[list[StoredLinear]]:
    """vLLM fuses the linears that read the same input, and all of a block's routed experts."""
    routed = [linear for group in module for linear in group if is_routed(linear.name)]
    others = [group for group in module if not is_routed(group[0].name)]
    return [*others, routed] if routed else others


def _problem_for_vllm(fused: Mapping[str, ExportedWeight]) -> str | None:
    """Why vLLM would refuse to fuse these layers, as a key of _REFUSED_BY_VLLM, or None."""
    formats = set(map(_format_of, fused.values()))
    if len(formats) > 1:
        return "mixed"
    if formats == {"fp8"} and any(map(is_routed, fused)):
        return "experts"
    return "shards" if any(map(_has_scale_per_shard, fused.values())) else None
