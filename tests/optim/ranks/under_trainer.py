"""The optimizer's config keys under the Trainer. Arguments: a folder, and TrainingArguments as JSON."""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

import paddle_fp4 as fp4
from paddle_fp4.cli.memory import bytes_per_parameter
from paddle_fp4.integrations.trainer.prepare import prepare_with

fp4.enable_cpu_fleet()
folder, layout = Path(sys.argv[1]), json.loads(sys.argv[2])
args = TrainingArguments(
    **{"output_dir": str(folder), "device": "cpu", "report_to": "none", "disable_tqdm": True},
    **{"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
    # Against so large an epsilon, an update shows the size of the clipped gradient.
    **{"learning_rate": 0.5, "adam_epsilon": 0.1, "max_grad_norm": 0.5, "lr_scheduler_type": "constant"},
    **layout,
)
split = max(args.tensor_parallel_degree, 1)
KEYS = {"fp4_recipe": "off", "fp4_optimizer": True, "fp4_weight_gradient": "off" if args.sharding else "fp8"}
tokens = np.random.default_rng(0).integers(0, 64, (64, 9))
data = [{"input_ids": row[:-1], "labels": row[1:]} for row in tokens]


def train(keys, output, resume=None):
    """Return the trainer, and how far its weights have moved."""
    args.output_dir = args.output_signal_dir = str(folder / output)
    with paddle.utils.unique_name.guard():
        sizes = {
            "hidden_size": 128,
            "intermediate_size": 128,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        parallel = {"tensor_parallel_degree": split, "tensor_parallel_rank": args.tensor_parallel_rank}
        parallel |= {"sequence_parallel": args.sequence_parallel, "recompute": args.recompute}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=64, seq_length=8, **sizes, **parallel))
        for number, weight in enumerate(model.parameters()):
            generator = np.random.default_rng([number, args.tensor_parallel_rank * weight.is_distributed])
            weight.set_value(generator.normal(weight.ndim == 1, 0.05, weight.shape).astype("float32"))
        start = [weight.numpy().copy() for weight in model.parameters()]
        trainer = Trainer(model, args=args, train_dataset=data)
        prepare_with(keys, trainer)
        trainer.train(resume and str(folder / resume / "checkpoint-2"))
    paddle.distributed.barrier()
    return trainer, [weight.numpy() - first for weight, first in zip(model.parameters(), start, strict=True)]


def assert_near(moves, wanted):
    for got, expected in zip(moves, wanted, strict=True):
        assert np.linalg.norm(got - expected) < 0.1 * np.linalg.norm(expected)


stock_trainer, stock = train({"fp4_recipe": "off"}, "stock")
trainer, ours = train(KEYS, "ours")
assert_near(ours, stock)
sizes = [bytes_per_parameter(t.model.parameters(), t.optimizer) for t in (trainer, stock_trainer)]
print("bytes a parameter:", sizes)
assert sizes[0] < (0.85 if args.sharding else 0.55) * sizes[1]

if args.dataset_world_size > 1:
    everyones = []
    paddle.distributed.all_gather_object(everyones, (args.tensor_parallel_rank, ours))
    for tensor_rank, theirs in everyones:
        if tensor_rank == args.tensor_parallel_rank:
            np.testing.assert_equal(theirs, ours)

np.testing.assert_equal(train(KEYS, "resumed", resume="ours")[1], ours)
assert_near(train(KEYS, "switched", resume="stock")[1], stock)
assert_near(train({"fp4_recipe": "off"}, "switched back", resume="ours")[1], stock)

if split > 1:
    weights = [weight for weight in trainer.model.parameters() if hasattr(weight, "_fp8_gradient")]
    if weights:
        before = weights[0].numpy().copy()
        (weights[0].sum() * (np.inf if args.process_index == 0 else 1.0)).backward()
        trainer.optimizer.step()
        np.testing.assert_array_equal(weights[0].numpy(), before)
print("all checks passed")
