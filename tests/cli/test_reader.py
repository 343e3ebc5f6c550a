"""The models that `inspect` and `train` build under PaddleNLP, against transformers."""

import json
import os
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from harness.launcher import PADDLENLP, call
from paddle_fp4.exporting import export, write
from tests import reading
from tests.cli.commands import paddle_fp4, train_all
from tests.exporting.folders import decode, edit_json, make_model, read_tensors
from tests.exporting.test_pickles import Calls
from tests.reading import LETTERS, SETTINGS, TEXT, TOKENS, byte_tokenizer, edit_tensors, loss_of
from tests.serving import in_serving

UP, FIRST = "model.layers.1.mlp.up_proj", 1
EXPORTS = ("nvfp4_qat", "mxfp4", "fp8", "nvfp4:overrides=down_proj=fp8:keep_first=1")
# Keys of a config, or a change to the tensors; and what the refusal names.
DAMAGE = {
    "missing": (lambda t: t.pop(f"{UP}.weight"), "layers.1.mlp.up_proj.weight is missing"),
    "no head": (lambda t: t.pop("lm_head.weight"), "lm_head.weight is missing"),
    "extra": (lambda t: t.update({"score.weight": t["lm_head.weight"].copy()}), "score.weight is no part"),
    "bias": (lambda t: t.update({f"{UP}.bias": np.ones(128, "f4")}), "up_proj.bias is stored"),
    "turned": (lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"].T.copy()}), "up_proj.weight has shape"),
    "integers": (lambda t: t.update({f"{UP}.weight": np.ones((128, 64), "i1")}), "stored as int8"),
    "no bias": ({"mlp_bias": True}, "down_proj.bias is missing"),
    "fewer blocks": ({"num_hidden_layers": 1}, "layers.1.input_layernorm.weight is no part"),
    "narrow llama": ({"head_dim": 8}, "head_dim=8. It must be 16"),
    "no base": ({"rope_parameters": {"rope_theta": None}}, "rope_theta=None"),
    "no family": ({"model_type": None}, "has no model_type"),
    "partial": ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
    "nested": ({"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, "full_attention"),
    "no factor": ({"rope_scaling": {"rope_type": "linear"}}, "factor=None"),
    "unknown rope": ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type='longrope'"),
    "text": ({"rms_norm_eps": "1e-5"}, "rms_norm_eps='1e-5'"),
    "foreign": ({"quantization_config": {"quant_method": "awq"}}, "quant_method='awq'"),
}


def make_exports(root):
    """Each export, and for some a plain folder of the weights that its bytes stand for."""
    folders = {}
    for recipe in EXPORTS:
        out, plain = root / f"export-{recipe}", root / f"decoded-{recipe}"
        export(root / "plain", out, recipe)
        make_model(plain, "llama")
        reading.write(plain, decode(out))
        folders |= {out.name: out, plain.name: plain}
    # Far below the true inputs, so that a reader that took its own scales would show.
    amaxes = {name.removesuffix(".weight"): 0.3 for name in read_tensors(root / "plain") if "_proj" in name}
    for layout in ("compressed-tensors", "modelopt"):
        folders[layout] = root / layout
        arguments = {"base": None, "tokenizer": None, "vllm": False, "overwrite": False, "activations": True}
        write(root / "plain", root / layout, "nvfp4_qat", **arguments, format=layout, calibrate=amaxes.items)
    folders["adapter"] = shutil.copytree(root / "export-nvfp4_qat", root / "adapter")
    folders["adapter and inputs"] = shutil.copytree(root / "compressed-tensors", root / "adapter and inputs")
    draw = np.random.default_rng(0).normal
    factors = {"lora_A": draw(0, 0.2, (4, 64)), "lora_B": draw(0, 0.2, (128, 4))}
    for name in ("adapter", "adapter and inputs"):
        (place := root / name / "adapter").mkdir()
        tensors = {f"base_model.model.{UP}.{role}.weight": x.astype("f4") for role, x in factors.items()}
        save_file(tensors, place / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": [UP]}
        (place / "adapter_config.json").write_text(json.dumps(config))
    return folders


def with_tokenizer(root, name, tokenizer):
    make_model(root / name, "llama")
    tokenizer.save(str(root / name / "tokenizer.json"))
    return root / name


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("reader")


@pytest.fixture(scope="module")
def folders(root):
    folders = {
        name: reading.make_with(root / name, family, keys) for name, (family, keys, _) in SETTINGS.items()
    }
    folders |= reading.make_layouts(root) | make_exports(root)
    for name, (damage, _) in DAMAGE.items():
        make_model(folder := root / name, "llama")
        if callable(damage):
            edit_tensors(folder, damage)
        else:
            edit_json(folder / "config.json", **damage)
        folders[name] = folder
    padding = byte_tokenizer()
    padding.enable_padding(length=512, pad_id=0, pad_token=LETTERS[0])
    padding.enable_truncation(8)
    tokenizers = {
        "padded": padding,
        "first": byte_tokenizer(first=FIRST),
        "other": byte_tokenizer(LETTERS[::-1]),
    }
    tokenizers["too large"] = byte_tokenizer(first=256)
    return folders | {name: with_tokenizer(root, name, each) for name, each in tokenizers.items()}


@pytest.fixture(scope="module")
def ours(root, folders):
    (root / "short.txt").write_text(TEXT[:20])
    cases = {name: [folder] for name, folder in folders.items()}
    cases["short"] = [folders["padded"], "--data", root / "short.txt"]
    cases["kl"] = [folders["export-mxfp4"], "--reference", folders["plain"]]
    cases["decoded kl"] = [folders["decoded-mxfp4"], "--reference", folders["plain"]]
    cases["export as reference"] = [folders["decoded-mxfp4"], "--reference", folders["export-mxfp4"]]
    cases["other reference"] = [folders["padded"], "--reference", folders["other"]]
    cases["recipes"] = [folders["export-mxfp4"], "--recipes", "fp8"]
    return call(reading.inspect_each, cases, root, nproc=1, preload=PADDLENLP)[0]


@pytest.fixture(scope="module")
def theirs(folders):
    names = [name for name, (*_, refusal) in SETTINGS.items() if not refusal]
    names += ["tied", "compressed-tensors", "export-nvfp4_qat", "adapter", "adapter and inputs"]
    cases = {name: (folders[name], TOKENS) for name in names}
    return in_serving(
        reading.losses_in_transformers, cases | {"first": (folders["first"], [FIRST, *TOKENS[:-1]])}
    )


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_applied_as_in_transformers_or_refused_by_name(ours, theirs, name):
    if refusal := SETTINGS[name][2]:
        assert "PaddleFormers" in ours[name] and (
            refusal in ours[name] or name in ("ernie's defaults", "qwen3")
        )
    else:
        assert loss_of(ours[name]) == pytest.approx(theirs[name], abs=1e-5)


def test_those_settings_change_the_loss(theirs):
    names = ("plain", "newer base", "older linear", "newer llama3", "both bases", "unused window")
    assert np.diff(sorted(theirs[name] for name in names)).min() > 1e-4


@pytest.mark.parametrize(
    ("name", "same"), [("shards", "plain"), ("no label", "plain"), ("head alone", "tied")]
)
def test_the_files_may_be_laid_out_in_any_way(ours, theirs, name, same):
    assert loss_of(ours[name]) == pytest.approx(theirs[same], abs=1e-5)


@pytest.mark.parametrize("name", DAMAGE)
def test_a_model_that_is_not_what_its_config_says_is_refused_by_name(ours, name):
    assert DAMAGE[name][1] in ours[name]


@pytest.mark.parametrize("recipe", EXPORTS)
def test_an_export_has_the_loss_of_the_weights_that_it_holds(ours, recipe):
    assert loss_of(ours[f"export-{recipe}"]) == pytest.approx(loss_of(ours[f"decoded-{recipe}"]), abs=1e-6)


def test_an_exports_input_scales_and_adapter_are_applied(ours, theirs):
    names = ("export-nvfp4_qat", "compressed-tensors", "adapter", "adapter and inputs")
    assert np.diff(sorted(theirs[name] for name in names)).min() > 0.005
    for name in names:
        assert loss_of(ours[name]) == pytest.approx(theirs[name], abs=1e-3), name
    assert loss_of(ours["modelopt"]) == loss_of(ours["compressed-tensors"])
    assert ours["adapter and inputs"]["served"] == {"quantized_inputs": 14, "adapted_layers": 1}


def test_an_export_has_a_kl_from_a_reference_and_takes_no_recipe(ours):
    kl, decoded, back = (
        ours[name]["recipes"]["off"]["kl"] for name in ("kl", "decoded kl", "export as reference")
    )
    assert kl == pytest.approx(decoded, rel=1e-4) and kl > 0.01 and back < 1e-6
    assert "is an export" in ours["recipes"] and "another tokenizer" in ours["other reference"]


def test_text_is_read_as_a_server_reads_a_prompt(ours, theirs):
    assert loss_of(ours["padded"]) == loss_of(ours["plain"]) and ours["short"]["tokens"] == 20
    assert loss_of(ours["first"]) == pytest.approx(theirs["first"], abs=1e-5)
    assert "token 256, and the model has vocab_size=256" in ours["too large"]


def test_a_fifo_is_read_once_and_its_records_are_seen(folders, ours, tmp_path):
    os.mkfifo(pipe := tmp_path / "text")
    threading.Thread(target=pipe.write_text, args=(json.dumps({"text": TEXT}),), daemon=True).start()
    done = paddle_fp4("inspect", folders["export-fp8"], "--data", pipe)
    assert done.stdout == f"Loss on 64 tokens, as served: {loss_of(ours['export-fp8']):.3f}\n"


def _windows_of_calibration(request, scratch):
    from paddlenlp.transformers import LlamaForCausalLM

    from paddle_fp4.cli.tasks import Worker, calibration

    seen, stock = [], LlamaForCausalLM.forward

    def forward(model, tokens, **named):
        seen.extend(tokens.tolist())
        return stock(model, tokens, **named)

    LlamaForCausalLM.forward = forward
    calibration.run(request, Worker(0, scratch))
    return seen


def test_every_window_of_calibration_starts_as_a_prompt_does(folders, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    request = {"model": str(folders["first"]), "base": None, "library": "paddlenlp"}
    request |= {"data": str(tmp_path / "text.txt"), "tokens": 150}
    (windows,) = call(_windows_of_calibration, request, tmp_path, nproc=1, preload=PADDLENLP)
    text = TEXT.encode()[:150]
    assert windows == [[FIRST, *text[start : start + 63]] for start in (0, 63, 126)]


@pytest.fixture(scope="module")
def runs(root, folders):
    def start(name, **keys):
        return {"model_name_or_path": str(folders[name]), "fp4_recipe": "off", "max_steps": 2} | keys

    (folders["first"] / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    runs = {
        name: start(name)
        for name in ("older base", "newer base", "older linear", "newer llama3", "head alone")
    }
    runs |= {"first": start("first", save_steps=1), "lora": start("plain", lora=True)}
    runs["resumed"] = start("first", resume_from_checkpoint=str(root / "runs/first/checkpoint-1"))
    runs["refused rope"] = start("newer base", resume_from_checkpoint=str(root / "runs/first/checkpoint-1"))
    runs["gpt"] = {"model_type": "gpt", "lora": True, "fp4_recipe": "off", "learning_rate": 0.02}
    runs |= {f"refused {name}": start(name) for name in ("yarn", "missing", "export-fp8")}
    runs["refused teacher"] = start("padded", fp4_distill=str(folders["other"]))
    runs["refused teacher of bytes"] = start("plain", fp4_distill=str(folders["other"]))
    runs["taught"] = start("padded", fp4_distill=str(folders["plain"]))
    (root / "runs").mkdir()
    return train_all(root / "runs", runs)


def test_train_reads_a_model_by_the_same_rules(runs):
    assert runs["newer base"]["losses"] == runs["older base"]["losses"]
    assert "has rope_theta=10000.0, and this run has 50.0" in runs["refused rope"]["error"]
    for name, words in (
        ("yarn", "yarn"),
        ("missing", "up_proj.weight is missing"),
        ("export-fp8", "is an export"),
    ):
        assert words in runs[f"refused {name}"]["error"]


@pytest.mark.parametrize(
    ("name", "theta", "scaling"),
    [("newer base", 50, None), ("older linear", 1e4, "linear"), ("newer llama3", 50, "llama3")],
)
def test_a_rope_outlives_training_and_the_export(runs, tmp_path, name, theta, scaling):
    export(runs[name]["output_dir"], tmp_path / "out", "off")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["rope_theta"], config.get("rope_scaling", {}).get("rope_type")) == (theta, scaling)


def test_an_adapter_that_an_export_keeps_is_the_one_that_was_trained(runs, tmp_path):
    run = runs["lora"]["output_dir"]
    export(run, tmp_path / "kept", "off", keep_adapter=True)
    cases = {"kept": [tmp_path / "kept", "--reference", run]}
    kept = call(reading.inspect_each, cases, tmp_path, nproc=1, preload=PADDLENLP)[0]["kept"]
    assert kept["served"]["adapted_layers"] == 14 and kept["recipes"]["off"]["kl"] < 1e-6


def test_a_gpt_and_its_adapter_are_read_as_strictly(runs, tmp_path):
    run, damaged = Path(runs["gpt"]["output_dir"]), tmp_path / "damaged"
    shutil.copytree(run / "lora_base_model", damaged)
    state = paddle.load(str(damaged / "model_state.pdparams"))
    del state["gpt.decoder.layers.1.linear1.bias"]
    paddle.save(state, str(damaged / "model_state.pdparams"))
    cases = {"adapter": [run], "base": [run / "lora_base_model"], "damaged": [damaged]}
    (results,) = call(reading.inspect_each, cases, tmp_path, nproc=1, preload=PADDLENLP)
    assert loss_of(results["adapter"]) < loss_of(results["base"]) - 0.1
    assert "layers.1.linear1.bias is missing" in results["damaged"]


def test_a_resume_runs_no_code_from_its_checkpoint(runs, folders, tmp_path):
    cases = {}
    for name in ("model_state.pdparams", "optimizer.pdopt", "scheduler.pdparams", "rng_state.pth"):
        checkpoint = shutil.copytree(Path(runs["first"]["output_dir"], "checkpoint-1"), tmp_path / name)
        assert (checkpoint / name).is_file()
        (checkpoint / name).write_bytes(pickle.dumps(Calls(os.mkdir, str(tmp_path / "ran"))))
        cases[f"refused {name}"] = {"resume_from_checkpoint": str(checkpoint)}
    refusals = train_all(
        tmp_path, {n: k | {"model_name_or_path": str(folders["first"])} for n, k in cases.items()}
    )
    assert all(f"{name[8:]}: it would run" in refusals[name]["error"] for name in cases)
    assert not (tmp_path / "ran").exists()


def test_a_fine_tune_has_a_lower_learning_rate(runs):
    def rate(name):
        return json.loads(Path(runs[name]["output_dir"], "run_config.json").read_text())["learning_rate"]

    assert (rate("first"), rate("lora")) == (5e-5, 5e-4)


def test_each_save_has_the_starting_models_other_files_and_resumes_on_the_same_prompts(runs, folders):
    for save in (Path(runs["first"]["output_dir"], name) for name in ("model", "checkpoint-1")):
        assert json.loads((save / "generation_config.json").read_text())["eos_token_id"] == [2, 7]
        assert json.loads((save / "tokenizer.json").read_text())["post_processor"]["special_tokens"]["<s>"]
    assert runs["resumed"]["losses"] == runs["first"]["losses"][1:]


def test_a_teacher_with_another_tokenizer_is_refused(runs):
    assert all(
        "another tokenizer" in runs[name]["error"] for name in runs if name.startswith("refused teacher")
    )
    assert runs["taught"]["held_out_kl_before"] == pytest.approx(0, abs=1e-6)
