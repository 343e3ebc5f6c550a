"""What `train` and `compare` may remove or move in an output folder, and what they must leave."""

import json
import math
from pathlib import Path

import pytest

from paddle_fp4.cli import earlier_results, main, ownership, results
from paddle_fp4.config.errors import ConfigError
from tests.cli.commands import METRICS_LINE

# As commit 748dc8b left it: no run_config.json, run_record.json or listing.
OLDEST_RUN = {
    "metrics.jsonl": METRICS_LINE,
    "summary.json": '{"recipe": "fp4", "converted_layers": 14, "held_out_loss": NaN}',
    "model/training_args.bin": "",
    "model/config.json": "{}",
    "model/model_state.pdparams": "",
    "model/tokenizer.json": "{}",
    "checkpoint-2/training_args.bin": "",
    "checkpoint-2/trainer_state.json": '{"global_step": 2}',
    "checkpoint-2/scheduler.pdparams": ".",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def refusal(capsys, folder, *words):
    before = contents(folder)
    assert main([*words, "--output-dir", str(folder)]) == 2
    assert contents(folder) == before
    return capsys.readouterr().err


@pytest.mark.parametrize(
    "name",
    [
        *("model", "model/net.py", "model/training_args.bin", "lora_base_model/config.json"),
        *("checkpoint-500", "checkpoint-500/mine.safetensors", "checkpoint-500/training_args.bin"),
        *("summary.json", "metrics.jsonl", "run_config.json", "fp4_monitor.jsonl"),
    ],
)
def test_a_users_file_with_a_results_name_is_refused(name, tmp_path, capsys):
    write(tmp_path, {name: '{"step": 1}'})
    for options in ([], ["--overwrite"]):
        said = refusal(capsys, tmp_path, "train", *options)
        assert f"{Path(name).parts[0]} was not written by train" in said and "--overwrite" not in said


def test_the_oldest_releases_results_are_replaced_and_nothing_else(tmp_path):
    mine = {"notes.txt": "a", "logs/mine.log": "b", "checkpoint-2-best/training_args.bin": "c"}
    write(tmp_path, OLDEST_RUN | mine)
    earlier_results.clear(tmp_path)
    assert contents(tmp_path) == mine


@pytest.mark.parametrize(
    ("name", "listed"),
    [("model/README.md", True), ("checkpoint-2/mine.safetensors", True), ("model/export/config.json", False)],
)
def test_a_file_that_was_added_to_the_results_is_not_deleted(name, listed, tmp_path, capsys):
    write(tmp_path, OLDEST_RUN)
    for saved in ("model", "checkpoint-2") if listed else ():
        ownership.list_files(tmp_path / saved)
    write(tmp_path, {name: "mine"})
    assert "--overwrite" not in refusal(capsys, tmp_path, "train")
    assert "would be deleted" in refusal(capsys, tmp_path, "train", "--overwrite")
    with pytest.raises(ConfigError, match="would be deleted"):
        earlier_results.clear(tmp_path)


def test_a_resume_changes_no_users_file_and_no_input(tmp_path, capsys):
    write(tmp_path, OLDEST_RUN)
    resume = ["train", "--resume", str(tmp_path / "checkpoint-2")]
    assert "this run reads" in refusal(capsys, tmp_path, *resume, "--fp4_distill", str(tmp_path / "model"))
    write(tmp_path, {"checkpoint-500/mine.safetensors": "mine"})
    assert "checkpoint-500 was not written by train" in refusal(capsys, tmp_path, *resume)


def test_only_train_advises_a_resume(tmp_path, capsys):
    write(tmp_path / "off", OLDEST_RUN)
    assert "or pass --overwrite." in refusal(capsys, tmp_path, "compare")
    assert "or pass --resume or --overwrite." in refusal(capsys, tmp_path / "off", "train")


def test_later_lines_and_incomplete_checkpoints_are_set_aside(tmp_path):
    later = {
        "metrics.jsonl": METRICS_LINE + '{"step": 2, "loss": NaN}\n',
        "checkpoint-2/run_record.json": "{}",
    }
    write(tmp_path, later | {"abandoned-1/mine.txt": ""})
    assert contents(earlier_results.set_aside(tmp_path, 1)) == later
    assert (tmp_path / "metrics.jsonl").read_text() == METRICS_LINE
    assert earlier_results.set_aside(tmp_path, 1) is None


def test_a_number_that_is_not_finite_is_written_as_null_and_read_as_nan(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"loss": NaN}\n{"loss": Infinity}\n')
    results.write_lines(path, list(results.read_lines(path)))
    assert path.read_text() == '{"loss": null}\n' * 2
    assert all(math.isnan(row["loss"]) for row in results.read_lines(path))
    results.write(tmp_path / "summary.json", {"loss": math.inf})
    assert json.loads((tmp_path / "summary.json").read_text()) == {"loss": None}
