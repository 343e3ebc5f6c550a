"""`paddle-fp4 run` on a script that never imports this package."""

import json
import re
import sys

import pytest

from harness.launcher import ROOT, launch
from tests.cli.commands import paddle_fp4

SCRIPT, CONFIG = ROOT / "examples/stock_script.py", ROOT / "examples/stock_config.json"
QUICK = ["--max_steps", 3, "--logging_steps", 1, "--max_seq_length", 16]


def logged_losses(log):
    return [float(loss) for loss in re.findall(r"\bloss: ([\d.]+)", log)]


def test_a_stock_script_trains_on_two_ranks_with_only_its_config_changed(tmp_path):
    assert not re.search(r"paddle_fp4|fp4_", SCRIPT.read_text())
    result = launch(
        sys.executable, "-m", "paddle_fp4", "run", SCRIPT, CONFIG, *QUICK, "--output_dir", tmp_path
    )
    log = result.rank_logs[0]
    assert "Converted 14 of 14 linear layers to fp4" in log and "llama.layers.{0-1}.self_attn.o_proj" in log
    assert log.count("using peer instead of mc2") == 1
    first, _, last = logged_losses(log)
    assert last < first and (tmp_path / "model_state.pdparams").exists()


@pytest.mark.slow
def test_a_yaml_config_and_arguments_reach_the_script_and_the_layers(tmp_path):
    keys = json.loads(CONFIG.read_text()) | {"fp4_recipe": "off", "fp4_skip": ["*o_proj", "*down_proj"]}
    lines = [f"{key.title()}: {value}\r\n" for key, value in (keys | {"weight_decay": 0.0123}).items()]
    (tmp_path / "b.yaml").write_bytes("".join(lines).encode("utf-16"))
    log = paddle_fp4("run", SCRIPT, "b.yaml", "--FLAGS_FP4_RECIPE", "fp8", *QUICK, cwd=tmp_path).stderr
    assert "Converted 10 of 14 linear layers to fp8" in log and re.search(r"weight_decay\s*: 0.0123", log)
    assert len(logged_losses(log)) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fp4_skip", "*"], "no layer was converted"),
        (["--lerning_rate", 1], "nearest valid one is 'learning_rate'"),
    ],
)
def test_mistakes_found_inside_the_script_get_one_line(tmp_path, arguments, message):
    done = paddle_fp4("run", SCRIPT, CONFIG, *arguments, cwd=tmp_path, status=2)
    assert message in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


def test_a_script_without_a_trainer_cannot_be_given_fp4(tmp_path):
    (tmp_path / "helper.py").write_text("")
    (tmp_path / "script.py").write_text("import helper, sys\nprint(__name__, sys.argv[1:])\nsys.exit(0)")
    assert paddle_fp4("run", tmp_path / "script.py", "--a", "b c").stdout == "__main__ ['--a', 'b c']\n"
    assert (
        "built no Trainer"
        in paddle_fp4("run", tmp_path / "script.py", "--fp4_recipe", "fp4", status=2).stderr
    )


def test_the_scripts_own_failure_keeps_its_traceback(tmp_path):
    (tmp_path / "script.py").write_text("raise ValueError('mine')")
    assert "Traceback" in paddle_fp4("run", tmp_path / "script.py", status=1).stderr
