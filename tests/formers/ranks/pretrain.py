"""A stock PaddleFormers script on a small Llama. It writes what `harness.device.training.Run` holds."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import ml_dtypes
import numpy as np
import paddle
from paddleformers.trainer import PdArgumentParser, Trainer, TrainerCallback, TrainingArguments, set_seed
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

LENGTH = 32


@dataclass
class ScriptArguments:
    results: str


class Losses(TrainerCallback):
    def __init__(self):
        self.values = []

    def on_log(self, *_, logs, **__):
        self.values += [logs["loss"]] if "loss" in logs else []


def weights(model):
    arrays = {name: weight.numpy() for name, weight in model.named_parameters()}
    return {
        name: (values.view(ml_dtypes.bfloat16) if values.dtype == np.uint16 else values).astype("float32")
        for name, values in arrays.items()
    }


own, args = PdArgumentParser((ScriptArguments, TrainingArguments)).parse_args_into_dataclasses()
set_seed(args.seed)
dtype = "bfloat16" if args.fp16_opt_level == "O2" else "float32"
# Sharding pads a matrix of 131 x 128, and cuts one in the middle of a row.
sizes = {"vocab_size": 131, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}
config = LlamaConfig(**sizes, num_attention_heads=4, dtype=dtype, fuse_rms_norm=False, use_cache=False)
config._attn_implementation = "eager"
model = LlamaForCausalLM.from_config(config, dtype=dtype)
first = weights(model)
tokens = np.frombuffer("".join(topics.values()).encode("ascii", "ignore"), "uint8").astype("int64")
windows = tokens[: 256 * (LENGTH + 1)].reshape(256, -1)
data, losses = [{"input_ids": window[:-1], "labels": window[1:]} for window in windows], Losses()
trainer = Trainer(model, args=args, train_dataset=data, callbacks=[losses])
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
result = {
    "losses": losses.values,
    "moved": {name: values - first[name] for name, values in weights(model).items()},
    "peak": paddle.device.max_memory_allocated(),
    "loss_scale": None,
    "mc2_calls": {},
}
Path(own.results, f"rank{paddle.distributed.get_rank()}.pickle").write_bytes(pickle.dumps(result))
