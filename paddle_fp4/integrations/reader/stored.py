"""Reads a model's folder, and checks that it has every tensor that its config calls for and no other."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries import PADDLEFORMERS, library_of, saver_of
from paddle_fp4.config.libraries.rows import Library
from paddle_fp4.integrations import hub
from paddle_fp4.integrations.reader import configs, lora_config, quantized, saves
from paddle_fp4.integrations.reader import weights as reading
from paddle_fp4.integrations.reader.architecture import HEAD, Architecture, StoredLinear
from paddle_fp4.integrations.reader.weight_files import LazyTensors
from paddle_fp4.integrations.reader.weights import (
    LORA_ROLES,
    SavedWeights,
    check_shape,
    check_values,
    is_weight,
)


@dataclass
class StoredModel:
    """A model's tensors and config. The names are checked at once, and each tensor when it is read."""

    architecture: Architecture
    config: dict[str, Any]  # as transformers reads it
    tensors: LazyTensors  # unfused, except for LoRA matrices
    fused: set[str]  # the kinds of layer that training held fused
    lora: Mapping[str, Any] | None = None  # the adapter's config
    notes: list[str] = field(default_factory=list)
    paddlenlp_settings: Mapping[str, Any] = field(
        default_factory=dict
    )  # PaddleNLP's, with no key in `config`

    def __post_init__(self) -> None:
        self.tensors = reading.without_tied_head(self.tensors, self.architecture)
        if self.architecture.is_tied and HEAD in self.tensors:
            untied = {"tie_word_embeddings": False}
            tied = self.architecture
            self.architecture = Architecture({**tied.config, **untied}, tied.source, tied.library)
            self.config = self.config | untied
            self.notes.append(
                f"The config ties the head to the embedding, but {HEAD} differs from it. "
                "Both are kept, and the model is not tied."
            )
        if left_out := sum(map(self.architecture.is_left_out, self.tensors)):
            self.tensors = {
                name: load for name, load in self.tensors.items() if not self.architecture.is_left_out(name)
            }
            self.config = self.config | {"num_nextn_predict_layers": 0}
            self.notes.append(f"{left_out} tensors for multi-token prediction are left out.")
        self.notes += configs.notes_on(self.architecture.config, self.config)
        self._check_names()

    def _check_names(self) -> None:
        linears = self.architecture.linears(set())
        needed = {*self.architecture.other_shapes(), *(f"{name}.weight" for name in linears)}
        needed |= {f"{name}.bias" for name in linears if configs.has_bias(self.config, name)}
        allowed = set()
        if self.lora:
            lora_config.check_is_complete(self.lora, self.linears, self.tensors, self.architecture.library)
            allowed = {f"{name}.{role}" for name in self.linears for role in LORA_ROLES}
        for name in sorted(self.tensors.keys() - needed - allowed):
            if ".packed_weight." in name:
                raise ConfigError("a frozen model has lost its master weights. Export it before `freeze`.")
            if name.removesuffix(".bias") in linears:
                raise ConfigError(
                    f"{name} is stored, and {self.architecture.source} gives that layer no bias."
                )
            if is_weight(name):
                raise ConfigError(f"{name} is no part of a causal {self.architecture.model_type} model")
        if missing := needed - self.tensors.keys():
            raise ConfigError(f"{min(missing)} is missing. Gather every rank's files in one folder.")

    @cached_property
    def linears(self) -> dict[str, StoredLinear]:
        return self.architecture.linears(self.fused)

    def tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return check_values(name, check_shape(name, self.tensors[name](), shape))

    def fused_tensor(self, linear: StoredLinear, role: str = "weight") -> np.ndarray:
        """A linear's weight or bias, with its parts fused again if training held them so."""
        columns = (linear.inputs,) if role == "weight" else ()
        parts = [self.tensor(f"{name}.{role}", (len(rows), *columns)) for name, rows in linear.parts.items()]
        return np.concatenate(parts)[np.argsort(np.concatenate(list(linear.parts.values())))]


