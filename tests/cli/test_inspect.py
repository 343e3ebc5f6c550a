"""`inspect`, and the choice of what it suggests."""

import json
import re
from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from paddle_fp4.cli import main
from paddle_fp4.cli.tasks.advice import LossAttribution
from paddle_fp4.core.settings import Settings
from tests.cli.commands import paddle_fp4
from tests.exporting.folders import make_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPL = Path("/usr/share/common-licenses/GPL-3")
FIRST = "fp4:compensate=0:clip=0.6"
RECIPES = f"{FIRST},fp4,fp8,nvfp4:skip=*,nvfp4:skip=layers.0,layers.1:keep_last=2,nvfp4:skip=v_proj"


def normalized(rows):
    return rows / np.sqrt(np.square(rows).mean(1, keepdims=True))


def write_model(folder, change=lambda tensors: None):
    """A model that predicts the token that it reads, through its first block's MLP and nothing else."""
    tensors = make_model(folder, "llama", blocks=4)
    for name in tensors:
        if name.endswith(("o_proj.weight", "down_proj.weight")) and "layers.0.mlp" not in name:
            tensors[name] *= 0
        elif "norm" in name:
            tensors[name][:] = 1
    gate, up, down = (tensors[f"model.layers.0.mlp.{kind}_proj.weight"] for kind in ("gate", "up", "down"))
    x = normalized(tensors["model.embed_tokens.weight"])
    # Each token's row of the head points along its last state, so errors lower its logit.
    tensors["lm_head.weight"] = normalized((np.maximum(x @ gate.T, 0) * (x @ up.T)) @ down.T) / 12
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.fixture(scope="module")
def inspected(tmp_path_factory):
    root = tmp_path_factory.mktemp("inspect")
    write_model(root / "model")
    (root / "text.txt").write_text("".join(letter * 16 for letter in "inspects"))
    options = ["--data", "text.txt", "--recipes", RECIPES]
    done = paddle_fp4("inspect", "model", *options, "--json", "--plot", "loss.png", cwd=root)
    return root, json.loads(done.stdout)


def test_each_recipe_gets_its_loss_and_its_snr(inspected):
    _, result = inspected
    off, harsh, fp4, fp8, every_layer, every_block, _ = result["recipes"].values()
    assert every_layer == every_block == off and harsh["loss"] > off["loss"] + 0.1
    (layer,) = (layer for layer in result["layers"] if layer["name"] == "llama.layers.2.self_attn.v_proj")
    snr = layer["snr_db"]
    assert snr["fp8"] > snr["fp4"] + 6 and snr["fp4"] > snr[FIRST] and snr["nvfp4:skip=v_proj"] is None
    assert fp8["median_snr_db"] > fp4["median_snr_db"] + 6


def test_the_kl_is_from_the_unquantized_model_or_from_a_reference(inspected, tmp_path):
    root, result = inspected
    off, harsh, fp4, fp8, *_ = result["recipes"].values()
    assert off["kl"] == 0 < fp8["kl"] < fp4["kl"] < harsh["kl"]
    # To a model that predicts evenly, the KL is log 256 less the reference's entropy.
    write_model(tmp_path / "even", lambda tensors: tensors["lm_head.weight"].fill(0))
    options = ["--data", root / "text.txt", "--recipes", "off", "--json"]
    done = paddle_fp4("inspect", tmp_path / "even", "--reference", root / "model", *options)
    even = json.loads(done.stdout)["recipes"]["off"]
    assert even["loss"] == pytest.approx(np.log(256), abs=1e-5) and 0.5 < even["kl"] < np.log(256)


def test_a_mixture_of_experts_is_refused(tmp_path):
    make_model(tmp_path, "qwen3_moe")
    assert "does not take a mixture of experts" in paddle_fp4("inspect", tmp_path, status=2).stderr


