"""A Trainer stops if its model uses a converted layer's weight without calling the layer, and only then."""

import copy
import pickle

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.nn import Layer, LayerList, Linear
from paddle.nn.functional import linear

import paddle_fp4 as fp4
from harness import device, launcher
from paddle_fp4.config.errors import ConfigError

SAMPLES = [{"x": row} for row in np.random.default_rng(0).normal(size=(32, 4, 64)).astype("float32")]
GRADIENT, READ = "its weight got a gradient", "its block read its weight"


class Expert(Layer):
    def __init__(self):
        super().__init__()
        self.proj, self.reads_weight = Linear(64, 64), False

    def forward(self, x):
        return x @ self.proj.weight if self.reads_weight else self.proj(x)


class Block(Layer):
    """`use(block, x)` says what becomes of `other` and the experts."""

    def __init__(self, use):
        super().__init__()
        self.first, self.other, self.use = Linear(64, 64), Linear(64, 64), use
        self.experts = LayerList([Expert() for _ in range(3)])

    def forward(self, x):
        return self.use(self, self.first(x))


class Model(Layer):
    def __init__(self, use, frozen=False):
        super().__init__()
        self.block = Block(use)
        for parameter in (*self.block.other.parameters(), *self.block.experts.parameters()):
            parameter.stop_gradient = frozen

    def forward(self, x):
        return (self.block(x).astype("float32").square().mean(),)


class IntoMainGrad(paddle.autograd.PyLayer):
    """As a fused kernel does, it gives autograd no weight."""

    @staticmethod
    def forward(ctx, x, weights):
        ctx.weight = weights["weight"]
        return x @ ctx.weight

    @staticmethod
    def backward(ctx, grad):
        ctx.weight.main_grad = paddle.ones(ctx.weight.shape)
        return grad


def by_weight(block, x):
    return linear(x, block.other.weight)


def by_parameters(block, x):
    return x @ block.other.parameters()[0]


def skipping(block, x):
    return x.astype(block.other.weight.dtype)


def one_expert(block, x):
    return block.experts[0](x)


def fusion_node(block, x):
    return sum(x @ expert.proj.weight for expert in block.experts)


def one_odd_expert(block, x):
    block.experts[1].reads_weight = True
    return block.experts[0](x) + block.experts[1](x)


def trainer_of(folder, model, keys=(), callbacks=None, **arguments):
    from paddlenlp.trainer import Trainer, TrainingArguments

    from paddle_fp4.nlp import FP4Arguments, prepare

    quiet = {"report_to": "none", "disable_tqdm": True, "device": paddle.get_device().partition(":")[0]}
    steps = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 1}
    args = TrainingArguments(str(folder), **quiet | steps | arguments)
    trainer = Trainer(model, args=args, train_dataset=SAMPLES, callbacks=callbacks)
    prepare(trainer, FP4Arguments(**{"fp4_recipe": "fp4"} | dict(keys)))
    return trainer


def refusal(trainer, resume=None):
    """The message, or None if it trains."""
    try:
        trainer.train(resume)
    except ConfigError as error:
        return str(error)
    assert trainer.state.global_step == trainer.args.max_steps
    return None


def forked(function, *args):
    return launcher.call(function, *args, nproc=1, preload=launcher.PADDLENLP)[0]


def bypassing_models(folder):
    def aliased():
        model = Model(lambda block, x: x @ block.alias)
        model.block.alias = model.block.other.weight
        return model

    def listed():
        model = Model(lambda block, x: x @ block.weights[0], frozen=True)
        model.block.weights = [model.block.other.weight]
        return model

    def into_main_grad(block, x):
        return IntoMainGrad.apply(x, dict(block.other.named_parameters()))

    def recomputed(block, x):
        return recompute(lambda x: by_weight(block, x), x)

    in_fp8 = {"fp4_optimizer": 1, "fp4_weight_gradient": "fp8"}
    later = {"fp4_recipe": "off", "fp4_switch_step": 1, "fp4_switch_recipe": "fp4"}
    cases = [
        (Model(by_weight), {}, f"block.other ({GRADIENT})"),
        (Model(by_weight, frozen=True), {}, f"block.other ({READ})"),
        (Model(recomputed, frozen=True), {}, f"block.other ({READ})"),
        (Model(by_parameters), in_fp8, f"block.other ({GRADIENT})"),
        (Model(into_main_grad), {}, f"block.other ({GRADIENT})"),
        (listed(), {}, f"block.other ({READ})"),
        (aliased(), {}, f"block.other ({GRADIENT})"),
        (Model(by_weight), later, f"block.other ({GRADIENT})"),
        (Model(one_odd_expert, frozen=True), {}, f"block.experts.1.proj ({READ})"),
        (Model(fusion_node, True), {}, ", ".join(f"block.experts.{e}.proj ({READ})" for e in range(3))),
    ]
    for model, keys, named in cases:
        before = [parameter.numpy() for parameter in model.parameters()]
        message = refusal(trainer_of(folder, model, keys))
        assert f"unquantized: {named}. " in message, (named, message)
        np.testing.assert_equal([parameter.numpy() for parameter in model.parameters()], before)
    assert not list(folder.glob("checkpoint*"))


def test_a_bypassed_layer_stops_the_run_by_name_before_any_change(tmp_path):
    forked(bypassing_models, tmp_path)


