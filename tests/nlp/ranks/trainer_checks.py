"""On two ranks: what a script that uses `paddle_fp4.nlp` itself can rely on."""

import contextlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.peft.lora import lora_layers
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments
from paddlenlp.trainer.trainer_utils import ShardingOption
from paddlenlp.transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    refined_recompute,
)

import paddle_fp4 as fp4
from paddle_fp4.cli.memory import measure_kept
from paddle_fp4.config.options import OPTIONS
from paddle_fp4.nlp import FP4Arguments, FP4Monitor, prepare
from paddle_fp4.nn import reuse
from paddle_fp4.nn.function import connect
from paddle_fp4.optim import AdamW
from tests.nlp.ranks import runs

folder, only = Path(sys.argv[1]), sys.argv[2:]
fp4.enable_cpu_fleet()
rank = int(os.environ["PADDLE_TRAINER_ID"])
keys = {"output_dir": str(folder), "device": "cpu", "tensor_parallel_degree": 2, "report_to": "none"}
keys |= {
    "FP4_RECIPE": "FP4",
    "FLAGS_NPU_MC2_Recompute": True,
    "fp4_clip": "0.97",
    "fp4_skip": ["q_proj", "k_proj"],
}
(folder / f"{rank}.json").write_text(json.dumps(keys | {"fp4_dge": None}))
sys.argv[1:] = [str(folder / f"{rank}.json"), "--FLAGS_FP4_CLIP", "0.95"]
training_args, fp4_args = PdArgumentParser((TrainingArguments, FP4Arguments)).parse_json_file_and_cmd_lines()


def new_trainer(**lora):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, **sizes))
    if lora:
        model = LoRAModel(model, LoRAConfig(target_modules=[".*proj"], **lora))
    return Trainer(model, args=training_args)


def check_the_dataclass_and_one_call():
    assert len(vars(fp4_args)) == len(OPTIONS)
    with runs.started_with({"fp4_recipe": "fp8", "fp4_compensate": 0}):
        trainer = new_trainer()
        report = prepare(trainer, fp4_args)
    layer = trainer.model.llama.layers[0].self_attn.v_proj
    assert layer.recipe == fp4.Recipe.preset("fp4", clip=0.95, compensate=False)
    parallel = Trainer(sharded_llama(sequence_parallel=True), args=training_args)
    prepare(parallel, fp4_args)
    assert parallel.model.llama.layers[0].self_attn.v_proj.fp4_config.regather
    assert len(report.converted) == 5
    assert not any(isinstance(callback, FP4Monitor) for callback in trainer.callback_handler.callbacks)
    with pytest.raises(ValueError, match=r"0\.3"):
        FP4Arguments(fp4_clip=0.3)


def check_a_model_keeps_its_own_communication_keys_through_a_switch():
    def model_under(**keys):
        trainer = Trainer(sharded_llama(sequence_parallel=True), args=training_args)
        prepare(trainer, FP4Arguments(fp4_recipe="fp4", **keys))
        return trainer.model.llama.layers[0].self_attn.q_proj

    first, second = model_under(fp4_comm_timeout=77, npu_mc2_recompute=1), model_under()
    first.recipe = fp4.Recipe.preset("fp8")
    for layer, expected in ((first, (77, True)), (second, (1800, False)), (first, (77, True))):
        layer(paddle.ones([2, 32]))
        assert (connect(layer.fp4_config).context.timeout, layer.fp4_config.regather) == expected


def check_what_is_converted_without_a_recipe():
    assert prepare(new_trainer()) is None
    for keys in ({"npu_mc2": 1}, {"fp4_wire": 8}):
        with runs.started_with(keys):
            assert prepare(new_trainer()).recipe.name == "off"


def check_the_optimizer_needs_no_recipe():
    args = runs.arguments(folder, tensor_parallel_degree=2, max_steps=1)
    run = runs.Run(sharded_llama, args, {"fp4_optimizer": 1})
    assert run.report is None and isinstance(run.trainer.optimizer._inner_opt, AdamW)


