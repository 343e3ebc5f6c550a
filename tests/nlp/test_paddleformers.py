"""PaddleFormers' pins clash with PaddleNLP's, so this runs in an environment of its own: `pytest -m slow`."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from harness.launcher import launch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        importlib.util.find_spec("paddleformers") is None, reason="paddleformers is not installed"
    ),
]


def test_a_paddleformers_llama_trains_in_fp4(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        f"fp4_recipe: fp4\nfp4_monitor: 3\noutput_dir: {tmp_path}\ndevice: cpu\n"
        "tensor_model_parallel_size: 2\n"
        # PaddleFormers 1.2.0 needs AMP for both of these.
        "amp_master_grad: false\nmax_grad_norm: 0\n"
        "max_steps: 3\nlogging_steps: 1\nlearning_rate: 1e-3\ndisable_tqdm: true\nreport_to: none\n"
    )
    script = Path(__file__).parent / "ranks" / "paddleformers_script.py"
    log = launch(sys.executable, "-m", "paddle_fp4", "run", script, config).rank_logs[0]
    assert "Converted 7 of 7 linear layers to fp4" in log and "FP4 layers at step 3" in log
    first, _, last = map(float, re.findall(r"\bloss: ([\d.]+)", log))
    assert last < first
