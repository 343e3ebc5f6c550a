"""One run's keys, recipe and files don't reach another's. Each test forks, as PaddleNLP patches Paddle."""

import copy
import dataclasses
import functools
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest

import paddle_fp4 as fp4
from harness import launcher
from tests.stored import assert_opened_whole

TOKENS = np.random.default_rng(0).integers(0, 16, (32, 9))
SAMPLES = [{"input_ids": row[:-1], "labels": row[1:]} for row in TOKENS]


def forked(function, *args):
    return launcher.call(function, *args, nproc=1, preload=launcher.PADDLENLP)[0]


def prepared(folder, keys, **arguments):
    from paddlenlp.trainer import Trainer

    from paddle_fp4.nlp import FP4Arguments, prepare
    from tests.nlp.ranks import runs

    args = runs.arguments(folder, **arguments)
    trainer = Trainer(runs.llama(1), args=args, train_dataset=SAMPLES, eval_dataset=SAMPLES[:4])
    return trainer, prepare(trainer, FP4Arguments(**keys))


def later_users(folder):
    from paddle_fp4.nlp import FP4Arguments, prepare
    from tests.nlp.ranks import runs

    prepared(folder / "a", {"fp4_recipe": "fp4", "fp4_weight": 0, "fp4_skip": "mlp", "npu_mc2": 1})
    baseline, report = prepared(folder / "b", {})
    assert report is None
    assert fp4.export(baseline.model, folder / "out", "nvfp4")["layers"] == {"nvfp4": 7}
    report = fp4.convert(runs.llama(1))
    assert (report.recipe, len(report.converted)) == (fp4.Recipe.preset("fp4"), 7)

    names = ["fp8", "nvfp4", "mxfp4", "off"]
    trainers = [prepared(folder / name, {})[0] for name in names]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(prepare, trainers, [FP4Arguments(fp4_recipe=name) for name in names]))
    assert [set(runs.recipes(trainer.model)) for trainer in trainers] == [{name} for name in names]


def test_a_trainers_keys_reach_no_other_trainer_model_export_or_thread(tmp_path):
    forked(later_users, tmp_path)


def stock_script(folder):
    from paddlenlp.trainer import PdArgumentParser, Trainer, TrainingArguments

    from paddle_fp4.integrations.script import hook
    from tests.nlp.ranks import runs

    def recipes(args):
        return set(runs.recipes(Trainer(runs.llama(1), args=args).model))

    stock = {"output_dir": str(folder), "device": "cpu", "report_to": "none"}
    (folder / "config.json").write_text(json.dumps(stock | {"fp4_recipe": "nvfp4"}))
    sys.argv[1:] = [str(folder / "config.json")]
    hook().activate()
    parser = PdArgumentParser(TrainingArguments)
    (first,) = parser.parse_json_file_and_cmd_lines()
    (baseline,), (third,) = parser.parse_dict(dict(stock)), parser.parse_dict(stock | {"fp4_recipe": "fp8"})
    assert b"paddle_fp4" not in pickle.dumps(first.fp4_keys)
    return [recipes(args) for args in (first, baseline, copy.deepcopy(third), TrainingArguments(**stock))]


def test_a_stock_scripts_trainers_take_the_keys_of_their_own_arguments(tmp_path):
    assert forked(stock_script, tmp_path) == [{"nvfp4"}, set(), {"fp8"}, {"nvfp4"}]