def check_a_foreign_forward_is_kept_and_reported():
    class Doubling(lora_layers.LoRALinear):
        def forward(self, x):
            return 2 * super().forward(x)

    trainer = new_trainer()
    trainer.model.llama.layers[0].mlp.up_proj = layer = Doubling(32, 32, r=2)
    with runs.started_with({"fp4_recipe": "fp8"}):
        keys_before = list(trainer.model.state_dict())
        (left,) = [entry for entry in prepare(trainer).entries if not entry.converted]
    assert type(layer) is Doubling and left.name.endswith("up_proj") and "own forward" in left.reason
    assert list(trainer.model.state_dict()) == keys_before


def check_freezing():
    with runs.started_with({"fp4_recipe": "fp4", "fp4_freeze": 1}):
        trainer = new_trainer(r=2)
        prepare(trainer)
        assert trainer.model.model.llama.layers[0].mlp.up_proj.weight is None
        with pytest.raises(ValueError, match="cannot be merged into a packed weight"):
            trainer.model.merge()
        with pytest.raises(ValueError, match="needs a LoRA model"):
            prepare(new_trainer())
        with pytest.raises(ValueError, match="does not go with pissa"):
            prepare(new_trainer(r=2, pissa=True))


def output_and_gradients(layer, x):
    x = paddle.to_tensor(x, stop_gradient=False)
    layer.clear_gradients()
    y = layer(x)
    y.backward(paddle.arange(y.size, dtype="float32").sin().reshape(y.shape))
    return [
        t.numpy().copy() for t in [y, x.grad, *(p.grad for p in layer.parameters() if not p.stop_gradient)]
    ]


def check_lora_layers_against_paddlenlps():
    cases = [
        (lora_layers.LoRALinear, {}, 128),
        (lora_layers.LoRALinear, {"lora_use_mixer": True}, 128),
        (lora_layers.LoRALinear, {"use_mora": True}, 128),
        (lora_layers.LoRALinear, {"use_quick_lora": True, "bias_attr": False}, 128),
        (lora_layers.ColumnParallelLoRALinear, {"has_bias": True, "gather_output": True}, 128),
        (lora_layers.ColumnParallelLoRALinear, {"gather_output": False}, 128),
        (lora_layers.RowParallelLoRALinear, {"input_is_parallel": False}, 128),
        (lora_layers.RowParallelLoRALinear, {"input_is_parallel": True}, 64),
        (lora_layers.ColumnSequenceParallelLoRALinear, {"has_bias": True, "gather_output": False}, 128),
        (lora_layers.RowSequenceParallelLoRALinear, {"input_is_parallel": True}, 64),
    ]
    for cls, options, width in cases:
        layer = cls(128, 16, r=4, lora_alpha=8, **options)
        for number, parameter in enumerate(layer.parameters()):
            generator = np.random.default_rng([number, rank * parameter.is_distributed])
            parameter.set_value(generator.normal(0, 0.1, parameter.shape).astype("float32"))
        x = np.random.default_rng(9).normal(size=(4, 2, width)).astype("float32")
        expected = output_and_gradients(layer, x)
        layer.merge()
        merged = layer(paddle.to_tensor(x)).numpy()
        layer.unmerge()
        assert fp4.convert(layer, "off").converted and isinstance(layer, cls)
        for ours, theirs in zip(output_and_gradients(layer, x), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4, err_msg=f"{cls.__name__} {options}")

        fp4.convert(layer, "fp4")
        error = np.linalg.norm(output_and_gradients(layer, x)[0] - expected[0]) / np.linalg.norm(expected[0])
        assert 0.02 < error < 0.25, (cls, options, error)

        fp4.convert(layer, "off")
        layer.merge()
        np.testing.assert_allclose(layer(paddle.to_tensor(x)).numpy(), merged, atol=1e-4)


