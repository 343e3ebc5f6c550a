"""transformers, vLLM and `inspect` load real models' exports, and get our loss."""

import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from harness.launcher import rank_environment
from paddle_fp4.exporting import export
from paddle_fp4.integrations.hub import find_model
from tests.cli.commands import paddle_fp4
from tests.exporting import readers
from tests.exporting.folders import as_trained, is_linear, make_model, save_model
from tests.exporting.in_transformers import add_their_losses, assert_same_losses

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600), pytest.mark.usefixtures("fast_matmul")]

HERE = Path(__file__).parent
RECIPES = ["fp4", "fp8", "msamp", "mxfp4", "nvfp4", "nvfp4_qat", "off"]
FOUR_BIT = ["fp4", "nvfp4", "nvfp4_qat"]
TEXT = topics["async"]
MIXED = {"down_proj": "fp8", "layers.0": "off", "o_proj": "mxfp4"}


@pytest.fixture(scope="module")
def check(tmp_path_factory):

    def add_ours(job):
        subprocess.run([sys.executable, HERE / "loss_in_paddle.py", job], env=rank_environment(), check=True)

    def check(cases, length, limit=0.02, text=TEXT):
        job = tmp_path_factory.mktemp("job") / "job.json"
        return assert_same_losses(job, add_ours, limit, text=text, length=length, cases=cases)

    return check


def exported(model, folder, recipe, overrides=None, ranks=1, asked=True, vllm=False):
    options = ",".join(f"{pattern}={other}" for pattern, other in reversed((overrides or {}).items()))
    text = f"{recipe}:overrides={options}" if options else recipe
    summary = export(model, folder, text if asked else None, vllm=vllm)
    case = {"model": model, "export": folder, "recipe": recipe, "overrides": overrides or {}, "ranks": ranks}
    return case | {"summary": summary}


@pytest.fixture(scope="module")
def pretrained(check, tmp_path_factory):
    """SmolLM2's default exports, by recipe. Each has our loss in transformers."""
    model, root = find_model("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path_factory.mktemp("pretrained")
    cases = check([exported(model, root / recipe, recipe) for recipe in RECIPES], 256)
    return dict(zip(RECIPES, cases, strict=True))


@pytest.fixture(scope="module")
def trained(check, tmp_path_factory):
    """The same for small models that `train` made on two ranks."""
    root = tmp_path_factory.mktemp("trained")
    options = ["--nproc", 2, "--steps", 30, "--num_hidden_layers", 2, "--global_batch_size", 2]
    paddle_fp4(
        "compare", "--recipes", ",".join(RECIPES), *options, "--output-dir", root / "runs", timeout=3000
    )
    cases = {
        name: exported(root / "runs" / recipe / "model", root / name, recipe, ranks=2, asked=False, vllm=vllm)
        for name, recipe, vllm in [
            *((recipe, recipe, False) for recipe in RECIPES),
            ("fp8-vllm", "fp8", True),
        ]
    }
    return dict(zip(cases, check(list(cases.values()), 128), strict=True))


@pytest.fixture(scope="module")
def losses_in_vllm(pretrained, trained):
    cases = {("pretrained", name): pretrained[name] for name in [*FOUR_BIT, "fp8", "mxfp4"]}
    cases |= {("trained", name): trained[name] for name in [*FOUR_BIT, "mxfp4", "fp8-vllm"]}
    results = readers.in_vllm({key: case | {"tokens": case["our_tokens"]} for key, case in cases.items()})
    for key, result in results.items():
        print(f"{cases[key]['export']}: {result['loss']:.4f} in vLLM")
    return {key: (result["loss"], cases[key]["our_loss"]) for key, result in results.items()}


def test_vllm_gets_our_losses(losses_in_vllm):
    for key, (theirs, ours) in losses_in_vllm.items():
        assert theirs == pytest.approx(ours, abs=0.03), key


@pytest.mark.parametrize("recipe", FOUR_BIT)
def test_a_pretrained_model_is_small_and_all_readers_agree(pretrained, losses_in_vllm, tmp_path, recipe):
    case = pretrained[recipe]
    size = sum(path.stat().st_size for path in Path(case["export"]).iterdir())
    (tmp_path / "text.txt").write_text(TEXT)
    done = paddle_fp4("inspect", case["export"], "--data", tmp_path / "text.txt", "--tokens", 256, "--json")
    inspected = json.loads(done.stdout)["recipes"]["off"]["loss"]
    print(f"{case['export']}: {size / 1e6:.1f} MB, {inspected:.4f} in inspect")
    losses = [losses_in_vllm["pretrained", recipe][0], case["their_loss"], inspected]
    assert case["summary"]["layers"] == {"nvfp4": 210} and size < 120e6
    assert max(losses) - min(losses) < 0.03


@pytest.mark.parametrize("recipe", FOUR_BIT)
def test_a_run_on_two_ranks_is_exact_in_4_bits(trained, recipe):
    summary = trained[recipe]["summary"]
    assert summary["layers"] == {"nvfp4": 14} and summary["notes"] == []


def test_a_pretrained_model_with_calibrated_activations(check, tmp_path):
    model, text = find_model("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "text.txt"
    text.write_text(topics["types"])
    options = ["--recipe", "nvfp4_qat", "--activations", "--data", text, "--tokens", 1024]
    paddle_fp4("export", model, *options, "--output-dir", tmp_path / "out")
    assert sum(path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors")) < 120e6
    case = {"model": model, "export": tmp_path / "out", "recipe": "nvfp4_qat", "overrides": {}, "ranks": 1}
    check([case], 2048, 0.05, topics["execmodel"] + topics["compound"])


@pytest.mark.parametrize("family", ["qwen3_moe", "ernie4_5_moe"])
def test_mixtures_of_experts(tmp_path, family):
    """Against transformers itself, on a plain model that holds the weights that training multiplies."""
    tensors, model = make_model(tmp_path / "model", family), tmp_path / "model"
    recipes = {"fp8": "nvfp4_qat:overrides=experts=fp8", "nvfp4_qat": "nvfp4_qat"}
    cases = []
    for of_experts, recipe in recipes.items():
        served, plain = tmp_path / of_experts, tmp_path / f"{of_experts}-plain"
        export(model, served, recipe)
        export(model, plain, "off")
        rounded = {
            name: as_trained(name, tensors[name], of_experts if ".experts." in name else "nvfp4_qat").copy()
            for name in filter(is_linear, tensors)
        }
        save_model(plain, tensors | rounded)
        cases += [{"export": str(served)}, {"export": str(plain)}]
    (job := tmp_path / "job.json").write_text(json.dumps({"text": TEXT, "length": 64, "cases": cases}))
    add_their_losses(job)
    cases = json.loads(job.read_text())["cases"]
    for served, plain in (cases[:2], cases[2:]):
        assert not served["unmatched"] and served["their_loss"] == pytest.approx(
            plain["their_loss"], abs=0.01
        )


def test_qwen2_with_several_formats(check, tmp_path):
    make_model(tmp_path / "model", "qwen2")
    check([exported(tmp_path / "model", tmp_path / "mixed", "nvfp4", MIXED)], 64)
