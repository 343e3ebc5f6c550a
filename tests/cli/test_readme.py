"""The README's scripts. Its quick start needs PaddleFormers, and is in tests/formers."""

import subprocess

import pytest

from harness.launcher import ROOT, rank_environment
from paddle_fp4.config import files
from paddle_fp4.config.keys import split_config
from paddle_fp4.core.settings import Settings
from paddle_fp4.exporting import export
from tests.readme import code_blocks, commands_with


@pytest.mark.parametrize("language", ["bash", "yaml", "python"])
def test_both_readmes_have_the_same_code(language):
    assert code_blocks(language, "README_cn.md") == code_blocks(language, "README.md") != []


def test_the_install_commands_are_those_that_the_quick_start_runs():
    assert commands_with("paddleformers-cli train")[:2] in code_blocks("bash")


def test_the_config_asks_for_dge_and_mc2(tmp_path):
    (lines,) = code_blocks("yaml")
    (tmp_path / "config.yaml").write_text("\n".join(lines))
    ours, others = split_config(files.read_config(tmp_path / "config.yaml"))
    assert Settings.parse(ours).recipe.dge and ours["npu_mc2"] is True and not others


@pytest.mark.slow
def test_the_scripts_run_and_the_trained_model_exports_in_four_bits(tmp_path):
    def run(script, *arguments):
        command = [ROOT / script, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=rank_environment(), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    train, test = commands_with("scripts/train.sh")
    assert "tensor and sequence parallel 2" in run(train, "--steps", 2)
    (trained,) = (tmp_path / "runs").iterdir()
    assert export(trained, tmp_path / "served")["layers"] == {"nvfp4": 28}
    assert "1 passed" in run(test, "tests/cli/test_readme.py", "-k", "install_commands", "--numprocesses", 0)