def check_pissa_still_initialises_itself():
    layer, x = lora_layers.LoRALinear(16, 16, r=2, pissa=True), paddle.randn([3, 16])
    expected = x @ layer.weight
    fp4.convert(layer, "off")
    np.testing.assert_allclose(layer(x).numpy(), expected.numpy(), atol=1e-4)
    assert layer.lora_B.abs().sum() > 0


def check_the_monitor():
    model = paddle.nn.Sequential(fp4.Linear(200, 8, recipe="fp4"))
    x = paddle.randn([4, 200])
    x[0, 0] = 1000.0
    exact = (x @ model[0].weight).numpy()
    snr = 10 * np.log10(np.sum(exact**2) / np.sum((model(x).numpy() - exact) ** 2))
    broken = x.clone()
    broken[1, :3] = float("nan")

    monitor, args = FP4Monitor(2), SimpleNamespace(output_dir=folder / f"monitor{rank}")
    args.output_dir.mkdir()
    for step, batch in enumerate([x, x, x, broken]):
        state = SimpleNamespace(global_step=step, is_world_process_zero=True)
        monitor.on_step_begin(args, state, None, model=model)
        assert len(model[0]._forward_pre_hooks) == step % 2
        model(batch)
        state.global_step += 1
        monitor.on_step_end(args, state, None)
    good, bad = map(json.loads, (args.output_dir / "fp4_monitor.jsonl").read_text().splitlines())
    assert good["snr_db"] == pytest.approx(snr, abs=0.01) and good["non_finite"] == 0
    # Of 200 values, clip=0.99 leaves 2 below its low bound and 1 above its high one.
    assert good["outlier_share"] == pytest.approx(3 / 200) and good["outlier_energy"] > 0.99
    assert (bad["step"], bad["non_finite"], bad["snr_db"]) == (4, 3, None)


def check_the_monitor_sees_the_hidden_values_of_a_fused_mlp():
    def rows(model, x):
        monitor, state = FP4Monitor(1), SimpleNamespace(global_step=0)
        monitor.on_step_begin(None, state, None, model=model)
        model(x)
        return monitor._rows

    for build, x in (
        (lambda: runs.llama(1), paddle.to_tensor(runs.TOKENS[:2, :-1])),
        (lambda: fp4.MLP(32, 64, activation="swiglu"), paddle.randn([8, 32])),
    ):
        model = build()
        fp4.convert(model)
        fused = rows(model, x)
        for layer in model.sublayers():
            layer.register_forward_post_hook(lambda *_: None)  # the MLP now calls each linear
        plain = rows(model, x)
        assert fused.keys() == plain.keys() and len(plain) > 1
        assert all(fused[name] == pytest.approx(plain[name], rel=1e-4) for name in plain)


def check_a_mixtral_keeps_its_router():
    model = MixtralForCausalLM(MixtralConfig(num_hidden_layers=1, num_key_value_heads=2, **runs.SIZES))
    left = [entry.name for entry in fp4.convert(model).entries if not entry.converted]
    assert left == ["mixtral.layers.0.block_sparse_moe.gate"]


def check_each_of_a_mixtrals_experts_runs_as_one_step():
    """The experts alone, since PaddleNLP's routing does not run on Paddle 3.3."""
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 2, "num_local_experts": 3}
    model, x = MixtralForCausalLM(MixtralConfig(**sizes, **runs.SIZES)), paddle.randn([5, 32])
    experts = model.mixtral.layers[0].block_sparse_moe.experts
    stock = [expert(x).numpy() for expert in experts]
    fusions = [fusion for fusion in fp4.convert(model, "off").fusions if fusion.kind == "MLP"]
    assert [fusion.reason for fusion in fusions] == [""] * 3
    np.testing.assert_allclose([expert(x).numpy() for expert in experts], stock, atol=1e-6)


