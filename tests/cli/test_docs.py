"""The commands and keys in the pages on the command line and on the training libraries."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from harness.launcher import ROOT, rank_environment
from paddle_fp4.cli.ranks import free_ports
from paddle_fp4.config import files
from paddle_fp4.config.keys import split_config
from paddle_fp4.config.options import OPTIONS, key_of
from paddle_fp4.core.settings import Settings
from tests.cli.commands import forking_command

PAGES = {name: (ROOT / "docs" / name).read_text() for name in ("cli.md", "libraries.md")}


def blocks(language):
    return [
        block for page in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)
    ]


def test_every_flag_is_documented():
    keys = (ROOT / "docs/trainer.md").read_text().split("### Which keys")[0]
    documented = {key_of(word) for word in re.findall(r"`(\w+)`", keys)}
    assert documented >= set(OPTIONS)


@pytest.mark.parametrize(
    "name", ["pretrain.json", "sft.yaml", "lora.json", "distill.json", "stock_config.json"]
)
def test_example_configs_ask_for_four_bits(name):
    assert Settings.parse(split_config(files.read_config(ROOT / "examples" / name))[0]).recipe.weight


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("line", "".join(blocks("bash")).replace("\\\n", "").splitlines())
@pytest.mark.usefixtures("fast_matmul")
def test_commands_run(tmp_path, line):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    words = shlex.split(line.replace("23400", str(free_ports(2))))
    program = tmp_path / "paddle-fp4"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(forking_command(words[1]))} "$@"\n')
    program.chmod(0o755)
    words[0] = {"python": sys.executable}.get(words[0], words[0])
    words += {"train": ["--steps", "2"], "compare": ["--steps", "2"], "inspect": ["--tokens", "16"]}.get(
        words[1], []
    )
    env = rank_environment({"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"})
    done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=1700)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