def right_models(folder):
    from paddlenlp.trainer import TrainerCallback

    class LogsAndCopies(TrainerCallback):
        def on_optimizer_begin(self, *_, model, **__):
            self.norm = float(model.block.other.weight.norm())
            self.copy = copy.deepcopy(model.block.first)

    def tied():
        model = Model(skipping)
        model.block.other.weight = model.block.first.weight
        return model

    def touching(block, x):
        return x + 0 * block.other.weight.sum()

    def penalizing(block, x):
        return one_expert(block, x) + sum(weight.square().sum() for weight in block.experts.parameters())

    def listing(block, x):
        return one_expert(block, x) + 0 * sum(expert.proj.weight.sum() for expert in block.experts)

    uses = (skipping, one_expert, penalizing, listing)
    models = [tied(), Model(touching), *(Model(use, frozen) for use in uses for frozen in (False, True))]
    for model in models:
        watcher = LogsAndCopies()
        assert refusal(trainer_of(folder, model, callbacks=[watcher], max_steps=1)) is None
        layer = model.block.first
        assert "linear_params" not in vars(layer)
        assert b"paddle_fp4.integrations" not in pickle.dumps(layer)
        assert watcher.copy.linear_params()[0].weight is watcher.copy.weight
    for keys in ({"fp4_skip": "other"}, {"fp4_recipe": "off"}, {"fp4_overrides": "other=off"}):
        assert refusal(trainer_of(folder, Model(by_weight), keys)) is None


def test_skipped_layers_and_idle_experts_raise_no_alarm_and_no_trace_is_left(tmp_path):
    forked(right_models, tmp_path)


def later_changes(folder):
    from paddlenlp.peft import LoRAConfig, LoRAModel

    from tests.nlp.ranks import runs

    def resumed(use, resume=None):
        with paddle.utils.unique_name.guard():
            return refusal(trainer_of(folder, Model(use)), resume)

    assert resumed(lambda block, x: block.other(x)) is None
    assert f"block.other ({GRADIENT})" in resumed(by_weight, str(folder / "checkpoint-1"))

    trainer = trainer_of(folder, runs.llama(1))
    trainer.train_dataset = runs.SAMPLES
    adapters = LoRAConfig(target_modules=[".*q_proj"], r=2, tensor_parallel_degree=1)
    trainer.model = trainer.model_wrapped = LoRAModel(trainer.model, adapters)
    assert "q_proj (it was replaced after the Trainer had converted it). Finish" in refusal(trainer)


def test_a_resumed_run_is_checked_and_so_is_a_layer_replaced_too_late(tmp_path):
    forked(later_changes, tmp_path)


def converted_before_lora():
    from paddlenlp.peft import LoRAConfig, LoRAModel

    from tests.nlp.ranks import runs

    def with_lora(model):
        return LoRAModel(model, LoRAConfig(target_modules=[".*_proj"], r=2, tensor_parallel_degree=1))

    choice = {"skip": "k_proj", "overrides": {"up_proj": "fp8"}}
    early, late = runs.llama(1), with_lora(runs.llama(1))
    for model in (early, late):
        fp4.convert(model, "fp4", **choice)
    early, tokens = with_lora(early), paddle.to_tensor(runs.TOKENS[:2])
    assert runs.recipes(early) == runs.recipes(late) == ["fp4"] * 4 + ["fp8", "fp4"]
    np.testing.assert_array_equal(early(tokens)[0].numpy(), late(tokens)[0].numpy())


def test_lora_layers_that_replace_converted_ones_are_converted():
    forked(converted_before_lora)


def advice(folder):
    from types import SimpleNamespace

    found = []
    for use, option in ((by_weight, "use_fp8_mlp"), (fusion_node, "moe_use_fusion_node")):
        model = Model(use)
        model.block.config = SimpleNamespace(**{option: True})
        found.append(refusal(trainer_of(folder, model)))
    return found


def test_the_message_names_the_keys_of_the_known_causes(tmp_path):
    ernie, fleet = forked(advice, tmp_path)
    assert "Set use_fp8_mlp: false" in ernie
    assert "Set moe_use_fusion_node: false and moe_expert_fusion: false" in fleet


def on_data_parallel_ranks(folder, arguments):
    def by_rank(*uses):
        return Model(uses[paddle.distributed.get_rank()])

    def calling(block, x):
        return block.other(x)

    if paddle.get_device() == "cpu":
        fp4.enable_cpu_fleet()
    arguments = arguments | {"save_strategy": "no", "recompute": True}  # so gradients are summed at the end
    if arguments.get("sharding") == "stage3":  # whose ranks must run the same layers
        model = Model(skipping)
        model.block.other.weight.stop_gradient = True
        return [refusal(trainer_of(folder, model, **arguments))]
    if "sharding" in arguments:
        return [refusal(trainer_of(folder, Model(use), **arguments)) for use in (one_expert, by_parameters)]
    models = by_rank(calling, skipping), by_rank(skipping, by_weight)
    for model in models:
        # Paddle sums only the gradients that exist, so each rank needs them all.
        sum(0 * parameter.sum() for parameter in model.parameters()).backward()
    return [refusal(trainer_of(folder, model, **arguments)) for model in models]


def test_all_ranks_decide_alike_by_what_any_of_them_saw(tmp_path):
    for right, wrong in launcher.call(on_data_parallel_ranks, tmp_path, {}, preload=launcher.PADDLENLP):
        assert right is None and f"unquantized: block.other ({GRADIENT}). " in wrong


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["stage1", "stage3"])
def test_under_sharding_with_main_grad(tmp_path, stage):
    precision = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
    arguments = precision | {"sharding": stage, "sharding_parallel_degree": 2}
    options = {"nproc": 2, "kernels": "native", "preload": launcher.PADDLENLP}
    for right, *wrong in device.call(on_data_parallel_ranks, tmp_path, arguments, **options):
        assert right is None and all(f"block.other ({GRADIENT})" in message for message in wrong)
