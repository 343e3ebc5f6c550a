"""Compares exports' losses in transformers, which needs an environment of its own, with ours."""

import json
import subprocess
import venv
from pathlib import Path

import pytest

PACKAGES = ["torch==2.13.0", "transformers==5.27.1", "compressed-tensors==0.21.0"]


def python_with_transformers(cache):
    """The environment is kept in pytest's cache."""
    environment = cache.mkdir("transformers")
    python = environment / "bin/python"
    if not python.exists():
        venv.create(environment, with_pip=True, symlinks=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *PACKAGES], check=True)
    return python


def assert_same_losses(python, job, add_our_losses, limit=0.02, **contents):
    job.write_text(json.dumps(contents, default=str))
    subprocess.run([python, Path(__file__).with_name("loss_in_transformers.py"), job], check=True)
    add_our_losses(job)
    cases = json.loads(job.read_text())["cases"]
    for case in cases:
        print(f"{case['export']}: {case['their_loss']:.4f} in transformers, {case['our_loss']:.4f} here")
    for case in cases:
        assert not case["unmatched"] and case["their_tokens"] == case["our_tokens"], case
        assert case["their_loss"] == pytest.approx(case["our_loss"], abs=limit), case["export"]
    return cases
