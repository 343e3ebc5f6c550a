"""What `compare` and `bench` make of each row, with no workers."""

import json

import pytest

from paddle_fp4.cli import compare, main, ranks
from paddle_fp4.core.settings import Settings

ROUNDING = {
    "fp4_overrides": "down_proj=mxfp4",
    "fp4_switch_step": "1",
    "fp4_switch_recipe": "fp4:dge=0",
    "fp4_wire": "8",
    "fp4_mlp_fp8": "1",
    "fp4_optimizer": "1",
    "fp4_weight_gradient": "fp8",
}


@pytest.fixture
def payload_of(monkeypatch, tmp_path):
    def stop(task, payload, *_, **__):
        raise SystemExit(payload)

    def run(*words):
        with pytest.raises(SystemExit) as ending:
            main(words)
        return json.loads(json.dumps(ending.value.code))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ranks, "run_task", stop)
    return run


def settings_by_row(jobs):
    return {job["label"]: Settings.parse(job["flags"]) for job in jobs}


@pytest.mark.parametrize("source", ["command line", "environment"])
def test_shared_keys_leave_the_off_row_unquantized(source, payload_of, monkeypatch, capsys):
    plain, rounding = Settings.parse({"fp4_recipe": "off"}), Settings.parse(ROUNDING | {"fp4_recipe": "fp4"})
    words = [f"--{key}={value}" for key, value in ROUNDING.items()]
    if source == "environment":
        words = []
        for key, value in ROUNDING.items():
            monkeypatch.setenv(f"FLAGS_{key.upper()}", value)
        variants = payload_of("bench", "--recipes", "off,fp4")["variants"]
        assert [Settings.parse(keys) for keys in variants.values()] == [plain, rounding]
    rows = settings_by_row(payload_of("compare", "--recipes", "off,fp4", *words))
    assert rows == {"off": plain, "fp4": rounding}
    assert f"the row off runs without {', '.join(ROUNDING)}," in capsys.readouterr().err


def test_an_off_row_keeps_what_it_asks_for_and_what_rounds_nothing(payload_of):
    shared = ["--fp4_switch_step=1", "--fp4_switch_recipe=fp8", "--fp4_wire=16", "--fp4_comm=peer"]
    jobs = payload_of("compare", "--recipes", "off,off:wire=8,off:switch_step=2", *shared)
    assert {label: (s.wire, s.switch_step, s.backend) for label, s in settings_by_row(jobs).items()} == {
        "off": (16, None, "peer"),
        "off:wire=8": (8, None, "peer"),
        "off:switch_step=2": (16, 2, "peer"),
    }


def test_bench_names_the_backend_that_a_recipe_chose(monkeypatch, capsys):
    def rows(task, request, nproc):
        return {"rows": [{"layers": label, "backend": "auto"} for label in request["variants"]]}

    monkeypatch.setattr(ranks, "run_task", rows)
    words = ["bench", "--nproc", "2", "--json", "--recipes", "fp4,fp4:comm=collective,fp4:comm=peer"]
    assert main(words) == 0
    shown = [row["backend"] for row in json.loads(capsys.readouterr().out)["rows"]]
    assert shown == ["auto", "collective", "peer"]
    assert main([*words, "--backends", "peer"]) == 2 and "different backends" in capsys.readouterr().err


def test_rows_with_keys_of_their_own_are_set_up_before_any_trains(payload_of):
    jobs = payload_of("compare", "--recipes", "off,fp4:dge=0,fp4:keep_last=5")
    assert [(job["label"], "check_only" in job) for job in jobs] == [
        ("fp4:keep_last=5", True),
        *((label, False) for label in ("off", "fp4:dge=0", "fp4:keep_last=5")),
    ]


def test_compare_does_not_overwrite_a_users_plot(tmp_path, capsys):
    (tmp_path / "loss.png").write_text("mine")
    assert main(["compare", "--output-dir", str(tmp_path), "--overwrite"]) == 2
    assert "compare did not make it" in capsys.readouterr().err


@pytest.mark.parametrize("is_finite", [True, False])
def test_compare_fails_after_its_results_if_a_row_diverged(is_finite, tmp_path, monkeypatch, capsys):
    summaries = [{"weights_are_finite": True}, {"weights_are_finite": is_finite}]
    monkeypatch.setattr(ranks, "run_task", lambda *_, **__: summaries)
    monkeypatch.setattr(compare, "_plot", lambda *_: None)
    assert main(["compare", "--json", "--output-dir", str(tmp_path)]) == (0 if is_finite else 1)
    assert list(json.loads(capsys.readouterr().out)["runs"].values()) == summaries
