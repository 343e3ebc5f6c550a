"""compare, doctor and bench."""

import json
import sys
from dataclasses import replace
from functools import cache

import paddle
import pytest

from harness import device as simulated
from paddle_fp4 import convert
from paddle_fp4.cli import installed, main, ranks
from paddle_fp4.cli.tasks import Worker, diagnosis
from paddle_fp4.core import operand
from paddle_fp4.core.recipe import PRESETS
from paddle_fp4.core.tracing.tracer import TracedTensor
from paddle_fp4.integrations import startup
from paddle_fp4.ops import ops_on
from tests.cli.commands import SMALL, as_arguments, losses, paddle_fp4

PNG = b"\x89PNG"


@pytest.fixture(autouse=True)
def without_paddlefleet(monkeypatch):
    """Collecting tests/paddlefleet imports its stand-in, which doctor would take for an installed library."""
    monkeypatch.delitem(sys.modules, "paddlefleet", raising=False)


@pytest.fixture(autouse=True, scope="module")
def importing_the_libraries_once():
    """Each call of doctor would import PaddleNLP in a new process, with the same result."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(installed, "import_problems", cache(installed.import_problems))
        yield


def table_rows(text):
    rows = [
        [cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line[:1] == "|"
    ]
    return {name: cells for name, *cells in rows}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    root = tmp_path_factory.mktemp("compare")
    return root, paddle_fp4(
        "compare", "--recipes", "off, FP4,fp4:dge=0", *as_arguments(SMALL), "--output-dir", root
    )


def test_compare_tabulates_and_plots_each_recipe(compared):
    root, done = compared
    rows = table_rows(done.stdout)
    off, fp4, plain = (losses(root / name) for name in ("off", "fp4", "fp4_dge=0"))
    assert rows["fp4"][:2] == [f"{sum(fp4) / 4:.4f}", f"{sum(fp4) / sum(off) - 1:+.2%}"]
    # DGE changes only the gradient, so its runs part after the first step.
    assert fp4[0] == plain[0] != off[0] and fp4[1] != plain[1]
    summaries = {name: json.loads((root / name / "summary.json").read_text()) for name in ("off", "fp4")}
    for name, summary in summaries.items():
        cells = dict(zip(rows["recipe"], rows[name], strict=True))
        assert cells["peak memory"] == f"{summary['peak_bytes'] / 1e6:.1f} MB"
        assert cells["of unconverted"] == f"{summary['saved_bytes'] / summaries['off']['saved_bytes']:.0%}"
        assert cells["bytes per parameter"] == "16.0"
    assert all(summaries["off"][key] != summaries["fp4"][key] for key in ("peak_bytes", "saved_bytes"))
    assert (root / "loss.png").read_bytes().startswith(PNG)


def test_doctor_says_why_a_backend_is_not_used():
    rows = table_rows(paddle_fp4("doctor", "--nproc", 2, env={"FLAGS_FP4_RECIPE": "nvfp4"}).stdout)
    assert rows["start-up hook"] == [startup.state()]
    assert rows["recipe"] == ["nvfp4"] and rows["collective"] == rows["peer"] == ["available"]
    assert rows["mc2"] != ["available"]


@pytest.mark.parametrize("fault", ["no paddle", "bad flag"])
def test_doctor_still_reports_when_something_is_wrong(fault, monkeypatch, capsys):
    if fault == "no paddle":
        monkeypatch.setitem(sys.modules, "paddle", None)
    else:
        monkeypatch.setenv("FLAGS_FP4_CLIP", "2")
    assert main(["doctor", "--json"]) == 1
    (problem,) = json.loads(capsys.readouterr().out)["problems"]
    assert {"no paddle": 'pip install ".[cpu]"', "bad flag": "FLAGS_FP4_CLIP=2"}[fault] in problem


@pytest.mark.parametrize(
    ("device", "hook", "variables", "expected"),
    [
        ("cpu", "disabled", {"FLAGS_NPU_MC2": "1"}, []),
        ("cpu", "disabled", {"FLAGS_FP4_RECIPE": "fp8"}, ["won't read FLAGS_FP4_RECIPE"]),
        ("cpu", "enabled", {"FLAGS_FP4_RECIPE": "fp8"}, []),
        ("cpu", "enabled", {"FLAGS_FP4_SKIP": "o_proj"}, ["No flag selects a recipe"]),
        ("cpu", "enabled", {"FP4_RECIPE": "fp4", "FP4_HOME": "/opt"}, ["Write it as FLAGS_FP4_RECIPE"]),
        ("gpu:0", "enabled", {}, ["set CUDA_DEVICE_MAX_CONNECTIONS=1", "auto is not fused"]),
        ("gpu:0", "enabled", {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, ["Choose peer"]),
        ("gpu:0", "enabled", {"FLAGS_FP4_RECIPE": "fp4", "FLAGS_FP4_COMM": "peer"}, []),
    ],
)
def test_doctor_warns_of_settings_that_will_not_act(device, hook, variables, expected, monkeypatch, capsys):
    monkeypatch.setattr(ranks, "run_task", lambda *_: {"device": device})
    monkeypatch.setattr(startup, "state", lambda: hook)
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    for words, line in zip(expected, report["warnings"] + report["notes"], strict=True):
        assert words in line


@pytest.mark.slow
def test_bench_checks_and_measures_each_contender():
    sizes = ["--tokens", 32, "--hidden", 256, "--intermediate", 256, "--repeats", 1]
    arguments = ["--nproc", 2, "--recipes", "off,fp4", "--backends", "collective,peer", "--json"]
    stock, off, _, fp4, fp4_peer = json.loads(paddle_fp4("bench", *sizes, *arguments).stdout)["rows"]
    assert stock["speed"] == 1 and (off["snr_db"] is None or off["snr_db"] > 100)
    assert (off["saved_bytes"], off["gathered_bytes"]) == (stock["saved_bytes"], stock["gathered_bytes"])
    assert off["sent_bytes"] == stock["sent_bytes"] == 4 * 4 * 16 * 256
    assert 4 * fp4["sent_bytes"] < stock["sent_bytes"] < 2 * fp4_peer["sent_bytes"]
    assert fp4_peer["backend"] == "peer" and 10 < fp4["snr_db"] < 20
    assert fp4["gathered_bytes"] < stock["gathered_bytes"] / 5
    # Each layer's input: the first one gathered, the second this rank's half.
    assert stock["saved_bytes"] == 4 * 32 * (256 + 128)
    rows = table_rows(paddle_fp4("bench", *sizes, "--recipes", "fp8,fp8:skip=0,1").stdout)
    assert rows["fp8:skip=0,1"][4] == rows["paddle"][4] != rows["fp8"][4]


def test_doctor_verifies_every_recipe_and_the_optimizer():
    rows = table_rows(paddle_fp4("doctor", "--verify").stdout)
    assert [rows[name][0] for name in (*PRESETS, "AdamW")] == ["ok"] * (len(PRESETS) + 1)
    # The two sides share no kernel, so their sums differ a little.
    assert 0 < float(rows["fp4"][2]) < 0.03


def test_doctor_verifies_an_npu_and_says_that_fp4_costs_time_there():
    (log,) = simulated.launch("-m", "paddle_fp4", "doctor", "--verify").rank_logs
    rows = table_rows(log)
    assert rows["device"] == ["npu:0"] and rows["fastest recipe here"] == ["off"]
    assert [rows[name][0] for name in (*PRESETS, "AdamW")] == ["ok"] * (len(PRESETS) + 1)
    assert "fp4 costs time on this device" in log


def report_of_a_conversion():
    model = paddle.nn.Sequential(*(paddle.nn.Linear(16, 16) for _ in range(3)))
    return str(convert(model, "fp8", overrides={"2": "off"}))


def test_converts_report_says_so_too_but_not_on_a_cpu():
    (report,) = simulated.call(report_of_a_conversion)
    assert report.count("costs time") == 1 and report.splitlines()[-1].startswith("fp8 costs time")
    assert "costs time" not in report_of_a_conversion()


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_doctor_exits_with_1_on_a_mismatch(fault, monkeypatch, capsys, tmp_path):
    def spoilt(a, b):
        if a.encoding == "e5m2" and fault == "raises":
            raise RuntimeError("no such kernel")
        return operand_arguments(replace(a, alpha=1.1 * a.alpha) if a.encoding == "e5m2" else a, b)

    def in_this_process(_, asked, nproc):
        return diagnosis.run(asked, Worker(0, tmp_path))

    # Only the native kernels' passes are recorded.
    operand_arguments = operand.gemm_arguments
    monkeypatch.setattr(
        operand,
        "gemm_arguments",
        lambda a, b: (spoilt if isinstance(a.values, TracedTensor) else operand_arguments)(a, b),
    )
    monkeypatch.setattr(ops_on("cpu"), "programs", {})
    monkeypatch.setattr(ranks, "run_task", in_this_process)
    assert main(["doctor", "--verify"]) == 1
    text = capsys.readouterr().out
    assert [table_rows(text)[name][0] for name in ("fp8", "nvfp4")] == ["MISMATCH", "ok"]
    assert {"wrong": "dx is off by 0.1,", "raises": "no such kernel"}[fault] in text
