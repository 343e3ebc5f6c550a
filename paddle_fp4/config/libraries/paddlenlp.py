"""PaddleNLP 3.0."""

from paddle_fp4.config.libraries.rows import Family, GatedMlp, Library, SharedInput

_MODELS = "paddlenlp.transformers"
_MLP = (("gate_up_fused_proj", "down_proj"), ("gate_proj", "up_proj", "down_proj"))
_BLOCK = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj": ("self_attn.o_proj",),
    "mlp.gate_up_fused_proj": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down_proj": ("mlp.down_proj",),
}
FUSING_KEYS = {"qkv_proj": "fuse_attention_qkv", "gate_up_fused_proj": "fuse_attention_ffn"}

PADDLENLP = Library(
    "paddlenlp",
    title="PaddleNLP",
    extra="nlp",
    parents={
        f"{_MODELS}.llama.modeling.LlamaAttention": SharedInput(),
        f"{_MODELS}.llama.modeling.LlamaMLP": GatedMlp(_MLP, ("swiglu",)),
        f"{_MODELS}.qwen2.modeling.Qwen2Attention": SharedInput(),
        f"{_MODELS}.qwen2.modeling.Qwen2MLP": GatedMlp(_MLP, ("act_fn",)),
        f"{_MODELS}.qwen2_moe.modeling.Qwen2MoeAttention": SharedInput(),
        f"{_MODELS}.qwen2_moe.modeling.Qwen2MoeMLP": GatedMlp(_MLP, ("act_fn",)),
        f"{_MODELS}.mixtral.modeling.MixtralAttention": SharedInput(),
        f"{_MODELS}.mixtral.modeling.MixtralMLP": GatedMlp((("w1", "w3", "w2"),), ("act_fn",)),
        f"{_MODELS}.deepseek_v2.modeling.DeepseekV2MLP": GatedMlp(_MLP, ("act_fn",)),
    },
    silu_layers=(f"{_MODELS}.activations.SiLUActivation",),
    families={
        "llama": Family("LlamaForCausalLM", _BLOCK, "llama", FUSING_KEYS),
        "qwen2": Family("Qwen2ForCausalLM", _BLOCK, "qwen2", FUSING_KEYS, scales_rope=False),
    },
    signatures=("paddlenlp_version",),
)