def test_layers_rank_by_their_effect_on_the_loss_and_not_by_their_snr(inspected):
    root, result = inspected
    harmful = {layer["name"] for layer in result["layers"] if layer["loss_share"] > 0}
    assert harmful == {f"llama.layers.0.mlp.{kind}_proj" for kind in ("gate", "up", "down")}
    assert result["blocks"][0] == {"name": "layers.0", "loss_share": pytest.approx(1), "flops_share": 0.25}
    assert (root / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_the_suggestion_is_measured_on_other_text(inspected):
    _, result = inspected
    suggestion = result["suggestion"]
    keys = {"fp4_recipe": "fp4", "fp4_compensate": False, "fp4_clip": 0.6, "fp4_keep_first": 1}
    assert suggestion["keys"] == keys and suggestion["flops_share"] == 0.25 and suggestion["unseen"]
    losses = suggestion["losses"]
    assert losses["suggestion"] == losses["off"] < losses["recipe"]
    assert losses["off"] != result["recipes"]["off"]["loss"]


@pytest.mark.slow
def test_an_adapter_opens_on_its_recorded_base(inspected, tmp_path):
    root, result = inspected
    a, b = (np.random.default_rng(1).normal(0, 0.1, shape).astype("float32") for shape in ((128, 4), (4, 64)))

    def leave_to_the_adapter(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"] -= (a @ b).T

    write_model(tmp_path / "start", leave_to_the_adapter)
    state = {"llama.layers.0.mlp.down_proj.lora_A": a, "llama.layers.0.mlp.down_proj.lora_B": b}
    paddle.save(state, str(tmp_path / "adapter/lora_model_state.pdparams"))
    lora = {"r": 4, "lora_alpha": 4, "target_modules": [".*layers.0.mlp.down_proj"]}
    lora["base_model_name_or_path"] = str(tmp_path / "start")
    (tmp_path / "adapter/lora_config.json").write_text(json.dumps(lora))
    options = ["--data", root / "text.txt", "--recipes", FIRST]
    text = paddle_fp4("inspect", tmp_path / "adapter", *options).stdout
    assert re.search(rf"\| off +\| {result['recipes']['off']['loss']:.3f} ", text)
    lines = "".join(re.findall(r'^  ".*', text, re.MULTILINE))
    assert json.loads(f"{{{lines[:-1]}}}") == result["suggestion"]["keys"] and "recovers 100%" in text


def test_a_budget_must_be_a_share(capsys):
    assert main(["inspect", "model", "--budget", "30"]) == 2 and "0.3 or 30%" in capsys.readouterr().err


def attribution(harms):
    """Ten blocks of equal layers. `harms` maps parts of names to each such layer's harm; others have 1."""
    kinds = ("q_proj", "k_proj", "v_proj", "o_proj", "down_proj")
    names = [f"llama.layers.{block}.{kind}" for block in range(10) for kind in kinds]
    found = {name: max((harm for part, harm in harms.items() if part in name), default=1) for name in names}
    return LossAttribution(found, dict.fromkeys(names, 1)), names


@pytest.mark.parametrize(
    ("harms", "budget", "keys"),
    [
        ({"down": 9, ".4.": 5}, 0.3, {"fp4_skip": ("down_proj", "layers.4")}),
        ({".0.": 9, ".9.": 8, ".8.": 7}, 0.3, {"fp4_keep_first": 1, "fp4_keep_last": 2}),
        ({"v_proj": 9, "o_proj": 2}, 0.6, {"fp4_skip": ("q_proj", "k_proj", "v_proj")}),
        ({"down": 9}, 0.05, {}),
    ],
)
def test_the_best_kinds_and_blocks_fill_the_budget(harms, budget, keys):
    assert attribution(harms)[0].suggest(set(), budget, Settings()) == keys


def test_what_is_already_spared_stays_and_counts_against_the_budget():
    book, names = attribution({".1.": 9, ".5.": 8})
    spared = {name for name in names if "o_proj" in name or ".0." in name}
    keys = book.suggest(spared, 0.4, Settings(skip=("o_proj",), keep_first=1))
    assert keys == {"fp4_skip": ("o_proj",), "fp4_keep_first": 2}


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.skipif(not GPL.exists(), reason=f"the text is Debian's {GPL}")
@pytest.mark.usefixtures("fast_matmul")
def test_on_a_pretrained_model_the_suggestion_helps_on_another_text():
    def inspect(*options):
        return json.loads(paddle_fp4("inspect", MODEL, *options, "--json", timeout=3000).stdout)

    suggestion = inspect("--recipes", "nvfp4")["suggestion"]
    options = {key[4:]: value for key, value in suggestion["keys"].items() if key != "fp4_recipe"}
    options["skip"] = ",".join(options.get("skip", ()))
    suggested = ":".join(["nvfp4", *(f"{key}={value}" for key, value in options.items())])
    recipes = inspect("--data", GPL, "--recipes", f"nvfp4,{suggested},fp4,fp4:compensate=0")["recipes"]
    off, before, after = (recipes[name]["loss"] for name in ("off", "nvfp4", suggested))
    print(suggestion, recipes)
    assert suggestion["flops_share"] <= 0.3 and before - after >= (before - off) / 3
    # The reference figures come from a simulation of the recipe in PyTorch.
    assert off == pytest.approx(2.571, abs=0.05) and recipes["fp4"]["loss"] == pytest.approx(3.037, abs=0.05)
    assert recipes["fp4"]["median_snr_db"] > recipes["fp4:compensate=0"]["median_snr_db"] + 6
