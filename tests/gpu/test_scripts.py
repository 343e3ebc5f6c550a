"""The GPU scripts' dry runs, wherever torch is installed."""

import importlib.util
import re
import subprocess
import sys

import pytest

from tests.gpu.devices import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch; its CPU build will do"),
]


def dry_run(script, *arguments):
    command = [sys.executable, "-m", f"scripts.{script}", "--dry-run", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_benchmark_passes_its_own_checks():
    assert "## Relative error of the FP8 GEMM's sums" in dry_run("bench_gpu")


def test_the_optimizers_benchmark_passes_its_own_checks():
    assert "| of copy bandwidth |" in dry_run("bench_gpu_optimizer")


def test_the_peer_benchmark_passes_its_own_checks():
    assert "Measured on one card" in dry_run("bench_gpu_peer")


def test_a_blackwell_gets_its_own_goals():
    assert re.search(
        r"nvfp4 runs at [\d.]+ x bf16. The goal is 2.2", dry_run("bench_gpu", "linear", "mlp", "--sm", "120")
    )


def test_training_lowers_the_loss():
    lines = dry_run("train_gpu", "--recipes", "fp4,schedule").splitlines()
    fp4, schedule = ([float(cell) for cell in line.split("|")[2:4]] for line in lines[-2:])
    assert max(fp4 + schedule) < 4  # from log(256) = 5.5
    assert fp4 != schedule
