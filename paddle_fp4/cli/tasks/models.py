"""Makes or loads the PaddleNLP model that `train` trains."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddlenlp import transformers

from paddle_fp4.cli.tasks.corpus import IGNORED, check_length
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries import PADDLENLP
from paddle_fp4.integrations import patches
from paddle_fp4.integrations.reader import building
from paddle_fp4.integrations.reader.tokenizer import BYTE_VOCABULARY

_CLASS_PREFIXES = {"llama": "Llama", "qwen2": "Qwen2", "gpt": "GPT"}


@dataclass
class ModelArguments:
    model_name_or_path: str = ""
    # The size of a new model. A row-parallel shard is 128 wide on 2 ranks: clip=0.99 needs 100 to clamp.
    model_type: str = "llama"
    hidden_size: int = 256
    intermediate_size: int = 768
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    fuse_attention_qkv: bool = False
    fuse_attention_ffn: bool = False
    use_flash_attention: bool = False
    lora: bool = False
    lora_rank: int = 8


def _model_class(model_type: str, suffix: str) -> Any:
    if model_type.lower() not in _CLASS_PREFIXES:
        raise ConfigError(f"model_type={model_type!r} is not one of {', '.join(_CLASS_PREFIXES)}")
    return getattr(transformers, _CLASS_PREFIXES[model_type.lower()] + suffix)


def save_new_model(folder: Path, arguments: ModelArguments, length: int, seed: int) -> None:
    """Save a new byte-level model, unsharded, so that it loads with the same weights at any degree."""
    if arguments.hidden_size % (2 * arguments.num_attention_heads):
        raise ConfigError(
            f"hidden_size={arguments.hidden_size} must be an even multiple of "
            f"num_attention_heads={arguments.num_attention_heads}"
        )
    config = _model_class(arguments.model_type, "Config")(
        vocab_size=BYTE_VOCABULARY,
        hidden_size=arguments.hidden_size,
        intermediate_size=arguments.intermediate_size,
        num_hidden_layers=arguments.num_hidden_layers,
        num_attention_heads=arguments.num_attention_heads,
        num_key_value_heads=arguments.num_attention_heads,
        max_position_embeddings=length,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        bos_token_id=0,
        eos_token_id=0,
    )
    paddle.seed(seed)
    # Optimizer state is saved by parameter name, so this model must not use up names on the first rank.
    with paddle.utils.unique_name.guard():
        model = _model_class(arguments.model_type, "ForCausalLM")(config)
    _save_tied_head_once(model).save_pretrained(str(folder))


def _save_tied_head_once(model: Any) -> Any:
    """GPT's head is its embedding, and PaddleNLP neither splits nor merges it under that second name."""
    if isinstance(model, transformers.GPTForCausalLM):
        model._keys_to_ignore_on_save = ["lm_head.weight"]
    return model


def load_model(folder: str, length: int, dtype: str = "float32", **overrides: Any) -> Any:
    """Load the model in `folder`, with `overrides` in its config, which also say how it is sharded."""
    patches.stop_download_counter()
    builder = building.read(folder, None, PADDLENLP)
    if builder.served:
        raise ConfigError(
            f"{folder} is an export, which has lost the weights that training needs. "
            "Give the model or the run that it was made from."
        )
    for note in builder.notes:
        logging.getLogger("paddle_fp4").warning(note)
    config = builder.config
    check_length(length, config.max_position_embeddings)
    degree = overrides.get("tensor_parallel_degree", 1)
    for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        if (getattr(config, key, None) or degree) % degree:
            raise ConfigError(
                f"the model's {key}={getattr(config, key)} does not split over {degree} ranks. "
                "Change --nproc, or pass --tensor_parallel_degree 1 for data parallelism."
            )
    settings = {"seq_length": length, "dtype": dtype, "ignore_index": IGNORED, **overrides}
    for key, value in settings.items():
        setattr(config, key, value)
    suffix = "ForCausalLMPipe" if overrides.get("pipeline_parallel_degree", 1) > 1 else "ForCausalLM"
    model = builder.build(_model_class(config.model_type, suffix))
    for layer in model.sublayers():
        if type(layer).__name__.endswith("EmbeddingPipe") and not config.use_flash_attention:
            layer.register_forward_post_hook(_drop_flash_mask)
    return _save_tied_head_once(model)


def _drop_flash_mask(layer: Any, inputs: Any, outputs: Any) -> Any:
    """On an NPU a pipeline makes a causal mask that only flash attention can read."""
    if not isinstance(outputs, tuple):
        return outputs
    hidden_states, mask, *_ = outputs
    return hidden_states if mask.dtype == paddle.bool else outputs


def add_lora(model: Any, rank: int, seed: int, base: str) -> Any:
    from paddlenlp.peft import LoRAConfig, LoRAModel

    config = LoRAConfig(
        target_modules=[r".*_proj$", r".*linear[12]$"],
        r=rank,
        lora_alpha=2 * rank,
        tensor_parallel_degree=model.config.tensor_parallel_degree,
        dtype=model.config.dtype,
        base_model_name_or_path=base,
    )
    adapted = LoRAModel(model, config)
    # PaddleNLP initializes each shard by itself. Drawing the full matrix gives the same values at any degree.
    for name, parameter in model.state_dict().items():
        if name.endswith("lora_A"):
            generator = np.random.default_rng([seed, *name.encode()])
            shards = model.config.tensor_parallel_degree if parameter.is_distributed else 1
            rows = parameter.shape[0] * shards
            full = generator.uniform(-1, 1, (rows, rank)) / np.sqrt(rows)
            shard = np.split(full, shards)[model.config.tensor_parallel_rank % shards]
            parameter.set_value(paddle.to_tensor(shard).astype(parameter.dtype))
    return adapted
