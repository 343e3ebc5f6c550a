"""A model to export, from a folder or from memory, with what is known of how it was trained."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import paddle

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.exporting import records
from paddle_fp4.integrations import hub
from paddle_fp4.integrations.reader import configs, lora_config, quantized, stacked_experts, stored
from paddle_fp4.integrations.reader import weights as reading
from paddle_fp4.integrations.reader.architecture import Architecture, StoredLinear
from paddle_fp4.integrations.trainer import record, starting_model

_STALE_RECORD_HINT = "If an earlier save left fp4_layers.stage*.json, delete it and give --recipe."
_DEGREE_KEYS = (*lora_config.DEGREE_KEYS, "pipeline_parallel_degree", "pipeline_model_parallel_size")


@dataclass
class TrainedModel(stored.StoredModel):
    """A model's tensors, with each layer's recipe and the parallel layout that it was trained under."""

    degree: int = 1  # of tensor parallelism
    recipes: dict[str, Recipe] | None = None  # of the converted layers; None if that is not known
    folders: list[Path] = field(default_factory=list)  # those that it was read from
    overridden: set[str] = field(default_factory=set)  # converted, but not to the main recipe
    spared: set[str] = field(default_factory=set)  # left unquantized on purpose
    is_merged: bool = False  # the weights of a model in memory hold its adapter's update already
    generation: Mapping[str, Any] | None = None  # the generation config of a model in memory
    record_version: int = record.RECORD_VERSION  # of the release that trained it
    unsplit: set[str] = field(default_factory=set)  # the experts that each tensor-parallel rank held whole
    # Reads the input amaxes that training recorded. A layer has one for each rank.
    amaxes: Callable[[], Iterable[tuple[str, float]]] = tuple

    def __post_init__(self) -> None:
        lora_config.refuse_options(self.lora or {}, ["use_mora"], self.architecture.library)
        for key, value in self.paddlenlp_settings.items():
            raise ConfigError(
                f"a model with {key}={value!r} cannot be exported: transformers has no such setting"
            )
        super().__post_init__()

    def ranks_of(self, linear: StoredLinear) -> int:
        """How many shards of this layer training quantized separately."""
        return 1 if linear.name in self.unsplit else self.architecture.ranks_of(linear, self.degree)


def from_folder(name: str, base: str | None) -> TrainedModel:
    folder = Path(hub.find_model(name))
    base_folder = hub.find_base(folder, base)
    model_folder = Path(base_folder or folder)
    if quantized.is_export(model_folder, files.read_stored(model_folder / "config.json")):
        raise ConfigError(
            f"{model_folder} is already quantized or exported. Export the model that it was made from."
        )
    saved = stored.read(folder, model_folder if base_folder else None)
    architecture, weights = saved.architecture, saved.weights
    found = records.read(folder, weights, architecture)
    if found:  # A save for transformers has split the layers that training held fused.
        found = _by_linear(found, architecture)
        weights.fused |= reading.fused_kinds(found.recipes, architecture)
    trained = TrainedModel(
        architecture=architecture,
        config=saved.config,
        tensors=weights.tensors,
        fused=weights.fused,
        lora=saved.lora,
        notes=weights.notes,
        paddlenlp_settings=saved.paddlenlp_settings,
        degree=weights.degree,
        folders=[folder, model_folder],
    )
    _add_record(trained, folder, found)
    return trained


def _by_linear(found: record.Record, architecture: Architecture) -> record.Record:
    """The record with each stack of experts replaced by its experts' linears."""
    layers = stacked_experts.listed_layers(
        (n for n in found.recipes if not architecture.is_left_out(n)), architecture
    )
    return found._replace(
        recipes={name: found.recipes[layer] for name, layer in layers.items()},
        overridden={name for name, layer in layers.items() if layer in found.overridden},
        spared=set(stacked_experts.listed_layers(found.spared, architecture)),
        unsplit={name for name, layer in layers.items() if layer in found.unsplit},
    )


def _add_record(trained: TrainedModel, folder: Path, found: record.Record | None) -> None:
    """Tell `trained` its recipes and its degree, from its record or else from an old run's summary."""
    ranks = trained.degree
    if found:
        trained.recipes, trained.overridden, trained.unsplit = found.recipes, found.overridden, found.unsplit
        trained.spared = found.spared
        trained.degree, trained.record_version = found.degree, found.version
        trained.amaxes = partial(records.read_amaxes, folder)
        if unknown := trained.recipes.keys() - trained.linears.keys():
            raise ConfigError(
                f"{folder} records a recipe for {min(unknown)}, which is not among its layers. "
                f"{_STALE_RECORD_HINT}"
            )
    elif found_run := records.read_summary(folder):
        recipe, trained.degree = found_run
        trained.recipes, trained.record_version = dict.fromkeys(trained.linears, recipe), 1
        trained.notes.append(
            f"This run recorded only the name of its recipe, {recipe.name}. If it left layers unquantized or "
            f"set weight=0, say so, as in --recipe {recipe.name}:skip=down_proj."
        )
    if ranks not in (1, trained.degree) or trained.architecture.heads % trained.degree:
        raise ConfigError(
            f"{folder} records {trained.degree} tensor-parallel ranks, and its weights do not fit. "
            f"{_STALE_RECORD_HINT}"
        )


def from_layer(model: paddle.nn.Layer) -> TrainedModel:
    lora = getattr(model, "lora_config", None)
    inner = model.model if lora else model
    if not hasattr(getattr(inner, "config", None), "to_dict"):
        raise ConfigError(
            f"a {type(model).__name__} cannot be exported: it is no model of PaddleNLP's or PaddleFormers'. "
            "Save it, and export the saved folder."
        )
    config = inner.config.to_dict()
    architecture = Architecture(config)
    if any(config.get(key, 1) > 1 for key in _DEGREE_KEYS):
        raise ConfigError("this rank holds a part of the model. Save it, and export the saved folder.")
    state = {name: tensor.numpy for name, tensor in inner.state_dict().items()}
    adapted = {name: layer for name, layer in inner.named_sublayers() if hasattr(layer, "merged")}
    is_merged = bool(adapted) and all(layer.merged for layer in adapted.values())
    for name, layer in adapted.items():
        # Leave out an adapter that is switched off, or that is in its weight already when others are not.
        if (layer.merged and not is_merged) or getattr(layer, "disable_lora", False):
            for role, _ in layer.named_parameters(include_sublayers=False):
                if "lora_" in role:
                    state.pop(f"{name}.{role}", None)
    is_tied = getattr(getattr(inner, "lm_head", None), "transpose_y", architecture.is_tied)
    tensors = stacked_experts.unstacked(reading.from_stored(state, architecture, is_tied), architecture)
    generation = getattr(inner, "generation_config", None)
    found = _by_linear(record.record_of(model), architecture)
    return TrainedModel(
        architecture=architecture,
        config=configs.for_transformers(architecture),
        tensors=reading.unfused(tensors, architecture),
        fused=reading.fused_kinds(tensors, architecture),
        # With no target_modules, the adapters that were left out above are not reported as missing.
        lora=lora.to_dict() | {"target_modules": None} if lora else None,
        paddlenlp_settings=configs.only_in_paddlenlp(architecture),
        recipes=found.recipes or None,
        overridden=found.overridden,
        spared=found.spared,
        is_merged=is_merged,
        amaxes=record.input_amaxes_of(model).items,
        folders=starting_model.folders_of(model),
        generation=generation.to_diff_dict() if generation else {},
    )
