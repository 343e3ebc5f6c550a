"""Translates a model's config between transformers and the libraries, which read some keys differently."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries import PADDLEFORMERS, PADDLENLP, saver_of
from paddle_fp4.config.libraries.rows import Library
from paddle_fp4.integrations.reader.architecture import SIZES, Architecture, kind_of

Config = dict[str, Any]

# The keys that mean the same to the libraries and to transformers.
_SHARED_KEYS = (
    *("model_type", *SIZES, "num_key_value_heads", "max_position_embeddings", "rms_norm_eps"),
    *("hidden_act", "initializer_range", "bos_token_id", "eos_token_id", "pad_token_id"),
)
_LIBRARIES_DEFAULTS = {"rope_theta": 10000.0, "rms_norm_eps": 1e-6}
_ERNIE_DEFAULTS = {"rope_theta": 500000.0, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072}
# The defaults of transformers, where they differ from the libraries'.
_TRANSFORMERS_DEFAULTS = {"ernie4_5": _ERNIE_DEFAULTS, "ernie4_5_moe": _ERNIE_DEFAULTS}
# The numbers that each type of rope needs. PaddleFormers' longrope does not match that of transformers.
_ROPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "dynamic": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
}
_LONG_SEQUENCE_KEYS = (
    "long_sequence_strategy_type",
    "long_sequence_strategy_name",
    "long_sequence_init_args",
)
_BIAS_SWITCHES = ("attention_bias", "mlp_bias", "use_bias")


def check(architecture: Architecture) -> None:
    """Refuse config values of the wrong type. `Architecture` has already checked the sizes."""
    config = architecture.config
    theta = _rope(config, _LIBRARIES_DEFAULTS["rope_theta"])["rope_theta"]
    if not _is_positive(theta):
        raise ConfigError(f"{architecture.source} has rope_theta={theta!r}. It must be a number above 0.")
    for key in ("rms_norm_eps", "rope_scaling_factor"):
        architecture.require(key, key not in config or _is_positive(config[key]), "a number above 0")
    top_k_keys = architecture.family.defaults.keys() & {"moe_k", "num_experts_per_tok"}
    for key in ("max_position_embeddings", *top_k_keys):
        holds = key not in config or (type(config[key]) is int and config[key] > 0)
        architecture.require(key, holds, "a size")
    for key in (*_BIAS_SWITCHES, "use_sliding_window"):
        architecture.require(key, config.get(key) in (None, 0, 1), "true or false")
    for key in ("sliding_window", "max_window_layers"):
        architecture.require(key, isinstance(config.get(key), int | None), "a whole number")
    architecture.require("layer_types", isinstance(config.get("layer_types"), list | None), "a list")
    architecture.require("hidden_act", isinstance(config.get("hidden_act", ""), str), "a name, such as silu")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _rope(config: Mapping[str, Any], theta: float) -> Config:
    """The RoPE settings as transformers reads them, from either key. `theta` is the default rope_theta."""
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", config.get("rope_theta", theta))
    return rope


def _older_form(rope: Config) -> Config:
    """The settings as rope_theta and rope_scaling, which transformers 4 and 5 both read."""
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    is_plain = scaling == {"rope_type": "default"}
    return {"rope_theta": rope["rope_theta"]} | ({} if is_plain else {"rope_scaling": scaling})


def for_transformers(architecture: Architecture) -> Config:
    """A config under which transformers computes what the library computes under `architecture.config`."""
    config, family = architecture.config, architecture.family
    keys = {*_SHARED_KEYS, *family.config_keys} - {"rope_parameters"}
    exported = {key: value for key, value in config.items() if key in keys and value is not None}
    exported |= {"architectures": [family.causal_lm], "tie_word_embeddings": architecture.is_tied}
    exported |= {"num_key_value_heads": architecture.kv_heads} | _older_form(_rope_in_library(architecture))
    if architecture.model_type in _TRANSFORMERS_DEFAULTS:
        exported = _LIBRARIES_DEFAULTS | exported
    if architecture.head_size != architecture.hidden // architecture.heads:
        exported["head_dim"] = architecture.head_size
    if architecture.experts:
        exported[family.experts_key] = architecture.experts
    if saver_of(config) is PADDLENLP and architecture.model_type == "llama":
        exported["hidden_act"] = "silu"  # whatever its config says
    return exported


def _rope_in_library(architecture: Architecture) -> Config:
    """The RoPE settings that the library really applies."""
    config, theta = architecture.config, _LIBRARIES_DEFAULTS["rope_theta"]
    if architecture.library is PADDLEFORMERS:
        newer_first = config.get("rope_parameters") or config.get("rope_scaling")
        return _rope({**config, "rope_scaling": newer_first}, theta)
    rope = _rope(config, theta)
    if saver_of(config) is PADDLENLP:  # It also saves the keys that it ignores.
        scaling = config.get("rope_scaling") or {}
        is_read = architecture.family.scales_rope and scaling.get("rope_type") == "llama3"
        rope = dict(scaling) if is_read else {"rope_type": "default"}
        rope["rope_theta"] = config.get("rope_theta", theta)
    is_linear = architecture.family.scales_rope and config.get("rope_scaling_type") == "linear"
    if is_linear and rope["rope_type"] == "default":
        rope |= {"rope_type": "linear", "factor": float(config.get("rope_scaling_factor", 1))}
    return rope


def notes_on(stored: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    """A note on the RoPE settings in `stored` that PaddleNLP ignored. `config` has those that it applied."""
    applied = _rope(config, _LIBRARIES_DEFAULTS["rope_theta"])
    ignored = [
        f"{key}={value}"
        for key, value in _rope(stored, applied["rope_theta"]).items()
        if value != "default" and applied.get(key, value) != value
    ]
    if not ignored or saver_of(stored) is not PADDLENLP:
        return []
    settings = ", ".join(ignored)
    return [
        f"PaddleNLP saved this model, and ran it without its rope's {settings}. They are ignored here too."
    ]


def only_in_paddlenlp(architecture: Architecture) -> Config:
    """The settings that PaddleNLP applies and transformers has no key for, such as ALiBi."""
    config = architecture.config
    keys = ["alibi"] if config.get("alibi") else []
    if config.get("use_long_sequence_strategies"):
        keys += ["use_long_sequence_strategies", *_LONG_SEQUENCE_KEYS]
    is_scaled = architecture.family.scales_rope and config.get("rope_scaling_type") not in (None, "linear")
    if is_scaled and _rope_in_library(architecture)["rope_type"] == "default":
        keys += ["rope_scaling_type", "rope_scaling_factor"]
    return {key: config[key] for key in keys if key in config}


def has_bias(config: Mapping[str, Any], layer: str) -> bool:
    """Whether transformers gives that linear a bias."""
    model_type, is_attention = config["model_type"], ".self_attn." in layer
    if model_type == "qwen2":
        return is_attention and kind_of(layer) != "o_proj"
    if model_type.startswith("ernie"):
        return bool(config.get("use_bias"))
    if is_attention:
        return bool(config.get("attention_bias"))
    return model_type == "llama" and bool(config.get("mlp_bias"))


def for_library(config: Mapping[str, Any], architecture: Architecture, library: Library) -> Config:
    """A config under which `library` computes what transformers does under `config`. Raises if it can't."""
    model_type = architecture.model_type
    if model_type not in library.families:
        raise ConfigError(f"{library.title} has no {model_type}. It has {', '.join(library.families)}.")
    family = library.families[model_type]
    defaults = _LIBRARIES_DEFAULTS | _TRANSFORMERS_DEFAULTS.get(model_type, {})
    config = {**defaults, **family.defaults, **config}
    keys = {*_SHARED_KEYS, *family.config_keys, "attention_dropout", "auto_map"} - {"rope_parameters"}
    result = {key: value for key, value in config.items() if key in keys}
    result |= {"num_key_value_heads": architecture.kv_heads, "tie_word_embeddings": architecture.is_tied}
    rope = _checked_rope(config, architecture)
    if model_type == "llama":
        size = architecture.hidden // architecture.heads
        architecture.require(
            "head_dim", architecture.head_size == size, f"{size} for a Llama in either library"
        )
    if library is PADDLENLP:
        _check_paddlenlp_supports(config, architecture)
        return result | _rope_for_paddlenlp(rope, architecture)
    result |= {"head_dim": architecture.head_size, "rope_theta": rope["rope_theta"], "rope_parameters": rope}
    if architecture.experts:
        result |= {family.experts_key: architecture.experts, "num_nextn_predict_layers": 0}
    if model_type == "qwen3_moe" and config.get("use_sliding_window"):  # In transformers, all blocks then.
        result["layer_types"] = ["sliding_attention"] * config["num_hidden_layers"]
    return result