def sharded_llama(blocks=1, **keys):
    return runs.llama(blocks, tensor_parallel_degree=2, tensor_parallel_rank=rank, **keys)


# PaddleNLP 3.0.0b4 calls this with fewer arguments than Paddle 3.3 takes. The model draws no random numbers.
@mock.patch.object(refined_recompute, "switch_rng_state_tracker", lambda *_: contextlib.nullcontext())
def check_refined_recompute():
    every = dict.fromkeys(("attention_column_ln", "attention_row_ln", "mlp_column_ln", "mlp_row_ln"), -1)
    tokens = paddle.to_tensor(runs.TOKENS[:2])

    def step(recipe, sequence_parallel, skipped, fuse):
        keys = {"recompute": True, "recompute_use_reentrant": False, "refined_recompute": skipped}
        model = sharded_llama(sequence_parallel=sequence_parallel, **keys if skipped else {})
        if skipped:
            model.recompute_enable()
        report = fp4.convert(model, recipe, fuse=fuse)
        assert len(report.converted) == 7
        assert (
            sum(entry.kind.startswith("RR") for entry in report.entries) == {0: 0, 1: 1, 4: 7}[len(skipped)]
        )
        loss = model(tokens[:, :-1], labels=tokens[:, 1:])[0]
        # PaddleNLP holds here the outputs that it will not compute again.
        kept = sum(queue.qsize() for queue in refined_recompute.get_global_rr_queue_dict().values())
        assert kept == {0: 0, 1: 1, 4: 7}[len(skipped)]
        loss.backward()
        assert not refined_recompute.get_global_rr_queue_dict()
        state = [value.numpy() for key, value in model.state_dict().items() if "fp4_state" in key]
        return state + [parameter.grad.numpy() for parameter in model.parameters()]

    for recipe, sequence_parallel in (("fp8", True), ("fp4", False), ("off", True)):
        # Exempt linears are never fused, and fusion rounds differently.
        for skipped, fuse in ((every, False), ({"attention_row_ln": -1}, True)):
            expected = step(recipe, sequence_parallel, {}, fuse)
            for ours, theirs in zip(step(recipe, sequence_parallel, skipped, fuse), expected, strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6, err_msg=f"{recipe} {skipped}")


def check_a_switch_of_recipe_is_exact_across_a_resume():
    keys = {"fp4_recipe": "fp8", "fp4_switch_step": 0.5, "fp4_switch_recipe": "nvfp4"}
    keys |= {"fp4_overrides": {"down_proj": "msamp"}, "fp4_skip": "q_proj"}
    saving = {"tensor_parallel_degree": 2, "max_steps": 4, "save_strategy": "steps", "save_steps": 1}
    whole = runs.Run(sharded_llama, runs.arguments(folder / "switch", **saving), keys)
    before, after = ([recipe] * 5 + ["msamp"] for recipe in ("fp8", "nvfp4"))
    assert whole.recipes == {1: before, 2: before, 3: after, 4: after}
    assert not any("fp4" in key for key in whole.trainer.model.state_dict())
    for step, key in ((2, "input.amax_bits"), (3, "seed.counter")):
        stored = np.load(folder / "switch" / f"checkpoint-{step}" / f"fp4_state.rank{rank}of2.npz")
        assert f"llama.layers.0.mlp.up_proj.fp4_state.{key}" in stored
    args = runs.arguments(folder / "resumed", **saving | {"save_strategy": "no"})
    for step in (1, 2, 3):
        resumed = runs.Run(sharded_llama, args, keys, folder / "switch" / f"checkpoint-{step}")
        assert resumed.losses == {n: loss for n, loss in whole.losses.items() if n > step}, step
        assert resumed.same_weights(whole), step

    ending = runs.Run(sharded_llama, args, keys | {"fp4_switch_step": 3, "fp4_switch_recipe": "off"})
    assert ending.recipes == {1: before, 2: before, 3: before, 4: ["off"] * 6}
    with (
        runs.started_with(keys | {"fp4_freeze": 1}),
        pytest.raises(ValueError, match="not go with fp4_freeze"),
    ):
        prepare(new_trainer(r=2))


