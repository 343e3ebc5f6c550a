"""A model to export, from a folder or from memory, with what is known of how it was trained."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_fp4.core.recipe import Recipe
from paddle_fp4.exporting import tensors as reading
from paddle_fp4.exporting.architecture import FUSED_KINDS, Architecture, Linear
from paddle_fp4.exporting.tensors import Tensors, check_shape
from paddle_fp4.nlp import files, hub, record
from paddle_fp4.nlp.errors import ConfigError

_LORA_ROLES = ("lora_A", "lora_AB", "lora_B")
_NOT_WEIGHTS = (".fp4_state.", ".rotary_emb.")


@dataclass
class Trained:
    architecture: Architecture
    config: dict[str, Any]  # for transformers
    tensors: Tensors  # unfused, but for an adapter's
    fused: set[str]  # the kinds of layer that training held fused
    lora: Mapping[str, Any] | None = None  # the adapter's config
    degree: int = 1  # of tensor parallelism
    recipes: dict[str, Recipe] | None = None  # of the converted layers; None if that is not known
    folders: list[Path] = field(default_factory=list)  # the inputs, where a tokenizer may be
    overridden: set[str] = field(default_factory=set)  # converted, but not to the main recipe
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        linears = self.architecture.linears(set())
        needed = {*self.architecture.other_shapes(), *(f"{name}.weight" for name in linears)}
        allowed = {"lm_head.weight", *(f"{name}.bias" for name in linears)}
        allowed |= {f"{name}.{role}" for name in self.linears for role in _LORA_ROLES if self.lora}
        for name in sorted(self.tensors.keys() - needed - allowed):
            if ".packed_weight." in name:
                raise ConfigError("a frozen model has lost its master weights. Export it before `freeze`.")
            if not any(part in name for part in _NOT_WEIGHTS):
                raise ConfigError(f"{name} is no part of a causal {self.architecture.prefix} model")
        if missing := needed - self.tensors.keys():
            raise ConfigError(f"{min(missing)} is missing. Gather every rank's files in one folder.")
        for option in ("pissa", "loraga", "use_mora"):
            if self.lora and self.lora.get(option):
                raise ConfigError(f"an adapter with {option} cannot be merged here. Merge it with PaddleNLP.")

    @property
    def linears(self) -> dict[str, Linear]:
        return self.architecture.linears(self.fused)

    def tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        array = check_shape(name, self.tensors[name](), shape)
        if not np.isfinite(array).all():
            raise ConfigError(f"{name} holds NaN or Inf. Export a checkpoint from before the run diverged.")
        return array

    def weight(self, linear: Linear) -> np.ndarray:
        parts = [self.tensor(f"{n}.weight", (len(rows), linear.inputs)) for n, rows in linear.parts.items()]
        return np.concatenate(parts)[np.argsort(np.concatenate(list(linear.parts.values())))]

    def adapter(self, linear: Linear) -> np.ndarray | None:
        """What the low-rank branch adds to the weight."""
        if self.lora is None or f"{linear.name}.lora_A" not in self.tensors:
            return None
        rank = self.lora["r"]
        scaling = self.lora["lora_alpha"] / (math.sqrt(rank) if self.lora.get("rslora") else rank)
        product = self.tensor(f"{linear.name}.lora_B", (linear.outputs, rank)).astype(np.float32) * scaling
        for role, shape in (("lora_AB", (rank, rank)), ("lora_A", (rank, linear.inputs))):
            if f"{linear.name}.{role}" in self.tensors:
                product = product @ self.tensor(f"{linear.name}.{role}", shape).astype(np.float32)
        return product


def from_folder(name: str, base: str | None) -> Trained:
    folder = Path(hub.find_model(name))
    base_folder = hub.find_base(folder, base)
    weights = Path(base_folder or folder)
    config = files.read_config(weights / "config.json")
    if "quant_method" in (config.get("quantization_config") or {}):
        raise ConfigError(f"{weights} is already quantized. Export the model that it was made from.")
    architecture = Architecture(config)
    tensors, degree, is_torch = reading.read(weights, architecture)
    fused, lora = _fused_kinds(tensors), None
    tensors = reading.unfused(tensors, architecture)
    if base_folder:
        lora = files.read_config(folder / hub.ADAPTER_CONFIG)
        adapter, degree, _ = reading.read(folder, architecture, adapter=True)
        own = files.read_config(folder / "config.json") if (folder / "config.json").is_file() else {}
        fused = _fused_kinds(adapter) | {kind for kind, key in FUSED_KINDS.items() if own.get(key)}
        tensors |= reading.unfused(adapter, architecture)
    exported = config if is_torch else architecture.exported_config()
    trained = Trained(architecture, exported, tensors, fused, lora, degree, None, [folder, weights])
    if folder.name.startswith("checkpoint-"):
        trained.folders += [folder.parent / "model", *([] if base_folder else _started_from(folder.parent))]
    _add_record(trained, folder)
    return trained


def _started_from(run: Path) -> list[Path]:
    settings = run / "run_config.json"
    start = files.read_config(settings).get("model_name_or_path") if settings.is_file() else None
    return [Path(start)] if start else []


def _add_record(trained: Trained, folder: Path) -> None:
    if found := record.read(folder):
        trained.recipes, trained.overridden, trained.degree = found
        if strangers := trained.recipes.keys() - trained.linears.keys():
            raise ConfigError(
                f"{folder} records a recipe for {min(strangers)}, which is not among its layers"
            )
    elif found_run := record.read_summary(folder):
        recipe, trained.degree = found_run
        trained.recipes = dict.fromkeys(trained.linears, recipe)
        trained.notes.append(
            f"This run recorded only the name of its recipe, {recipe.name}. If it left layers unquantized or "
            f"set weight=0, say so, as in --recipe {recipe.name}:skip=down_proj."
        )


def from_layer(model: paddle.nn.Layer) -> Trained:
    lora = getattr(model, "lora_config", None)
    whole = model.model if lora else model
    if not hasattr(getattr(whole, "config", None), "to_dict"):
        raise ConfigError(
            f"a {type(model).__name__} cannot be exported: it is not a PaddleNLP Llama or Qwen2"
        )
    config = whole.config.to_dict()
    architecture = Architecture(config)
    if max(config.get(f"{kind}_parallel_degree", 1) for kind in ("tensor", "pipeline")) > 1:
        raise ConfigError("this rank holds a part of the model. Save it, and export the saved folder.")
    state = {name: tensor.numpy for name, tensor in whole.state_dict().items()}
    for name, layer in whole.named_sublayers():
        if getattr(layer, "merged", False) or getattr(layer, "disable_lora", False):
            state.pop(f"{name}.lora_A", None)
    tensors = reading.from_paddle(state)
    source = Path(config.get("_name_or_path") or "")
    recipes = record.recipes_of(model)
    main = statistics.mode(recipes.values() or [None])
    return Trained(
        architecture,
        architecture.exported_config(),
        reading.unfused(tensors, architecture),
        _fused_kinds(tensors),
        lora and lora.to_dict(),
        recipes=recipes or None,
        overridden={name for name, recipe in recipes.items() if recipe != main},
        folders=[source] if source.name else [],
    )


def _fused_kinds(tensors: Tensors) -> set[str]:
    return {kind for kind in FUSED_KINDS if any(f".{kind}." in name for name in tensors)}
