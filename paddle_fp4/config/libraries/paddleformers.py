"""PaddleFormers 1.2. Its Llama and ERNIE have Paddle's and fleet's linears, and its Qwen PaddleFleet's."""

from functools import partial
from typing import Any

from paddle_fp4.config.libraries.rows import Family, GatedMlp, Library, SharedInput

_MODELS = "paddleformers.transformers"
_MLP = (("up_gate_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("gate_proj", "up_proj", "down_proj"))
_BLOCK = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj": ("self_attn.o_proj",),
    "mlp.up_gate_proj": ("mlp.gate_proj", "mlp.up_proj"),  # gate first, whatever the name says
    "mlp.down_proj": ("mlp.down_proj",),
}
_KEYS = ("head_dim", "rope_parameters")
_WINDOW = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types")
_FLEET_NAMES = {"embedding.embed_tokens": "embed_tokens", "model.lm_head": "lm_head"}
_QWEN3: dict[str, Any] = {
    "head_norms": ("self_attn.q_norm", "self_attn.k_norm"),
    "aliases": _FLEET_NAMES | {"q_layernorm": "q_norm", "k_layernorm": "k_norm"},
}
# The keys of a mixture, and their defaults.
_QWEN3_MOE: dict[str, Any] = {"moe_intermediate_size": 768, "num_experts_per_tok": 8, "norm_topk_prob": False}
_QWEN3_MOE |= {"decoder_sparse_step": 1, "mlp_only_layers": None}
_ERNIE_MOE = {"moe_intermediate_size": 1536, "moe_k": 6, "moe_num_shared_experts": 2, "moe_norm_min": 1e-12}
_ERNIE_MOE |= {"moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1}
_family = partial(Family, linears=_BLOCK, prefix="model", head_is_linear=False)

PADDLEFORMERS = Library(
    "paddleformers",
    title="PaddleFormers",
    extra="formers",
    parents={
        "paddleformers.nn.mlp.MLP": GatedMlp(_MLP, ("act_fn", "fused_swiglu")),
        f"{_MODELS}.ernie4_5_moe.modeling.Ernie4_5_MoeMLP": GatedMlp(
            _MLP, ("act_fn", "fused_swiglu"), needs={"moe_dropout_prob": 0}
        ),
        f"{_MODELS}.llama.modeling.LLamaAttention": SharedInput(),
        f"{_MODELS}.ernie4_5.modeling.Ernie4_5Attention": SharedInput(),
        f"{_MODELS}.qwen2.modeling.Qwen2Attention": SharedInput(),
        f"{_MODELS}.qwen3.modeling.Qwen3Attention": SharedInput(),
    },
    families={
        "llama": _family("LlamaForCausalLM", config_keys=(*_KEYS, "attention_bias", "mlp_bias")),
        "ernie4_5": _family(
            "Ernie4_5ForCausalLM",
            config_keys=(*_KEYS, "use_bias"),
            defaults={"head_dim": 128, "tie_word_embeddings": True},
        ),
        "qwen2": _family("Qwen2ForCausalLM", config_keys=(*_KEYS, *_WINDOW), aliases=_FLEET_NAMES),
        "qwen3": _family(
            "Qwen3ForCausalLM",
            config_keys=(*_KEYS, *_WINDOW, "attention_bias"),
            defaults={"head_dim": 128},
            **_QWEN3,
        ),
        "qwen3_moe": _family(
            "Qwen3MoeForCausalLM",
            config_keys=(*_KEYS, *_WINDOW[:2], "attention_bias", *_QWEN3_MOE),
            defaults=_QWEN3_MOE,
            experts_key="num_experts",
            **_QWEN3,
        ),
        "ernie4_5_moe": _family(
            "Ernie4_5_MoeForCausalLM",
            config_keys=(*_KEYS, "use_bias", *_ERNIE_MOE),
            defaults=_ERNIE_MOE | {"tie_word_embeddings": True},
            experts_key="moe_num_experts",
            router_bias="mlp.moe_statics.e_score_correction_bias",
            left_out=".mtp_",  # multi-token prediction
        ),
    },
    signatures=("paddleformers_version", "paddlefleet_version"),  # PaddleFleet holds a copy of it.
    saves_as_torch=True,
)