@dataclass(frozen=True)
class ModelFolder:
    """What a folder holds, before its tensors are checked."""

    architecture: Architecture
    config: dict[str, Any]
    weights: SavedWeights
    lora: dict[str, Any] | None
    paddlenlp_settings: dict[str, Any]
    served: quantized.ServingExtras | None  # None unless it is an export

    def checked(self) -> StoredModel:
        return StoredModel(
            architecture=self.architecture,
            config=self.config,
            tensors=self.weights.tensors,
            fused=self.weights.fused,
            lora=self.lora,
            notes=self.weights.notes,
            paddlenlp_settings=self.paddlenlp_settings,
        )


def read(folder: Path, base: Path | None, library: Library | None = None) -> ModelFolder:
    """Read a model, or an adapter with its `base` model.

    The tensors get `library`'s names, unless the config shows that another library saved them.
    """
    model_folder = base or folder
    has_own_config = (folder / "config.json").is_file()
    config_folder = folder if has_own_config else model_folder
    library = _library_for(files.read_stored(config_folder / "config.json"), library)
    architecture = _architecture_in(model_folder, library)
    weights, served = reading.read(model_folder, architecture), None
    if quantized.is_export(model_folder, architecture.config):
        if base:
            raise ConfigError(f"{base} is an export. Give the model that it was made from as --base.")
        weights.tensors, served = quantized.read(model_folder, weights.tensors, architecture)
    is_for_transformers = weights.is_torch and saver_of(architecture.config) is not PADDLEFORMERS
    config = dict(architecture.config) if is_for_transformers else configs.for_transformers(architecture)
    paddlenlp_settings = {} if is_for_transformers else configs.only_in_paddlenlp(architecture)
    if base is None:
        return ModelFolder(
            architecture, config, weights, lora=None, paddlenlp_settings=paddlenlp_settings, served=served
        )

    lora = lora_config.read_config(folder)
    weights.tensors = reading.without_tied_head(weights.tensors, architecture)
    if config_folder != model_folder:
        # The adapter was trained under its own config, which may set another RoPE or length than the base's.
        architecture = _architecture_in(folder, library)
        architecture.check_extent(len(weights.tensors), weights.size)
        from_base = config if is_for_transformers else {}
        config = {key: value for key, value in from_base.items() if not key.startswith("rope_")}
        config |= configs.for_transformers(architecture)
        paddlenlp_settings = configs.only_in_paddlenlp(architecture)
    weights = _with_adapter(weights, folder, architecture, lora)
    return ModelFolder(
        architecture, config, weights, lora=lora, paddlenlp_settings=paddlenlp_settings, served=None
    )


def _library_for(config: Mapping[str, Any], wanted: Library | None) -> Library:
    if wanted and not saver_of(config) and str(config.get("model_type")) in wanted.families:
        return wanted
    return library_of(config)


def _architecture_in(folder: Path, library: Library) -> Architecture:
    architecture = Architecture(files.read_stored(folder / "config.json"), folder / "config.json", library)
    configs.check(architecture)
    return architecture


def _with_adapter(
    base: SavedWeights, folder: Path, architecture: Architecture, lora: Mapping[str, Any]
) -> SavedWeights:
    """The base model's tensors together with those of the adapter in `folder`."""
    degree = lora_config.degree_of(lora)
    adapter = reading.read(folder, architecture, saves.ADAPTER, is_split=degree > 1)
    if adapter.degree == 1 < degree and architecture.library is PADDLEFORMERS:
        if architecture.heads % degree:
            raise ConfigError(
                f"{folder / hub.ADAPTER_CONFIG} has {degree} ranks, and its model does not fit."
            )
        adapter.tensors = reading.with_gate_before_up(adapter.tensors, architecture, degree)
    dtype = lora.get("dtype")
    if dtype in ("bfloat16", "float16") and dtype in map(architecture.config.get, ("dtype", "torch_dtype")):
        # Training cast the base model to this dtype before quantizing it.
        base.tensors = {name: partial(_cast, load, dtype) for name, load in base.tensors.items()}
    adapter.tensors, adapter.notes = base.tensors | adapter.tensors, base.notes + adapter.notes
    if architecture.source == folder / "config.json":
        keys = architecture.family.fusing_keys
        adapter.fused |= {kind for kind, key in keys.items() if architecture.config.get(key)}
    return adapter


def _cast(load: Callable[[], np.ndarray], dtype: str) -> np.ndarray:
    return load().astype(dtype, copy=False)
