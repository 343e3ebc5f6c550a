"""The kinds of row in a library's adapter. Classes are named by their dotted paths."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class SharedInput:
    """A layer whose `forward` gives one tensor to several linears."""

    linears: tuple[tuple[str, ...], ...] = (("q_proj", "k_proj", "v_proj"),)  # their names, in each variant


@dataclass(frozen=True)
class GatedMlp:
    """A layer whose whole `forward` is `down(silu(gate(x)) * up(x))`, unless its activation was changed."""

    linears: tuple[tuple[str, ...], ...]  # for each variant: (gate, up, down) or (gate_up, down)
    activations: tuple[str, ...]  # what `forward` may call: attributes of the layer, or else of its module
    # Attributes of the layer, such as "config.use_bias", and the value that each must have for that to hold.
    needs: Mapping[str, object] = field(default_factory=dict)
    returns_bias: bool = False  # it and its linears return `(output, bias)`


@dataclass(frozen=True)
class Family:
    """A kind of model that can be exported."""

    causal_lm: str  # its class in transformers
    # A block's linears: the name of each fused one, and the names of the linears that it stands for.
    linears: Mapping[str, tuple[str, ...]]
    prefix: str  # starts its tensors' names, where transformers has "model"
    fusing_keys: Mapping[str, str] = field(default_factory=dict)  # the config key that fuses a kind of linear
    scales_rope: bool = True  # False if the library ignores the config's RoPE scaling
    head_is_linear: bool = True  # the head's weight is [hidden, vocabulary], unless it is tied
    head_norms: tuple[str, ...] = ()  # the norms that a block applies to each attention head
    config_keys: tuple[str, ...] = ()  # the keys that transformers reads, beyond the common ones
    defaults: Mapping[str, object] = field(default_factory=dict)  # for keys that a config may leave out
    aliases: Mapping[str, str] = field(default_factory=dict)  # parts of names -> their names in transformers
    experts_key: str = ""  # the config key that gives transformers the number of experts
    router_bias: str = ""  # the name of the router's bias in a block. Such a router stays in float32.
    left_out: str = ""  # tensors whose names contain this are not needed for serving


@dataclass(frozen=True)
class Library:
    """A training library. Each has a Trainer, `TrainingArguments` and a parser in `package.trainer`."""

    package: str
    title: str  # in messages
    extra: str = ""  # the extra of this package that installs it
    # The attention and MLP classes whose linears can be fused.
    parents: Mapping[str, SharedInput | GatedMlp] = field(default_factory=dict)
    silu_layers: tuple[str, ...] = ()  # its own layers that compute exactly Paddle's SiLU
    families: Mapping[str, Family] = field(default_factory=dict)  # by `model_type`
    signatures: tuple[str, ...] = ()  # keys of a model's config that show that this library saved it
    saves_as_torch: bool = False  # its safetensors have Hugging Face's layout, unless they name a format
