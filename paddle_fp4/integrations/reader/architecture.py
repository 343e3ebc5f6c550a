"""The tensors that a model's config calls for: their names, their shapes, and how they fuse and shard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries import LIBRARIES, library_of
from paddle_fp4.config.libraries.rows import Library

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_OPTIONAL_SIZES = ("num_key_value_heads", "head_dim")
HEAD = "lm_head.weight"
ROUTER = "mlp.gate"
_EXPERT_COUNTS = ("moe_num_experts", "n_routed_experts", "num_local_experts", "num_experts")
_MOE_MINIMUMS = {
    "moe_intermediate_size": 1,
    "decoder_sparse_step": 1,
    "moe_layer_interval": 1,
    "moe_num_shared_experts": 0,
    "moe_layer_start_index": 0,
    "moe_layer_end_index": -1,
}


def kind_of(layer: str) -> str:
    """The last part of a layer's name, such as `q_proj`."""
    return layer.rpartition(".")[2]


def fusing_kind(layer: str) -> str:
    """As `kind_of`, but with experts kept apart: they may be fused where a block's other MLPs are not."""
    return f"experts.{kind_of(layer)}" if ".experts." in layer else kind_of(layer)


@dataclass(frozen=True)
class StoredLinear:
    """A linear layer as training held it, perhaps fused. Its weight is taken as [out, in]."""

    name: str
    parts: Mapping[str, np.ndarray]  # Hugging Face's layers in it, and which rows each of them has
    inputs: int

    @property
    def outputs(self) -> int:
        return sum(map(len, self.parts.values()))

    @property
    def is_row_parallel(self) -> bool:
        return kind_of(self.name) in ("o_proj", "down_proj")

    def rows_by_rank(self, ranks: int) -> np.ndarray:
        """A column-parallel layer's row indices, [ranks, rows]. Each rank has part of gate, then of up."""
        halves = 2 if len(self.parts) == 2 else 1
        return np.arange(self.outputs).reshape(halves, ranks, -1).swapaxes(0, 1).reshape(ranks, -1)


