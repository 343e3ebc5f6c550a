"""Tiny Trainer runs, for the checks that run on ranks."""

import numpy as np
import paddle
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM, LlamaForCausalLMPipe

from paddle_fp4.config.options import parse_keys, script_started_with
from paddle_fp4.nlp import FP4Arguments, prepare
from paddle_fp4.nn import QuantizedLinear

LENGTH = 8
SIZES = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
TOKENS = np.random.default_rng(0).integers(0, 16, (128, LENGTH + 1))
SAMPLES = [{"input_ids": row[:-1], "labels": row[1:]} for row in TOKENS]


def arguments(folder, **keys):
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}
    rate = {"learning_rate": 1e-2, "per_device_train_batch_size": 1}
    return TrainingArguments(str(folder), device="cpu", **quiet | rate | keys)


def llama(blocks=2, stages=False, **keys):
    """Its weights depend on their names and shapes alone."""
    settings = LlamaConfig(num_hidden_layers=blocks, seq_length=LENGTH, **SIZES)
    for key, value in keys.items():
        setattr(settings, key, value)
    model = (LlamaForCausalLMPipe if stages else LlamaForCausalLM)(settings)
    for name, weight in model.state_dict().items():
        if weight.ndim == 2:
            shard = settings.tensor_parallel_rank * weight.is_distributed
            generator = np.random.default_rng([*name.encode(), shard])
            weight.set_value(generator.normal(0, 0.1, weight.shape).astype("float32"))
    return model


def started_with(keys):
    """As under `paddle-fp4 run`."""
    return script_started_with(parse_keys(keys))


def recipes(model):
    return [layer.recipe.name for layer in model.sublayers() if isinstance(layer, QuantizedLinear)]


class Run(TrainerCallback):
    """Trains at once, and keeps each step's loss and the recipes that it ran under."""

    def __init__(self, build, args, keys, resume=None, trainer=Trainer):
        self.losses, self.recipes = {}, {}
        # Checkpoints hold the optimizer's state by parameter name, so every run names them from zero.
        with paddle.utils.unique_name.guard():
            paddle.seed(0)
            self.trainer = trainer(build(), args=args, train_dataset=SAMPLES, callbacks=[self])
            self.report = prepare(self.trainer, FP4Arguments(**keys))
            self.trainer.train(resume and str(resume))

    def on_log(self, args, state, control, logs, model, **_):
        if "loss" in logs:
            self.losses[state.global_step], self.recipes[state.global_step] = logs["loss"], recipes(model)

    def same_weights(self, other):
        pairs = zip(self.trainer.model.parameters(), other.trainer.model.parameters(), strict=True)
        return all(np.array_equal(ours.numpy(), theirs.numpy()) for ours, theirs in pairs)


def run_checks(namespace, only=()):
    for name, check in list(namespace.items()):
        if name.startswith("check_") and (not only or name in only):
            check()
            print(f"passed: {name} [trainer]", flush=True)
