"""Whole models under the Trainer, in each parallel layout, against one process."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_fp4.cli.train import describe
from paddle_fp4.config.parsers import RECIPES
from tests.cli.commands import metrics, train_all

OFF = {"fp4_recipe": "off"}
MODELS = {
    "llama": {},
    "llama-fused": {"fuse_attention_qkv": True, "fuse_attention_ffn": True},
    "qwen2": {"model_type": "qwen2"},
    "qwen2-fused": {"model_type": "qwen2", "fuse_attention_qkv": True, "fuse_attention_ffn": True},
    "gpt": {"model_type": "gpt"},
    "gpt-fused": {"model_type": "gpt", "fuse_attention_qkv": True},
    "lora": {"lora": True},
}
LINEARS_A_BLOCK = {
    "llama": 7,
    "llama-fused": 4,
    "qwen2": 7,
    "qwen2-fused": 4,
    "gpt": 6,
    "gpt-fused": 4,
    "lora": 7,
}
EACH_MODEL = {
    f"{name}-{r}": keys | {"fp4_recipe": r} for name, keys in MODELS.items() for r in ("off", "fp4")
}
ACCUMULATE = {"gradient_accumulation_steps": 2}
# None of these may change the result of `accumulate`.
SWITCHES = {
    "recompute": ACCUMULATE | {"recompute": True},
    "main_grad": ACCUMULATE | {"bf16": True, "amp_master_grad": True},
    "regather": ACCUMULATE | {"FLAGS_NPU_MC2_Recompute": 1},
    "monitor": ACCUMULATE | {"fp4_monitor": 2},
}
BACKENDS = {name: {"fp4_comm": name, "fp4_wire": 16} for name in ("collective", "pipelined", "peer")}
EIGHT_BITS = {"wire-8": {"fp4_wire": 8}, "collective-auto": {"fp4_comm": "collective"}}
SAVED = {recipe: {"fp4_recipe": recipe} for recipe in RECIPES} | {
    "unified": {"fp4_recipe": "fp8", "unified_checkpoint": True},
    "frozen": {"lora": True, "fp4_freeze": True},
}


def save_and_resume(root, names):
    runs = {}
    for name in names:
        runs[f"{name}-saved"] = SAVED[name] | {"save_steps": 2}
        checkpoint = str(root / f"{name}-saved" / "checkpoint-2")
        runs[f"{name}-resumed"] = SAVED[name] | {"resume_from_checkpoint": checkpoint}
    return runs


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    root = tmp_path_factory.mktemp("one")
    runs = EACH_MODEL | save_and_resume(root, ["fp8", "nvfp4", "frozen"])
    runs |= {"sft": OFF, "sft-accumulate": OFF | ACCUMULATE | {"logging_steps": 3}}
    runs["lean"] = {"fp4_optimizer": True, "fp4_weight_gradient": "fp8", "max_steps": 1}
    runs["refused-heads"] = runs["fp8-resumed"] | {"num_attention_heads": 2}
    runs["tuned"] = {"lora": True, "model_name_or_path": str(root / "llama-off/model"), "max_steps": 1}
    return train_all(root, runs)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    tensor_only = {f"tensor-{name}": keys | {"sequence_parallel": False} for name, keys in EACH_MODEL.items()}
    runs = EACH_MODEL | tensor_only | {"accumulate": ACCUMULATE} | SWITCHES | BACKENDS | EIGHT_BITS
    runs["peer"] = runs["peer"] | {"save_steps": 2, "save_total_limit": 1}
    return train_all(root, runs | save_and_resume(root, SAVED), nproc=2)


def assert_same_losses(run, reference, atol=1e-4):
    np.testing.assert_allclose(run["losses"], reference["losses"], rtol=0, atol=atol)


def assert_quantized_but_close(run, unquantized):
    gap = np.abs(np.divide(run["losses"], unquantized["losses"]) - 1)
    assert 1e-5 < gap.max() < 0.03


def assert_trains_alike(runs, name, reference, linears_a_block):
    assert_same_losses(runs[f"{name}-off"], reference)
    assert_quantized_but_close(runs[f"{name}-fp4"], reference)
    assert runs[f"{name}-fp4"]["converted_layers"] == 2 * linears_a_block


@pytest.mark.parametrize("model", MODELS)
def test_each_model_trains_alike_in_each_layout(one, two, model):
    reference = one[f"{model}-off"]
    for runs, prefix in ((one, ""), (two, ""), (two, "tensor-")):
        assert_trains_alike(runs, prefix + model, reference, LINEARS_A_BLOCK[model])


@pytest.mark.slow
def test_tensor_and_data_parallelism_together(one, tmp_path):
    models = ("llama", "qwen2-fused", "gpt-fused")
    runs = {name: keys for name, keys in EACH_MODEL.items() if name.rpartition("-")[0] in models}
    runs = train_all(tmp_path, runs | save_and_resume(tmp_path, ["fp8"]), nproc=4, tensor_parallel_degree=2)
    for model in models:
        assert_trains_alike(runs, model, one[f"{model}-off"], LINEARS_A_BLOCK[model])
    assert runs["fp8-resumed"]["losses"] == runs["fp8-saved"]["losses"][2:]


@pytest.mark.parametrize("recipe", [recipe for recipe in RECIPES if recipe != "off"])
def test_each_recipe_trains(two, recipe):
    assert_quantized_but_close(two[f"{recipe}-saved"], two["off-saved"])


@pytest.mark.parametrize("switch", SWITCHES)
def test_switches_leave_the_loss_alone(two, switch):
    assert_same_losses(two[switch], two["accumulate"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_backends_give_the_same_loss(two, backend):
    assert_same_losses(two[backend], two["llama-fp4"])
    assert two["pipelined"]["chunks"] > 1 == two["llama-fp4"]["chunks"]


def test_activations_are_gathered_packed(two):
    assert two["llama-off"]["gathered_bytes"] == 2 * two["llama-off"]["gathered_bf16_bytes"] > 0
    assert 0.25 < two["llama-fp4"]["gathered_bytes"] / two["llama-fp4"]["gathered_bf16_bytes"] < 0.4


def test_the_default_is_fused_and_eight_bits_send_less(two):
    sixteen, eight, auto = (two[name] for name in ("llama-fp4", *EIGHT_BITS))
    assert [run["backends"] for run in (sixteen, eight, auto)] == [
        ["peer at wire=16"],
        ["peer at wire=8"],
        ["collective at wire=8"],
    ]
    # A CPU trains in fp32, where `off` sends twice the bytes of bf16.
    assert two["llama-off"]["sent_bytes"] == 2 * two["llama-off"]["sent_bf16_bytes"] > 0
    assert eight["sent_bf16_bytes"] == sixteen["sent_bf16_bytes"] < sixteen["sent_bytes"]
    assert eight["sent_bytes"] == auto["sent_bytes"] < 0.5 * eight["sent_bf16_bytes"]
    for run in (eight, auto):
        assert_quantized_but_close(run, sixteen)


def test_kept_bytes_are_the_whole_models(one, two):
    stock = one["llama-fp4"]["saved_unconverted_bytes"]
    # Of a block's fp32 matrices of 64 x 256, its linears keep 4. Norms, attention and SwiGLU keep far more.
    assert stock == one["llama-off"]["saved_unconverted_bytes"] > 2 * 10 * (4 * 64 * 256)
    assert 0.7 * stock < one["llama-off"]["saved_bytes"] <= stock
    assert 0.5 * stock < one["llama-fp4"]["saved_bytes"] != one["llama-off"]["saved_bytes"]
    assert two["recompute"]["saved_bytes"] < two["accumulate"]["saved_bytes"] / 4
    assert two["regather"]["saved_bytes"] < two["accumulate"]["saved_bytes"]


def test_parameters_are_counted_before_they_are_packed(one):
    # Embedding and head, 14 linears and 5 norms; each linear's adapter is 256 x 8 twice.
    base, adapters = 16 * 256 * 256 + 5 * 256, 14 * 2 * 256 * 8
    frozen, whole = one["frozen-saved"], one["llama-off"]
    assert (frozen["parameters"], frozen["trainable_parameters"]) == (base + adapters, adapters)
    assert whole["parameters"] == whole["trainable_parameters"] == base
    assert "1.1M parameters, 57,344 of them trained" in describe(frozen)
    assert (frozen["loss_steps"], one["frozen-resumed"]["loss_steps"]) == (4, 2)


def test_the_bytes_a_parameter_follow_the_optimizer(one):
    assert one["llama-off"]["bytes_per_parameter"] == pytest.approx(4 + 4 + 4 + 4, abs=0.01)
    # The embedding and the head, an eighth of the weights, keep fp32 gradients. Each 128 values have a scale.
    fp8 = 1 + 4 / 128
    expected = 4 + (7 * fp8 + 4) / 8 + fp8 + 2
    assert one["lean"]["bytes_per_parameter"] == pytest.approx(expected, abs=0.02)


def test_an_adapter_names_its_base_model(one):
    def base_of(run):
        config = json.loads(Path(run["output_dir"], "model/lora_config.json").read_text())
        return Path(config["base_model_name_or_path"])

    assert base_of(one["tuned"]) == Path(one["llama-off"]["output_dir"], "model")
    assert (base_of(one["lora-fp4"]) / "model_state.pdparams").is_file()


def test_losses_are_means_over_target_tokens(one):
    # With one micro-batch, a step's loss is PaddleNLP's own mean.
    rows = metrics(one["sft"]["output_dir"])
    steps, targets = [row["loss"] for row in rows], [row["target_tokens"] for row in rows]
    assert steps[0] == pytest.approx(np.log(256), abs=0.3) and min(steps) > 2
    assert len(set(targets)) > 1 and max(targets) < 4 * 16
    assert one["sft"]["loss"] == pytest.approx(np.average(steps, weights=targets))
    expected = [np.average(steps[:3], weights=targets[:3]), steps[3], one["sft"]["held_out_loss"]]
    assert_same_losses(one["sft-accumulate"], {"losses": expected})


def test_a_checkpoint_refuses_weights_of_the_same_shapes_but_another_model(one):
    assert "has num_attention_heads=4, and this run has 2" in one["refused-heads"]["error"]


def test_a_resumed_run_equals_the_unbroken_one(one, two):
    for runs in (one, two):
        for name in (name.removesuffix("-saved") for name in runs if name.endswith("-saved")):
            assert runs[f"{name}-resumed"]["losses"] == runs[f"{name}-saved"]["losses"][2:], name


def test_the_first_run_of_a_process_is_not_charged_for_the_backends_self_test(two):
    assert next(iter(two)) == "llama-off"
    assert two["llama-off"]["peak_bytes"] == pytest.approx(two["off-saved"]["peak_bytes"], rel=0.02)


def test_older_checkpoints_give_way_to_a_whole_one(two):
    (kept,) = Path(two["peer"]["output_dir"]).glob("checkpoint-*")
    files = json.loads((kept / "run_record.json").read_text())["files"]
    assert kept.name == "checkpoint-4" and len(files) == len(list(kept.iterdir())) - 1
    assert (
        "fp4_state.rank1of2.npz"
        in json.loads(Path(two["fp8-saved"]["output_dir"], "checkpoint-2/run_record.json").read_text())[
            "files"
        ]
    )


def test_lora_on_a_packed_weight_equals_lora_on_the_whole_one(one, two):
    for runs in (one, two):
        assert runs["frozen-saved"]["losses"] == runs["lora-fp4"]["losses"]


def test_the_monitor_logs_every_layer_at_its_interval(two):
    lines = Path(two["monitor"]["output_dir"], "fp4_monitor.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    assert [row["step"] for row in rows] == [2] * 14 + [4] * 14
    assert all(12 < row["snr_db"] < 40 and 0.01 < row["outlier_share"] < 0.02 for row in rows)
    assert not any(row["non_finite"] for row in rows)
    assert not Path(two["accumulate"]["output_dir"], "fp4_monitor.jsonl").exists()


def test_merged_models_load_in_stock_paddlenlp(one, two):
    runs = [one["llama-off"], two["llama-off"], two["llama-fp4"], two["fp8-saved"], two["unified-saved"]]
    runs += [two["qwen2-fused-fp4"], two["gpt-fp4"]]
    script = Path(__file__).with_name("load_in_stock.py")
    command = [sys.executable, "-I", script, *(Path(run["output_dir"], "model") for run in runs)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    whole, merged, *others = json.loads(done.stdout.splitlines()[-1])
    assert merged == pytest.approx(whole, abs=1e-4)
    # An untrained model, or one with misplaced shards, is near ln 256 = 5.5.
    assert all(loss < 4.9 for loss in [whole, *others]), others


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [{"pipeline_parallel_degree": 2} | ACCUMULATE, {"sharding": "stage1"}],
    ids=["pipeline", "sharding"],
)
def test_pipeline_and_sharding_parallelism(one, tmp_path, layout):
    runs = train_all(tmp_path, {"off": OFF, "fp4": {"fp4_monitor": 2}, "sft": OFF}, nproc=2, **layout)
    assert_same_losses(runs["sft"], one["sft"])
    assert 0 < runs["off"]["saved_bytes"] <= runs["off"]["saved_unconverted_bytes"]
    assert_same_losses(runs["off"], one["llama-off"])
    assert_quantized_but_close(runs["fp4"], one["llama-off"])