class Architecture:
    """A model's config, checked, with the tensors that it calls for under one library's names."""

    def __init__(
        self, config: Mapping[str, Any], source: object = "the model's config", library: Library | None = None
    ) -> None:
        """`source` names the config in errors. With no `library`, it is worked out from the config."""
        self.library = library or library_of(config)
        self.model_type = str(config.get("model_type"))
        if self.model_type not in self.library.families:
            known = ", ".join(sorted({name for each in LIBRARIES for name in each.families}))
            raise ConfigError(f"model_type={self.model_type!r} cannot be exported. It may be: {known}.")
        self.family = self.library.families[self.model_type]
        self.config = config = {**self.family.defaults, **config}
        self.source = source

        given_sizes = [key for key in _OPTIONAL_SIZES if config.get(key) is not None]
        for key in (*SIZES, *given_sizes):
            self.require(key, type(config.get(key)) is int and config[key] > 0, "a size")
        for key in ("rope_scaling", "rope_parameters", "quantization_config"):
            self.require(key, isinstance(config.get(key), dict | None), "keys and values")
        tie = config.get("tie_word_embeddings")
        self.require("tie_word_embeddings", tie in (None, 0, 1), "true or false")

        self.hidden = config["hidden_size"]
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_size = config.get("head_dim") or self.hidden // self.heads
        self.require("num_key_value_heads", self.heads % self.kv_heads == 0, f"a divisor of {self.heads}")
        self.require("num_attention_heads", self.head_size > 0, "at most hidden_size")
        self.is_tied = bool(tie)
        self.prefix = self.family.prefix
        self.embedding = f"{self.prefix}.embed_tokens.weight"
        self.experts = self._count_experts() if self.family.experts_key else 0
        # The kinds of layer that the library may hold fused, such as qkv_proj.
        self.fusable = {kind_of(fused) for fused, parts in self.family.linears.items() if len(parts) > 1}
        if self.experts:
            self.fusable.add("experts.up_gate_proj")

    def _count_experts(self) -> int:
        """The number of routed experts in a block. It also checks the other MoE keys."""
        config = self.config
        given = (key for key in _EXPERT_COUNTS if config.get(key) is not None)
        count_key = next(given, self.family.experts_key)
        minimums = {count_key: 1} | {
            key: n for key, n in _MOE_MINIMUMS.items() if key in self.family.defaults
        }
        for key, minimum in minimums.items():
            holds = type(config.get(key)) is int and config[key] >= minimum
            self.require(key, holds, f"a whole number from {minimum}")
        self.require("mlp_only_layers", isinstance(config.get("mlp_only_layers"), list | None), "a list")
        return config[count_key]

    def _is_sparse(self, index: int) -> bool:
        """Whether that block has experts."""
        # A family reads only the keys that it has defaults for.
        keys = {key: self.config[key] for key in self.family.defaults}
        interval = keys.get("decoder_sparse_step", keys.get("moe_layer_interval", 1))
        if not self.experts or (index + 1) % interval or index in (keys.get("mlp_only_layers") or ()):
            return False
        first, last = keys.get("moe_layer_start_index", 0), keys.get("moe_layer_end_index", -1)
        return index >= first and (last == -1 or index <= last)

    def _mlps(self, index: int) -> dict[str, int]:
        """The names of a block's MLPs, and their widths."""
        if not self._is_sparse(index):
            return {"mlp": self.config["intermediate_size"]}
        width = self.config["moe_intermediate_size"]
        mlps = {f"mlp.experts.{expert}": width for expert in range(self.experts)}
        if "moe_num_shared_experts" in self.family.defaults and self.config["moe_num_shared_experts"]:
            mlps["mlp.shared_experts"] = self.config["moe_num_shared_experts"] * width
        return mlps

    def require(self, key: str, holds: bool, rule: str) -> None:
        """Raise an error that names the config's `key` and the `rule`, unless the rule `holds`."""
        if not holds:
            raise ConfigError(f"{self.source} has {key}={self.config.get(key)!r}. It must be {rule}.")

    def check_extent(self, tensors: int, size: int) -> None:
        """Refuse early a config that is far too large for that many tensors and bytes."""
        blocks = self.config["num_hidden_layers"]
        inner = self.config["moe_intermediate_size"] if self.experts else self.config["intermediate_size"]
        shapes = [
            self._shape(kind_of(part), inner) for parts in self.family.linears.values() for part in parts
        ]
        block_weights = sum(outputs * inputs for outputs, inputs in shapes)
        # A lower bound, since only one block need have experts.
        weights = blocks * block_weights + self.experts * self.hidden * inner
        if blocks > tensors or weights > 8 * size:
            raise ConfigError(
                f"{self.source} describes {weights:,} weights in num_hidden_layers={blocks} blocks, and the "
                f"files hold only {tensors:,} tensors in {size:,} bytes. Is it this model's config?"
            )

    def _blocks(self) -> list[str]:
        return [f"{self.prefix}.layers.{index}" for index in range(self.config["num_hidden_layers"])]

    def linear_groups(self, fused: set[str]) -> Iterator[list[StoredLinear]]:
        """Every linear, grouped with those that read the same input. `fused` is a subset of `fusable`."""
        for index, block in enumerate(self._blocks()):
            for fused_name, parts in self.family.linears.items():
                parent, _, kind = fused_name.rpartition(".")
                widths = self._mlps(index) if parent == "mlp" else {parent: 0}
                for module, inner in widths.items():
                    shapes = {f"{block}.{module}.{kind_of(p)}": self._shape(kind_of(p), inner) for p in parts}
                    yield self._group(f"{block}.{module}.{kind}", shapes, fused)

    def _group(
        self, fused_name: str, shapes: Mapping[str, tuple[int, int]], fused: set[str]
    ) -> list[StoredLinear]:
        """One fused linear, or one linear for each of the [out, in] `shapes`."""
        if fusing_kind(fused_name) not in fused:
            return [
                StoredLinear(name, {name: np.arange(outputs)}, inputs)
                for name, (outputs, inputs) in shapes.items()
            ]
        rows = self._fused_rows(kind_of(fused_name), [outputs for outputs, _ in shapes.values()])
        return [StoredLinear(fused_name, dict(zip(shapes, rows, strict=True)), self.hidden)]

    def linears(self, fused: set[str]) -> dict[str, StoredLinear]:
        return {linear.name: linear for group in self.linear_groups(fused) for linear in group}

    def _shape(self, kind: str, inner: int) -> tuple[int, int]:
        """The [out, in] shape of that kind of linear. `inner` is the width of its MLP."""
        query, key = self.heads * self.head_size, self.kv_heads * self.head_size
        outputs = {"q_proj": query, "k_proj": key, "v_proj": key, "gate_proj": inner, "up_proj": inner}
        inputs = {"o_proj": query, "down_proj": inner}
        return outputs.get(kind, self.hidden), inputs.get(kind, self.hidden)

    def _fused_rows(self, kind: str, sizes: list[int]) -> list[np.ndarray]:
        """Each part's rows in a fused weight. A key-value head follows its queries, and up follows gate."""
        groups = self.kv_heads if kind == "qkv_proj" else 1
        rows = np.arange(sum(sizes)).reshape(groups, -1)
        return [part.ravel() for part in np.split(rows, np.cumsum(sizes)[:-1] // groups, axis=1)]

    def ranks_of(self, linear: StoredLinear, degree: int) -> int:
        """How many shards the layer has. PaddleNLP does not shard k and v if their heads don't divide."""
        return 1 if kind_of(linear.name) in ("k_proj", "v_proj") and self.kv_heads % degree else degree

    def other_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the embedding, the head, the norms and the routers: all but the blocks' linears."""
        tables = [f"{self.prefix}.embed_tokens", *([] if self.is_tied else ["lm_head"])]
        norms = [f"{self.prefix}.norm"]
        norms += [f"{b}.{norm}_layernorm" for b in self._blocks() for norm in ("input", "post_attention")]
        shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (self.hidden,) for name in norms}
        for index, block in enumerate(self._blocks()):
            shapes |= {f"{block}.{norm}.weight": (self.head_size,) for norm in self.family.head_norms}
            if self._is_sparse(index):
                shapes[f"{block}.{ROUTER}.weight"] = (self.experts, self.hidden)
                if self.family.router_bias:
                    shapes[f"{block}.{self.family.router_bias}"] = (1, self.experts)
        return shapes | {f"{name}.weight": (self.config["vocab_size"], self.hidden) for name in tables}

    def keeps_dtype(self, tensor: str) -> bool:
        """transformers runs a router that has a bias in float32, whatever the model's dtype."""
        bias = self.family.router_bias
        return bool(bias) and tensor.endswith((bias, f".{ROUTER}.weight"))

    def is_left_out(self, name: str) -> bool:
        """Whether serving does without this tensor, as it does those for multi-token prediction."""
        return bool(self.family.left_out) and self.family.left_out in name

    def canonical_name(self, name: str) -> str:
        """A stored tensor's name as the reader keeps it: with the family's prefix, and aliases replaced."""
        for alias, canonical in self.family.aliases.items():
            name = name.replace(alias, canonical)
        return f"{self.prefix}.{name.removeprefix('model.')}" if name.startswith("model.") else name

    def exported_name(self, name: str) -> str:
        """The name that transformers uses."""
        return name.replace(f"{self.prefix}.", "model.", 1)
