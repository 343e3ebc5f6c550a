"""Builds a library's model from a folder.

It replaces `from_pretrained`, which ignores missing weights, extra ones and settings that it does not know.
"""

from __future__ import annotations

import contextlib
import importlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries import LIBRARIES, PADDLEFLEET, PADDLEFORMERS, PADDLENLP
from paddle_fp4.config.libraries.rows import Library
from paddle_fp4.integrations.reader import configs, lora_config, quantized, saves, stored
from paddle_fp4.integrations.reader import weights as reading
from paddle_fp4.integrations.reader.architecture import HEAD, ROUTER, Architecture, StoredLinear
from paddle_fp4.integrations.reader.weights import LORA_ROLES, check_shape, check_values, is_weight
from paddle_fp4.paddle_api.fleet import fleet_group
from paddle_fp4.paddle_api.pipeline import from_every_stage

_LORA_SWITCHES = ("rslora", "use_mora", "lora_use_mixer")


class ModelBuilder:
    """Builds a model that has been read. `config` is the library's own, and may be changed before `build`."""

    config: Any
    served: quantized.ServingExtras | None = None  # None unless it is an export
    notes: tuple[str, ...] = ()
    _lora: Mapping[str, Any] | None = None
    _tensors: Mapping[str, Any]

    def __init__(self, library: Library, model_class: Any) -> None:
        self.library, self.model_class = library, model_class

    def build(self, model_class: Any = None) -> Any:
        """The model, or this rank's part of it. An adapter's layers are LoRA layers."""
        with _default_dtype(self.config.dtype):
            model = (model_class or self.model_class)(self.config)
            if self._lora:
                model = self._with_lora(model, self._lora)
        self._fill(model)
        return model

    def _with_lora(self, model: Any, lora: Mapping[str, Any]) -> Any:
        peft = importlib.import_module(f"{self.library.package}.peft")
        layers = [re.escape(n.removesuffix(".lora_A")) for n in self._tensors if n.endswith(".lora_A")]
        switches = {key: True for key in _LORA_SWITCHES if lora.get(key)}
        config = peft.LoRAConfig(
            target_modules=layers,
            dtype=self.config.dtype,
            r=lora["r"],
            lora_alpha=lora["lora_alpha"],
            **switches,
        )
        return peft.LoRAModel(model, config).model

    def parts_of(self, layer: str) -> dict[str, np.ndarray]:
        """Hugging Face's linears in the built model's `layer`, which may be fused, and the rows of each."""
        return {}

    def _fill(self, model: Any) -> None:
        raise NotImplementedError


@contextlib.contextmanager
def _default_dtype(dtype: Any) -> Iterator[None]:
    before = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype(before)


def _assign(parameter: paddle.Tensor, array: np.ndarray) -> None:
    parameter.set_value(paddle.to_tensor(np.ascontiguousarray(array, np.float32)).astype(parameter.dtype))


# Use the kernels that every device has, and unstacked experts. With a pad_token_id, Paddle would zero
# that token's embedding.
_FORMERS_OVERRIDES = {"_attn_implementation": "eager", "fuse_rms_norm": False, "fuse_swiglu": False}
_FORMERS_OVERRIDES |= {"fd_fallback": False, "pad_token_id": None}
_ACTIVATIONS = {"paddlenlp": "transformers.activations", "paddleformers": "nn.activation"}


