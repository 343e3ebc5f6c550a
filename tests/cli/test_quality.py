"""Loss targets on real runs. They take minutes, and some download SmolLM2-135M: `pytest -m slow`."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness.launcher import ROOT
from tests.cli.commands import losses, paddle_fp4

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600), pytest.mark.usefixtures("fast_matmul")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPL = Path("/usr/share/common-licenses/GPL-3")
needs_gpl = pytest.mark.skipif(not GPL.exists(), reason=f"the text is Debian's {GPL}")


def result_of(*arguments):
    return json.loads(paddle_fp4(*arguments, "--json", cwd=ROOT, timeout=3600).stdout)


def test_layouts_start_and_end_at_the_loss_of_one_process(tmp_path):
    for nproc, degree in ((1, 1), (2, 2), (4, 2)):
        layout = ["--nproc", nproc, "--tensor_parallel_degree", degree, "--output-dir", tmp_path / str(nproc)]
        result_of("train", "--recipe", "off", "--steps", 150, *layout)
        run, reference = losses(tmp_path / str(nproc)), losses(tmp_path / "1")
        # Training amplifies the different order of fp32 sums, so later single steps differ by more.
        np.testing.assert_allclose(run[:25], reference[:25], rtol=0, atol=1e-4)
        assert np.mean(run[-10:]) == pytest.approx(np.mean(reference[-10:]), abs=1e-4)


@needs_gpl
def test_fine_tuning_in_fp4_lowers_the_held_out_loss(tmp_path):
    keys = ["--model", MODEL, "--data", GPL, "--steps", 20, "--learning_rate", 1e-4, "--global_batch_size", 2]
    run = result_of("train", *keys, "--output-dir", tmp_path)
    assert run["held_out_loss"] < run["held_out_loss_before"]


@pytest.mark.parametrize("example", ["sft.yaml", "lora.json"])
def test_the_fine_tuning_examples_learn(example, tmp_path):
    run = result_of("train", f"examples/{example}", "--output-dir", tmp_path)
    assert run["held_out_loss"] < run["held_out_loss_before"]
