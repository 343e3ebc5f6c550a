"""A PaddleFormers training script that knows nothing of FP4."""

import numpy as np
from paddleformers.trainer import PdArgumentParser, Trainer, TrainingArguments, set_seed
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

(args,) = PdArgumentParser((TrainingArguments,)).parse_yaml_file_and_cmd_lines()
set_seed(args.seed)
config = LlamaConfig(
    vocab_size=32,
    hidden_size=256,
    intermediate_size=256,
    num_hidden_layers=1,
    num_attention_heads=4,
    fuse_rms_norm=False,
    _attn_implementation="eager",
    tensor_model_parallel_size=args.tensor_model_parallel_size,
    tensor_parallel_rank=args.tensor_parallel_rank,
)
tokens = np.arange(17)
samples = [{"input_ids": tokens[:-1], "labels": tokens[1:]}] * 64
Trainer(LlamaForCausalLM(config), args=args, train_dataset=samples).train()