class FamilyBuilder(ModelBuilder):
    """For the families that `Architecture` knows, from any saved layout and for any tensor parallelism."""

    def __init__(self, library: Library, model_class: Any, folder: stored.ModelFolder) -> None:
        super().__init__(library, model_class)
        self._source = source = folder.checked()
        self._lora, self._tensors = source.lora, source.tensors
        self.served, self.notes = folder.served, tuple(source.notes)
        keys = configs.for_library(source.config, source.architecture, library)
        if source.paddlenlp_settings and library is not PADDLENLP:
            raise ConfigError(
                f"a model with {next(iter(source.paddlenlp_settings))} runs only under PaddleNLP."
            )
        # The same model under this library's names.
        self._architecture = own = Architecture(
            source.architecture.config, source.architecture.source, library
        )
        self._linears = own.linears(set()) | own.linears(own.fusable)
        keys |= {key: kind in source.fused for kind, key in own.family.fusing_keys.items()}
        keys |= _FORMERS_OVERRIDES if library is PADDLEFORMERS else source.paddlenlp_settings
        self.config = model_class.config_class(**keys)
        activations = importlib.import_module(f"{library.package}.{_ACTIVATIONS[library.package]}").ACT2FN
        own.require("hidden_act", keys.get("hidden_act", "silu") in activations, f"one of {library.title}'s")

    def build(self, model_class: Any = None) -> Any:
        activation = getattr(self.config, "hidden_act", "silu")
        if getattr(self.config, "fuse_attention_ffn", False) and activation not in ("silu", "swish"):
            raise ConfigError(
                f"fuse_attention_ffn would ignore the model's hidden_act={activation!r}. Turn it off."
            )
        return super().build(model_class)

    def parts_of(self, layer: str) -> dict[str, np.ndarray]:
        parts = self._linears[layer].parts if layer in self._linears else {}
        return {self._architecture.exported_name(name): rows for name, rows in parts.items()}

    def _stored_name(self, name: str) -> str:
        return self._source.architecture.canonical_name(self._architecture.exported_name(name))

    def _fill(self, model: Any) -> None:
        state, shapes = model.state_dict(), self._architecture.other_shapes()
        for name, parameter in state.items():
            layer, _, role = name.rpartition(".")
            linear = self._linears.get(layer)
            if linear is None:
                _assign(parameter, _shard(name, self._other_tensor(name, shapes), parameter.shape))
            elif role in LORA_ROLES:
                matrix = self._source.tensor(self._stored_name(name), tuple(parameter.shape[::-1]))
                _assign(parameter, matrix.T)
            else:
                parts = {self._stored_name(part): rows for part, rows in linear.parts.items()}
                if (f"{next(iter(parts))}.bias" in self._tensors) != (f"{layer}.bias" in state):
                    raise ConfigError(
                        f"{self.library.title} and the files disagree on whether {layer} has a bias."
                    )
                full = self._source.fused_tensor(StoredLinear(layer, parts, linear.inputs), role)
                if len(full) > parameter.shape[-1]:  # Each rank has its share of gate, then of up.
                    full = full[linear.rows_by_rank(len(full) // parameter.shape[-1]).ravel()]
                _assign(parameter, _shard(name, full.T, parameter.shape))

    def _other_tensor(self, name: str, shapes: Mapping[str, tuple[int, ...]]) -> np.ndarray:
        """An embedding, the head, a norm or a router, in the layout that the library holds it in."""
        architecture = self._architecture
        if name == HEAD and architecture.is_tied:
            name = architecture.embedding
        if name not in shapes:
            raise ConfigError(f"{self.library.title}'s model needs {name}, which the files lack.")
        array = self._source.tensor(self._stored_name(name), shapes[name])
        is_linear_head = name == HEAD and architecture.family.head_is_linear
        return array.T if is_linear_head or name.endswith(f".{ROUTER}.weight") else array


def _shard(name: str, full: np.ndarray, shape: list[int]) -> np.ndarray:
    """This tensor-parallel rank's shard, cut along the axis on which the parameter is shorter."""
    group = fleet_group()
    for axis, (length, shard_length) in enumerate(zip(full.shape, shape, strict=False)):
        if group is not None and length == shard_length * group.nranks:
            full = np.split(full, group.nranks, axis)[max(group.rank, 0)]
    return check_shape(name, full, tuple(shape))


class GenericBuilder(ModelBuilder):
    """For PaddleNLP's other models, such as GPT. It takes only the tensors that the model's class saves."""

    def __init__(
        self, library: Library, model_class: Any, config: dict[str, Any], folder: Path, base: Path | None
    ) -> None:
        super().__init__(library, model_class)
        weights = [reading.read(base or folder, None)]
        if base:
            self._lora = lora_config.read_config(folder)
            lora_config.refuse_options(self._lora, ("pissa", "loraga"), library)
            weights.append(reading.read(folder, None, saves.ADAPTER, is_split=False))
        if any(each.is_torch or each.degree > 1 for each in weights) or quantized.is_export(folder, config):
            raise ConfigError(
                f"a {config.get('model_type')} model is read only from an unsharded PaddleNLP save, which "
                f"{folder} is not. Save it with save_pretrained(merge_tensor_parallel=True)."
            )
        self._tensors = {name: load for each in weights for name, load in each.tensors.items()}
        self.notes = tuple(note for each in weights for note in each.notes)
        self.config = model_class.config_class.from_dict(config)
        # The saved config has the parallel layout of the run that saved it.
        self.config.tensor_parallel_degree, self.config.pipeline_parallel_degree = 1, 1
        self.config.sequence_parallel = False

    def _fill(self, model: Any) -> None:
        names = [name for name in self._tensors if is_weight(name)]
        arrays = {name: check_values(name, self._tensors[name]()) for name in names}
        arrays, _ = self.model_class.convert_fuse_and_split(self.config, arrays)
        splitters: dict[str, Callable[[Any], Any]] = {}
        if self.config.tensor_parallel_degree > 1:
            splitters = self.model_class.get_tensor_parallel_convert_actions(
                self.config, arrays, ignore_error=True
            )
        # A tied embedding has two names, and either may be stored.
        by_parameter: dict[int, list[str]] = {}
        state = model.state_dict()
        for name, parameter in state.items():
            by_parameter.setdefault(id(parameter), []).append(name)
        expected = {name for stage in from_every_stage(model, list(state)) for name in stage}
        if extra := arrays.keys() - expected - {HEAD}:
            raise ConfigError(f"{min(extra)} is no part of a causal {self.config.model_type} model")
        for aliases in by_parameter.values():
            name = next((name for name in aliases if name in arrays), None)
            if name is None:
                raise ConfigError(f"{aliases[0]} is missing. Gather every rank's files in one folder.")
            array = splitters[name](arrays[name]) if name in splitters else arrays[name]
            _assign(state[name], check_shape(name, np.asarray(array), tuple(state[name].shape)))


def read(folder: str, base: str | None, library: Library, family_class: Any = None) -> ModelBuilder:
    """Read the model in `folder`, and return its builder.

    `base` is an adapter's base model. `family_class` is the class to build, if the model is of its type.
    """
    path, base_path = Path(folder), Path(base) if base else None
    config_path = path / "config.json"
    if base_path and not config_path.is_file():
        config_path = base_path / "config.json"
    config = files.read_stored(config_path)
    if not isinstance(model_type := config.get("model_type"), str):
        raise ConfigError(f"{config_path} has no model_type. It must name the family, such as llama.")
    if family_class is None or family_class.config_class.model_type != model_type:
        family_class = _class_of(model_type, library)
    if any(model_type in each.families for each in LIBRARIES):
        library = PADDLEFORMERS if library is PADDLEFLEET else library
        builder: ModelBuilder = FamilyBuilder(library, family_class, stored.read(path, base_path, library))
    else:
        builder = GenericBuilder(library, family_class, config, path, base_path)
    builder.config.dtype, builder.config.use_cache = "float32", False
    return builder


def _class_of(model_type: str, library: Library) -> Any:
    """The library's causal language model for that `model_type`."""
    if library is not PADDLENLP and model_type in PADDLEFORMERS.families:
        try:
            module = importlib.import_module(f"{library.package}.transformers.{model_type}.modeling")
        except ImportError as error:
            raise ConfigError(f"{library.title} cannot load a {model_type} model here: {error}") from None
        name = PADDLEFORMERS.families[model_type].causal_lm
        # The newer class of a Qwen is a pipeline, which needs fleet to be running.
        return getattr(module, f"{name}Deprecated", None) or getattr(module, name)
    if library is PADDLENLP:
        models = importlib.import_module("paddlenlp.transformers")
        for cls in (getattr(models, name) for name in dir(models) if name.endswith("ForCausalLM")):
            if getattr(getattr(cls, "config_class", None), "model_type", None) == model_type:
                return cls
    known = [*PADDLENLP.families, "gpt"] if library is PADDLENLP else PADDLEFORMERS.families
    raise ConfigError(
        f"model_type={model_type!r} cannot be loaded under {library.title}. It may be: {', '.join(known)}."
    )
