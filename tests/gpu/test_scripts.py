"""The GPU scripts' dry runs, wherever torch is installed."""

import importlib.util
import subprocess
import sys

import pytest

from tests.gpu.devices import ROOT

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="needs torch; its CPU build will do"
)


def dry_run(script, *arguments):
    command = [sys.executable, "-m", f"scripts.{script}", "--dry-run", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_benchmark_passes_its_own_checks():
    assert "## Relative error of the FP8 GEMM's sums" in dry_run("bench_gpu")


def test_training_lowers_the_loss():
    lines = dry_run("train_gpu", "--recipes", "fp4,schedule").splitlines()
    fp4, schedule = ([float(cell) for cell in line.split("|")[2:4]] for line in lines[-2:])
    assert max(fp4 + schedule) < 4  # from log(256) = 5.5
    assert fp4 != schedule
