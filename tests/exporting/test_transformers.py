"""transformers loads the exports and gets our loss."""

import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from harness.launcher import rank_environment
from paddle_fp4.exporting import export
from paddle_fp4.integrations.hub import find_model
from tests.cli.commands import paddle_fp4
from tests.exporting.folders import make_model
from tests.exporting.in_transformers import assert_same_losses, python_with_transformers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

HERE = Path(__file__).parent
RECIPES = ["fp4", "fp8", "msamp", "mxfp4", "nvfp4", "off"]
MIXED = {"down_proj": "fp8", "layers.0": "off", "o_proj": "mxfp4"}


@pytest.fixture(scope="module")
def check(request, tmp_path_factory):
    python = python_with_transformers(request.config.cache)

    def add_ours(job):
        subprocess.run([sys.executable, HERE / "loss_in_paddle.py", job], env=rank_environment(), check=True)

    def check(cases, length):
        job = tmp_path_factory.mktemp("job") / "job.json"
        assert_same_losses(python, job, add_ours, text=topics["async"], length=length, cases=cases)

    return check


def exported(model, folder, recipe, overrides=None, ranks=1, asked=True, vllm=False):
    options = ",".join(f"{pattern}={other}" for pattern, other in reversed((overrides or {}).items()))
    text = f"{recipe}:overrides={options}" if options else recipe
    print(folder, *export(model, folder, text if asked else None, vllm=vllm)["notes"], sep="\n  ")
    return {"model": model, "export": folder, "recipe": recipe, "overrides": overrides or {}, "ranks": ranks}


def test_a_pretrained_model(check, tmp_path):
    model = find_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    check([exported(model, tmp_path / recipe, recipe) for recipe in RECIPES], 256)


def test_models_trained_on_two_ranks(check, tmp_path):
    runs = tmp_path / "runs"
    options = ["--nproc", 2, "--steps", 30, "--num_hidden_layers", 2, "--global_batch_size", 2]
    paddle_fp4("compare", "--recipes", ",".join(RECIPES), *options, "--output-dir", runs, timeout=3000)
    cases = [
        exported(runs / name / "model", tmp_path / f"{name}-{vllm}", name, ranks=2, asked=False, vllm=vllm)
        for name in RECIPES
        for vllm in ((False, True) if name in ("fp4", "nvfp4") else (False,))
    ]
    check(cases, 128)


def test_qwen2_with_several_formats(check, tmp_path):
    make_model(tmp_path / "model", "qwen2")
    check([exported(tmp_path / "model", tmp_path / "mixed", "nvfp4", MIXED)], 64)