def check_no_weight_is_reused_after_it_may_have_changed():
    class SteppingInside(Trainer):
        def training_step(self, model, inputs):
            loss = super().training_step(model, inputs)
            self.optimizer.step()
            return loss

    class Failing(Trainer):
        def training_step(self, model, inputs):
            super().training_step(model, inputs)
            raise KeyboardInterrupt

    args = runs.arguments(folder, tensor_parallel_degree=2, max_steps=2, gradient_accumulation_steps=2)
    for trainer in (Trainer, SteppingInside):
        reused, plain = (
            runs.Run(sharded_llama, args, {"fp4_recipe": "fp4", "fp4_reuse_weights": on}, trainer=trainer)
            for on in (1, 0)
        )
        assert reused.losses == plain.losses and reused.same_weights(plain), trainer
    with pytest.raises(KeyboardInterrupt):
        runs.Run(sharded_llama, args, {"fp4_recipe": "fp4"}, trainer=Failing)
    assert reuse.kept_form() is None


def check_what_each_key_and_layout_reuses():
    stage3 = [ShardingOption.FULL_SHARD]
    for key, batches, sharding, kept in (
        (None, 1, [], None),
        (None, 2, [], "packed"),
        ("packed", 1, [], "packed"),
        (1, 1, [], "operands"),
        (0, 2, [], None),
        (1, 2, stage3, None),
    ):
        trainer = new_trainer()
        with mock.patch.multiple(trainer.args, sharding=sharding, gradient_accumulation_steps=batches):
            prepare(trainer, FP4Arguments(fp4_recipe="fp4", fp4_reuse_weights=key))
        trainer.callback_handler.on_step_begin(trainer.args, trainer.state, trainer.control)
        assert reuse.kept_form() == kept, (key, batches, sharding)
        trainer.callback_handler.on_optimizer_begin(trainer.args, trainer.state, trainer.control, scaler=None)
        assert reuse.kept_form() is None


def check_the_keys_for_fusion():
    def kept(keys, **options):
        model = sharded_llama(2)
        with runs.started_with(keys):
            report = fp4.convert(model, **options)
        return report, measure_kept(model, lambda: model(paddle.to_tensor(runs.TOKENS[:2, :-1])))[1]

    (fused, level_0), (plain, unfused) = kept({}), kept({"fp4_fuse": 0, "fp4_mlp_checkpoint": 1})
    assert kept({"fp4_mlp_checkpoint": 2})[1] == kept({}, mlp_checkpoint=2)[1] < level_0 < unfused
    assert kept({"fp4_mlp_fp8": 1})[1] == kept({}, mlp_fp8=True)[1] < level_0
    assert kept({}, fuse=False)[1] == unfused and "Fused 4 of 4 groups" in str(fused)
    assert not plain.fusions and plain.warnings == ("mlp_checkpoint=1 has no effect: no MLP is fused.",)
    lines = str(kept({"fp4_overrides": "down_proj=fp8"})[0]).splitlines()
    assert " ".join(lines[-2].split()) == "2 x llama.layers.{0-1}.mlp MLP not fused: their recipes differ"


def check_the_monitor_changes_no_weight():
    args = runs.arguments(folder, tensor_parallel_degree=2, max_steps=3)
    for recipe in ("fp4", "fp8", "nvfp4"):
        watched, plain = (
            runs.Run(sharded_llama, args, {"fp4_recipe": recipe, "fp4_monitor": n}) for n in (2, 0)
        )
        assert watched.same_weights(plain), recipe
    paddle.distributed.barrier()
    assert len((folder / "fp4_monitor.jsonl").read_text().splitlines()) == 3 * 7


runs.run_checks(globals(), only)
