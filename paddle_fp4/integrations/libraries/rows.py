"""The kinds of row in a library's adapter. Classes are named by their dotted paths."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class SharedInput:
    """A layer whose `forward` gives one tensor to several linears."""

    linears: tuple[tuple[str, ...], ...] = (("q_proj", "k_proj", "v_proj"),)  # each arrangement that it has


@dataclass(frozen=True)
class GatedMlp:
    """A layer whose whole `forward` is `down(silu(gate(x)) * up(x))`, while its activations are stock."""

    linears: tuple[tuple[str, ...], ...]  # each arrangement: gate, up and down, or both in one and down
    activations: tuple[str, ...]  # what `forward` may call: attributes of the layer, or else of its module
    # Attributes of the layer, such as "config.use_bias", and the value with which `forward` is no more.
    needs: Mapping[str, object] = field(default_factory=dict)
    returns_bias: bool = False  # it and its linears return `(output, bias)`


@dataclass(frozen=True)
class Family:
    """A kind of model that can be exported."""

    causal_lm: str  # its class in transformers
    # A block's linears, by their name when fused. Those of one entry read the same input.
    linears: Mapping[str, tuple[str, ...]]
    prefix: str  # of its tensors' names, where transformers has "model"
    fusing_keys: Mapping[str, str] = field(default_factory=dict)  # the config key that fuses a kind of linear
    scales_rope: bool = True  # or the library ignores what the config says of that
    head_is_linear: bool = True  # held as [hidden, vocabulary], unless it is tied
    head_norms: tuple[str, ...] = ()  # a block's norms of one attention head
    config_keys: tuple[str, ...] = ()  # that transformers reads too, beyond those of every family
    defaults: Mapping[str, object] = field(default_factory=dict)  # for keys that a config may leave out
    aliases: Mapping[str, str] = field(default_factory=dict)  # parts of names, and what transformers has
    experts_key: str = ""  # in a mixture of experts, the key of their number that transformers reads
    router_bias: str = ""  # its name in a block. Such a router stays in float32.
    left_out: str = ""  # marks the names of tensors that serving does without


@dataclass(frozen=True)
class Library:
    package: str
    title: str  # in messages
    extra: str = ""  # the extra of this package that installs it
    has_trainer: bool = True  # with `PdArgumentParser` and `TrainingArguments`, under `package.trainer`
    # Linears and stacked experts with a `forward` of their own, and our class that takes its place.
    linears: Mapping[str, str] = field(default_factory=dict)
    parents: Mapping[str, SharedInput | GatedMlp] = field(default_factory=dict)
    silu_layers: tuple[str, ...] = ()  # its own layers that are no more than Paddle's SiLU
    families: Mapping[str, Family] = field(default_factory=dict)  # by `model_type`
    signatures: tuple[str, ...] = ()  # keys of a model's config that show that this library saved it
    saves_as_torch: bool = False  # its safetensors have Hugging Face's layout, unless they name a format
    recompute: tuple[str, ...] = ()  # modules with a copy of Paddle's `_recompute_without_reentrant`
    recompute_on_hook: tuple[str, ...] = ()  # modules with a `RecomputeWithoutOutput`
