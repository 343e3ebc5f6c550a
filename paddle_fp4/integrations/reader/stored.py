"""Reads a model's folder. The model must have every tensor that its config calls for, and no more."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.integrations import hub
from paddle_fp4.integrations.libraries import PADDLEFORMERS, library_of, saver_of
from paddle_fp4.integrations.libraries.rows import Library
from paddle_fp4.integrations.reader import configs, lora_config, quantized, saves
from paddle_fp4.integrations.reader import weights as reading
from paddle_fp4.integrations.reader.architecture import HEAD, Architecture, Linear
from paddle_fp4.integrations.reader.weight_files import Tensors
from paddle_fp4.integrations.reader.weights import LORA_ROLES, NOT_WEIGHTS, Weights, check_shape, check_values


@dataclass
class Stored:
    architecture: Architecture
    config: dict[str, Any]  # for transformers
    tensors: Tensors  # unfused, but for an adapter's
    fused: set[str]  # the kinds of layer that training held fused
    lora: Mapping[str, Any] | None = None  # the adapter's config
    notes: list[str] = field(default_factory=list)
    own_settings: Mapping[str, Any] = field(default_factory=dict)  # PaddleNLP's, which `config` can't hold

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
                n: load for n, load in self.tensors.items() if not self.architecture.is_left_out(n)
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
            lora_config.check_is_whole(self.lora, self.linears, self.tensors, self.architecture.library)
            allowed = {f"{name}.{role}" for name in self.linears for role in LORA_ROLES}
        for name in sorted(self.tensors.keys() - needed - allowed):
            if ".packed_weight." in name:
                raise ConfigError("a frozen model has lost its master weights. Export it before `freeze`.")
            if name.removesuffix(".bias") in linears:
                raise ConfigError(
                    f"{name} is stored, and {self.architecture.source} gives that layer no bias."
                )
            if not any(part in name for part in NOT_WEIGHTS):
                raise ConfigError(f"{name} is no part of a causal {self.architecture.model_type} model")
        if missing := needed - self.tensors.keys():
            raise ConfigError(f"{min(missing)} is missing. Gather every rank's files in one folder.")

    @cached_property
    def linears(self) -> dict[str, Linear]:
        return self.architecture.linears(self.fused)

    def tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return check_values(name, check_shape(name, self.tensors[name](), shape))

    def joined(self, linear: Linear, role: str = "weight") -> np.ndarray:
        """The weight or the bias of a layer that may be fused."""
        columns = (linear.inputs,) if role == "weight" else ()
        parts = [self.tensor(f"{name}.{role}", (len(rows), *columns)) for name, rows in linear.parts.items()]
        return np.concatenate(parts)[np.argsort(np.concatenate(list(linear.parts.values())))]


class Folder(NamedTuple):
    """What a folder holds, before its tensors are checked."""

    architecture: Architecture
    config: dict[str, Any]
    weights: Weights
    lora: dict[str, Any] | None
    own_settings: dict[str, Any]
    served: quantized.Served | None  # None unless it is an export

    def checked(self) -> Stored:
        weights = self.weights
        return Stored(
            self.architecture,
            self.config,
            weights.tensors,
            weights.fused,
            self.lora,
            weights.notes,
            self.own_settings,
        )


def read(folder: Path, base: Path | None, library: Library | None = None) -> Folder:
    """`base` is an adapter's base model. `library` names the tensors, unless another signed the config."""
    home = base or folder
    own = folder if (folder / "config.json").is_file() else home
    library = _library_for(files.read_stored(own / "config.json"), library)
    architecture = _architecture_in(home, library)
    weights, served = reading.read(home, architecture), None
    if quantized.is_export(home, architecture.config):
        if base:
            raise ConfigError(f"{home} is an export. Give the model that it was made from as --base.")
        weights.tensors, served = quantized.read(home, weights.tensors, architecture)
    is_for_transformers = weights.is_torch and saver_of(architecture.config) is not PADDLEFORMERS
    config = dict(architecture.config) if is_for_transformers else configs.for_transformers(architecture)
    own_settings = {} if is_for_transformers else configs.only_in_paddlenlp(architecture)
    if base is None:
        return Folder(architecture, config, weights, None, own_settings, served)
    lora = lora_config.read_config(folder)
    weights.tensors = reading.without_tied_head(weights.tensors, architecture)
    if own != home:
        # The adapter was trained under this config, which may set another rope or length than its base's.
        architecture = _architecture_in(folder, library)
        architecture.check_extent(len(weights.tensors), weights.size)
        kept = {key: v for key, v in config.items() if is_for_transformers and not key.startswith("rope_")}
        config, own_settings = (
            kept | configs.for_transformers(architecture),
            configs.only_in_paddlenlp(architecture),
        )
    weights = _with_adapter(weights, folder, architecture, lora)
    return Folder(architecture, config, weights, lora, own_settings, None)


def _library_for(config: Mapping[str, Any], wanted: Library | None) -> Library:
    if wanted and not saver_of(config) and str(config.get("model_type")) in wanted.families:
        return wanted
    return library_of(config)


def _architecture_in(folder: Path, library: Library) -> Architecture:
    architecture = Architecture(files.read_stored(folder / "config.json"), folder / "config.json", library)
    configs.check(architecture)
    return architecture


def _with_adapter(
    base: Weights, folder: Path, architecture: Architecture, lora: Mapping[str, Any]
) -> Weights:
    degree = lora_config.degree_of(lora)
    adapter = reading.read(folder, architecture, saves.ADAPTER, degree > 1)
    if adapter.degree == 1 < degree and architecture.library is PADDLEFORMERS:
        if architecture.heads % degree:
            raise ConfigError(
                f"{folder / hub.ADAPTER_CONFIG} has {degree} ranks, and its model does not fit."
            )
        adapter.tensors = reading.in_order_of_parts(adapter.tensors, architecture, degree)
    dtype = lora.get("dtype")
    if dtype in ("bfloat16", "float16") and dtype in map(architecture.config.get, ("dtype", "torch_dtype")):
        # Training rounded the base to that before it quantized it.
        base.tensors = {name: partial(_cast, load, dtype) for name, load in base.tensors.items()}
    adapter.tensors, adapter.notes = base.tensors | adapter.tensors, base.notes + adapter.notes
    if architecture.source == folder / "config.json":
        keys = architecture.family.fusing_keys
        adapter.fused |= {kind for kind, key in keys.items() if architecture.config.get(key)}
    return adapter


def _cast(load: Callable[[], np.ndarray], dtype: str) -> np.ndarray:
    return load().astype(dtype, copy=False)
