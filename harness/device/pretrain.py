"""A stock PaddleNLP pretraining script, on a small Llama. It writes what `training.Run` holds."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import paddle
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainerCallback, TrainingArguments, set_seed
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM, LlamaForCausalLMPipe
from paddlenlp.transformers.llama import modeling_pp
from paddlenlp.utils import downloader

downloader.DOWNLOAD_CHECK = True  # or PaddleNLP reports each model to its makers' server
# On an NPU the pipeline model makes a mask for Ascend's flash attention, which this device lacks.
modeling_pp.get_env_device = lambda: "gpu"


@dataclass
class ScriptArguments:
    results: str
    length: int = 32
    hidden: int = 128
    inner: int = 256
    layers: int = 2
    fused: bool = False
    split_logits: bool = False
    tied: bool = False
    lora: bool = False


class Text(paddle.io.Dataset):
    def __init__(self, size: int, length: int, masked: bool) -> None:
        self.tokens = np.frombuffer("".join(topics.values()).encode(), "uint8").astype("int64")
        self.size, self.length, self.masked = size, length, masked

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        window = self.tokens[index * self.length :][: self.length + 1]
        mask = {"attention_mask": np.ones(self.length, "int64")} if self.masked else {}
        return {"input_ids": window[:-1], **mask, "labels": window[1:]}


class Losses(TrainerCallback):
    def __init__(self) -> None:
        self.values: list[float] = []

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        self.values += [logs[key] for key in ("loss", "eval_loss") if key in logs]


def build_model(own: ScriptArguments, args: Any) -> Any:
    degree = max(args.tensor_parallel_degree, 1)
    dtype = "float32" if args.fp16_opt_level != "O2" else "bfloat16" if args.bf16 else "float16"
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=own.hidden,
        intermediate_size=own.inner,
        num_hidden_layers=own.layers,
        num_attention_heads=4,
        seq_length=own.length,
        max_position_embeddings=own.length,
        dtype=dtype,
        use_cache=False,
        tie_word_embeddings=own.tied,
        fuse_attention_qkv=own.fused,
        fuse_attention_ffn=own.fused,
        recompute=args.recompute,
        recompute_granularity="full",
        tensor_parallel_degree=degree,
        tensor_parallel_rank=args.tensor_parallel_rank,
        tensor_parallel_output=own.split_logits,
        sequence_parallel=args.sequence_parallel and degree > 1,
        pipeline_parallel_degree=args.pipeline_parallel_degree,
    )
    kind = LlamaForCausalLMPipe if args.pipeline_parallel_degree > 1 else LlamaForCausalLM
    model = kind.from_config(config, dtype=dtype)
    if own.lora:
        adapters = LoRAConfig(
            target_modules=[".*_proj"], r=8, dtype=dtype, tensor_parallel_degree=args.tensor_parallel_degree
        )
        model = LoRAModel(model, adapters)
        model.mark_only_lora_as_trainable()
    return model


def weights(model: Any) -> dict[str, np.ndarray]:
    """Copied out before they are widened, so that this adds nothing to the device's peak."""
    trained = ((name, weight) for name, weight in model.named_parameters() if not weight.stop_gradient)
    return {name: _widened(weight.numpy()) for name, weight in trained}


def _widened(values: np.ndarray) -> np.ndarray:
    is_bfloat16 = values.dtype == np.uint16
    return (values.astype("uint32") << 16).view("float32") if is_bfloat16 else values.astype("float32")


def device_counters() -> tuple[int, dict[str, int]]:
    """Return the device's peak bytes, and the number of calls of each MC2 op."""
    from paddle_custom_device import npu

    paddle.device.synchronize()
    peak = paddle.device.max_memory_allocated(paddle.get_device())  # The default is device 0.
    return peak, dict(npu.calls)


def main() -> None:
    own, args = PdArgumentParser((ScriptArguments, TrainingArguments)).parse_args_into_dataclasses()
    set_seed(args.seed)
    paddle.seed(args.seed)  # so that replicas start from the weights that one device would draw
    model = build_model(own, args)
    first = weights(model)
    texts = [Text(size, own.length, args.pipeline_parallel_degree > 1) for size in (2**17 // own.length, 8)]
    losses = Losses()
    trainer = Trainer(model, args=args, train_dataset=texts[0], eval_dataset=texts[1], callbacks=[losses])
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    if args.do_eval:
        trainer.evaluate()
    peak, mc2_calls = (0, {}) if args.device == "cpu" else device_counters()
    if hasattr(trainer.model_wrapped, "get_all_parameters"):  # sharding stage 3
        trainer.model_wrapped.get_all_parameters()
    result = {
        "losses": losses.values,
        "moved": {name: values - first[name] for name, values in weights(model).items()},
        "peak": peak,
        "loss_scale": float(trainer.scaler.state_dict()["scale"]) if trainer.do_grad_scaling else None,
        "mc2_calls": mc2_calls,
    }
    Path(own.results, f"rank{paddle.distributed.get_rank()}.pickle").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main()
