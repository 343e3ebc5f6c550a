"""Builds a whole PaddleFormers model in float32 from any save that `export` reads."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import numpy as np
from paddleformers.peft import LoRAConfig, LoRAModel

from paddle_fp4.cli.tasks import corpus
from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.exporting import trained
from paddle_fp4.exporting.architecture import HEAD, ROUTER, Linear
from paddle_fp4.exporting.tensors import LORA_ROLES
from paddle_fp4.integrations.libraries import PADDLEFORMERS

# The kernels that every device has.
_PLAIN = {"_attn_implementation": "eager", "fuse_rms_norm": False, "use_cache": False, "dtype": "float32"}
_PLAIN["fd_fallback"] = False  # experts in a list, as `export` reads them


def longest_sequence(folder: str) -> int:
    config = files.read_config(Path(folder, "config.json"))
    return int(_model_class(str(config.get("model_type"))).config_class(**config).max_position_embeddings)


def load_encoder(folder: str) -> corpus.Encode:
    if encode := corpus.read_encoder(folder):
        return encode
    if not Path(folder, "tokenizer_config.json").is_file():
        raise ConfigError(f"{folder} has no tokenizer: expected tokenizer.json or tokenizer_config.json")
    from paddleformers.transformers import AutoTokenizer

    slow = AutoTokenizer.from_pretrained(folder)
    return lambda text: slow(text, add_special_tokens=False)["input_ids"]


def load_whole(folder: str, base: str | None, length: int, _: Path) -> Any:
    source = trained.from_folder(folder, base, PADDLEFORMERS)
    cls = _model_class(source.architecture.model_type)
    config = cls.config_class(**{key: v for key, v in source.config.items() if key != "torch_dtype"} | _PLAIN)
    corpus.check_length(length, config.max_position_embeddings)
    model = cls(config)
    if source.lora:
        adapted = [name for name in source.linears if f"{name}.lora_A" in source.tensors]
        keys = {key: source.lora[key] for key in ("r", "lora_alpha", "rslora") if key in source.lora}
        model = LoRAModel(model, LoRAConfig(target_modules=adapted, dtype="float32", **keys)).model
    linears = source.architecture.linears(set()) | source.architecture.linears(source.architecture.fusable)
    for name, parameter in model.state_dict().items():
        array = _as_held(source, linears, name, tuple(parameter.shape))
        parameter.set_value(np.ascontiguousarray(array, np.float32))
    return model


def _as_held(
    source: trained.Trained, linears: dict[str, Linear], name: str, shape: tuple[int, ...]
) -> np.ndarray:
    layer, _, role = name.rpartition(".")
    if name == HEAD and source.architecture.is_tied:
        name = source.architecture.embedding
    if layer.endswith(f".{ROUTER}"):
        return source.tensor(name, shape[::-1]).T
    if layer not in linears:
        return source.tensor(name, shape)
    return source.tensor(name, shape[::-1]).T if role in LORA_ROLES else source.joined(linears[layer], role).T


def _model_class(model_type: str) -> Any:
    if model_type not in PADDLEFORMERS.families:
        raise ConfigError(f"model_type={model_type!r} is not one of {', '.join(PADDLEFORMERS.families)}")
    try:
        module = importlib.import_module(f"paddleformers.transformers.{model_type}.modeling")
    except ImportError as error:
        raise ConfigError(f"PaddleFormers cannot load a {model_type} model here: {error}") from None
    name = PADDLEFORMERS.families[model_type].causal_lm
    # The newer class of a Qwen is a pipeline, which needs fleet to be running.
    return getattr(module, f"{name}Deprecated", None) or getattr(module, name)