def _checked_rope(config: Mapping[str, Any], architecture: Architecture) -> Config:
    rope = _rope(config, config["rope_theta"])
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    prefix, kind = f"{architecture.source} has {name} with", rope["rope_type"]
    if nested := [key for key, value in rope.items() if isinstance(value, dict)]:
        raise ConfigError(f"{prefix} settings for {nested[0]}. The libraries take one rope for all blocks.")
    if not isinstance(kind, str) or kind not in _ROPES:
        raise ConfigError(f"{prefix} rope_type={kind!r}. It may be: {', '.join(_ROPES)}.")
    if (share := rope.get("partial_rotary_factor", config.get("partial_rotary_factor"))) not in (None, 1):
        raise ConfigError(
            f"{architecture.source} has partial_rotary_factor={share!r}, and the libraries take only 1."
        )
    original = "original_max_position_embeddings"
    if original in _ROPES[kind]:
        rope[original] = config.get(original) or rope.get(original) or config.get("max_position_embeddings")
    for key in _ROPES[kind]:
        if not _is_positive(rope.get(key)):
            raise ConfigError(f"{prefix} {key}={rope.get(key)!r}. It must be a number above 0.")
    return rope


def _not_in_paddlenlp(architecture: Architecture, setting: str) -> ConfigError:
    return ConfigError(
        f"{architecture.source} has {setting}, which PaddleNLP's {architecture.model_type} would ignore. "
        'Use this model where PaddleFormers is installed, with pip install ".[formers]".'
    )