def best_model(folder, before, after):
    from tests.nlp.ranks import runs

    keys = {"fp4_recipe": before, "fp4_switch_step": 3, "fp4_switch_recipe": after}
    every = {"evaluation_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    # The highest loss wins, which is the first checkpoint's. A history is full, and in use, after 16 calls.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer, _ = prepared(folder, keys, max_steps=4, gradient_accumulation_steps=8, **every | best)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    assert set(runs.recipes(trainer.model)) == {before}
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


@pytest.mark.parametrize("recipes", [("fp8", "nvfp4"), ("fp8", "fp8")], ids="-".join)
def test_the_best_model_comes_back_as_it_was_scored(tmp_path, recipes):
    forked(best_model, tmp_path, *recipes)


def saves(folder):
    def after_saving(keys):
        prepared(folder, keys)[0].save_model()
        return sorted(path.name for path in folder.glob("fp4_*"))

    for name in ("fp4_layers.stage1.json", "fp4_state.rank0of1.npz", "fp4_state.rank1of2.npz"):
        (folder / name).write_text("an earlier run's")
    assert after_saving({"fp4_recipe": "fp8"}) == ["fp4_layers.stage0.json", "fp4_state.rank0of1.npz"]
    assert len(np.load(folder / "fp4_state.rank0of1.npz")) == 14
    assert after_saving({}) == []


def test_a_save_keeps_no_record_or_state_of_an_earlier_run(tmp_path):
    forked(saves, tmp_path)


def text_and_keys(folder):
    results = []
    as_text = {"fp4_recipe": "fp4:dge=0:clip=0.9712345678"}
    as_keys = {"fp4_recipe": "fp4", "fp4_dge": False, "fp4_clip": 0.9712345678}
    for name, keys in (("text", as_text), ("keys", as_keys)):
        trainer, report = prepared(folder / name, keys, max_steps=1)
        assert report.recipe == fp4.Recipe.preset("fp4", dge=False, clip=0.9712345678)
        trainer.train()
        trainer.save_model()
        record = json.loads((folder / name / "fp4_layers.stage0.json").read_text())
        assert set(record["layers"].values()) == {as_text["fp4_recipe"]}
        assert fp4.export(folder / name, folder / f"{name}-out")["layers"] == {"nvfp4": 7}
        results.append((folder / f"{name}-out/model.safetensors").read_bytes())
    assert results[0] == results[1]


def test_a_recipes_text_trains_records_and_exports_as_its_keys_do(tmp_path):
    forked(text_and_keys, tmp_path)


def changed_parents():
    from paddlenlp import transformers
    from paddlenlp.peft.lora.lora_layers import LoRALinear

    from tests.nlp.ranks import runs

    def squared(self, x):
        return self.down_proj(self.gate_proj(x).square() * self.up_proj(x))

    def doubled(cls):
        stock = cls.forward
        return functools.wraps(stock)(lambda *args, **named: 2 * stock(*args, **named))

    llama, qwen2, x = transformers.llama.modeling, transformers.qwen2.modeling, paddle.randn([1, 4, 32])
    config = transformers.Qwen2Config(num_key_value_heads=2, **runs.SIZES)
    other = transformers.LlamaConfig(**runs.SIZES)
    own = type("Own", (llama.LlamaMLP,), {"forward": squared})
    forward, activation = "its forward has been replaced", "its activation is not SwiGLU"
    cases = [
        (llama.LlamaMLP, other, lambda _: (llama.LlamaMLP, "forward", squared), forward),
        (llama.LlamaMLP, other, lambda _: (llama, "swiglu", paddle.multiply), activation),
        (llama.LlamaMLP, other, lambda layer: (layer, "__class__", own), forward),
        (qwen2.Qwen2MLP, config, lambda _: (qwen2.Qwen2MLP, "forward", doubled(qwen2.Qwen2MLP)), forward),
        (qwen2.Qwen2MLP, config, lambda layer: (layer, "act_fn", lambda a, b: a.tanh() * b), activation),
        (llama.LlamaAttention, other, lambda x: (type(x), "forward", doubled(type(x))), forward),
    ]
    for cls, sizes, change, reason in cases:
        stock = cls(sizes)
        early, late = copy.deepcopy(stock), copy.deepcopy(stock)
        assert [part.reason for part in fp4.convert(late, "off").fusions] == [""]
        unchanged = stock(x).numpy()
        outputs = []
        for layer in (stock, early, late):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(*change(layer))
                if layer is early:
                    assert [part.reason for part in fp4.convert(layer, "off").fusions] == [reason]
                outputs.append(layer(x).numpy())
        assert not np.allclose(outputs[0], unchanged, atol=1e-3)
        np.testing.assert_allclose(outputs[1:], [outputs[0]] * 2, atol=1e-4, err_msg=reason)
    for cls, options in ((LoRALinear, {"r": 2}), (paddle.nn.Linear, {})):
        with mock.patch.object(cls, "forward", doubled(cls)):
            assert "own forward" in fp4.convert(cls(8, 8, **options)).entries[0].reason


def test_a_patched_or_subclassed_layer_runs_as_written_and_is_reported():
    forked(changed_parents)


def released_pickles():
    path = Path(__file__).parents[1] / "vectors" / "paddlenlp_layers_v1.pkl"
    x, stored, report, arguments = pickle.loads(path.read_bytes())
    for output, keys, layer in stored:
        y = layer(paddle.to_tensor(x, stop_gradient=False))
        y.sum().backward()
        if isinstance(layer, fp4.nn.QuantizedLinear):
            assert_opened_whole(layer, x, output, y.numpy())
        else:
            np.testing.assert_allclose(y.numpy(), output, atol=1e-5, err_msg=type(layer).__name__)
        assert list(layer.state_dict()) == keys
    mlp = stored[0][2]
    assert mlp.forward.fusable() and mlp.forward.checkpoint_lvl == 1
    assert "Fused 1 of 1" in str(report) and dataclasses.replace(arguments).fp4_recipe == "nvfp4"


def test_what_the_second_release_pickled_still_runs():
    forked(released_pickles)
