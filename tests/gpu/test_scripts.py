"""The GPU benchmarks' dry runs, wherever torch is installed."""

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
    command = [sys.executable, "-m", f"benchmarks.gpu.{script}", "--dry-run", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_benchmark_passes_its_own_checks():
    assert "## Relative error of the FP8 GEMM's sums" in dry_run("speed")


def test_the_optimizers_benchmark_passes_its_own_checks():
    assert "| of copy bandwidth |" in dry_run("optimizer")


def test_the_peer_benchmark_passes_its_own_checks():
    assert "Measured on one card" in dry_run("peer")


def test_a_blackwell_gets_its_own_goals():
    assert re.search(
        r"nvfp4 runs at [\d.]+ x bf16. The goal is 2.2", dry_run("speed", "linear", "mlp", "--sm", "120")
    )


@pytest.mark.parametrize("section", ["linear", "profile", "mlp", "experts"])
def test_a_benchmark_that_is_cut_short_has_printed_its_rows(capsys, section):
    from benchmarks.gpu import speed
    from benchmarks.gpu.bench import Bench

    bench, times = Bench(dry_run=True), iter([2.0, 2.0])
    bench.time = bench.wall_time = lambda work: next(times, None) or sys.exit()
    with pytest.raises(SystemExit):
        getattr(speed, section)(bench)
    assert "| 2.000 |" in capsys.readouterr().out


def test_training_lowers_the_loss():
    lines = dry_run("train", "--recipes", "fp4,schedule").splitlines()
    fp4, schedule = (
        [float(line.split("|")[3]) for line in lines if re.match(rf"\| {name} \| \d \|", line)]
        for name in ("fp4", "schedule")
    )
    assert len(fp4) == len(schedule) == 2
    assert max(fp4 + schedule) < 4  # from log(256) = 5.5
    assert fp4 != schedule