def _check_paddlenlp_supports(config: Mapping[str, Any], architecture: Architecture) -> None:
    if architecture.head_size != architecture.hidden // architecture.heads:
        raise _not_in_paddlenlp(architecture, f"head_dim={architecture.head_size}")
    if architecture.model_type == "llama":
        for key in ("attention_bias", "mlp_bias"):
            if config.get(key):
                raise _not_in_paddlenlp(architecture, f"{key}=true")
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise _not_in_paddlenlp(architecture, f"hidden_act={config['hidden_act']!r}")
    elif config.get("use_sliding_window") and (window := config.get("sliding_window", 4096)):
        is_used = config["num_hidden_layers"] > config.get("max_window_layers", 28)
        if config.get("layer_types"):
            is_used = "sliding_attention" in config["layer_types"]
        if is_used and window < config.get("max_position_embeddings", math.inf):
            raise _not_in_paddlenlp(architecture, f"use_sliding_window with sliding_window={window}")


def _rope_for_paddlenlp(rope: Config, architecture: Architecture) -> Config:
    kind, is_llama = rope["rope_type"], architecture.model_type == "llama"
    theta = {"rope_theta": rope["rope_theta"]}
    if kind == "default":
        return theta
    if is_llama and kind == "linear":
        return theta | {"rope_scaling_type": "linear", "rope_scaling_factor": rope["factor"]}
    if is_llama and kind == "llama3":
        return _older_form(rope)
    raise _not_in_paddlenlp(architecture, f"rope_type={kind!r}")
