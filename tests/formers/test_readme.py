"""The README's quick start, line by line, and vLLM's loader on the folder that it serves."""

import json
import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer

from harness.launcher import ROOT, rank_environment
from tests.cli.test_enable import Environment
from tests.exporting.readers import in_vllm
from tests.formers import runs
from tests.readme import commands_with

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.usefixtures("fast_matmul")]


def installed_environment(folder):
    """What `pip install ".[cpu,formers]"` gives: this environment's packages, and their commands."""
    environment = Environment(folder, ROOT, sysconfig.get_path("purelib"))
    scripts = Path(sysconfig.get_path("scripts"))
    commands = {name: [scripts / name] for name in ("hf", "paddleformers-cli")}
    for name, arguments in (commands | {"paddle-fp4": ["-m", "paddle_fp4"]}).items():
        program = folder / "bin" / name
        program.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, [environment.python, *arguments]))} "$@"\n')
        program.chmod(0o755)
    return environment


def test_the_quick_start_ends_in_a_four_bit_model_that_vllm_reads(tmp_path):
    install, *commands = commands_with("paddleformers-cli train")
    assert install == 'pip install ".[cpu,formers]"'  # the extras of the environment that runs this test
    environment = installed_environment(tmp_path / "venv")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    variables = runs.launcher_variables(environment) | {"PYTHONPATH": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    log = ""
    for command in commands:
        command += " max_steps=3" if "paddleformers-cli" in command else ""
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=rank_environment(variables), capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        log += done.stdout
    assert "Converted 210 of 210 linear layers to nvfp4_qat" in log
    first, _, last = runs.losses(log)
    assert last < first

    served = tmp_path / re.search(r"`vllm serve (\S+)`", (ROOT / "README.md").read_text())[1]
    assert sum(path.stat().st_size for path in served.glob("*.safetensors")) < 120e6
    text = tmp_path / "text.txt"
    text.write_text(topics["async"])
    words = "inspect", served, "--data", text, "--tokens", 128, "--json"
    inspected = json.loads(environment.check("-m", "paddle_fp4", *words))
    tokens = Tokenizer.from_file(os.fspath(served / "tokenizer.json")).encode(topics["async"]).ids[:128]
    loss = in_vllm({"served": {"export": served, "tokens": tokens}})["served"]["loss"]
    assert loss == pytest.approx(inspected["recipes"]["off"]["loss"], abs=0.03)
