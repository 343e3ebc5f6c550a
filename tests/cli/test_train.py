import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from visualdl import LogReader

from harness.launcher import ROOT, rank_environment
from paddle_fp4.cli import checkpoints, inputs, main, ranks
from paddle_fp4.core.recipe import describe
from tests.cli.commands import COMMAND, METRICS_LINE, SMALL, as_arguments, losses, paddle_fp4

TEXT = "".join(f"Ligne numéro {n}: 第{n}行\n" for n in range(100))

# Every Python process notes that it is watched, then notes and stops any attempt to leave this machine.
NETWORK_GUARD = """
import pathlib, sys

def note(line):
    with pathlib.Path(__file__).with_name("network.log").open("a") as log:
        print(line, file=log)

def watch(event, args):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = args[0] if event == "socket.getaddrinfo" else args[1][0]
        if host not in ("127.0.0.1", "localhost", None):
            note(host)
            raise OSError("no network in this test")

note("watched")
sys.addaudithook(watch)
"""


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    root = tmp_path_factory.mktemp("clean")
    (root / "text.txt").write_text(TEXT)
    keys = SMALL | {
        "fp4_recipe": "fp4:dge=0",
        "fp4_skip": "o_porj",
        "fp4_overrides": {"down_proj": "fp8"},
        "fp4_switch_step": 0.75,
        "fp4_switch_recipe": "off",
        "recompute": True,
        "save_steps": 2,
        "data": "text.txt",
        "fp4_monitor": 2,
        "report_to": "visualdl",
    }
    (root / "config.json").write_text(json.dumps(keys))
    (root / "sitecustomize.py").write_text(NETWORK_GUARD)
    env = {"SECRET": "s3cret", "PYTHONPATH": f"{root}{os.pathsep}{ROOT}"}
    done = paddle_fp4("train", "config.json", "--nproc", 2, "--output-dir", "out", cwd=root, env=env)
    return root, done


def test_a_run_shows_progress_and_ends_with_a_summary(clean):
    root, done = clean
    assert "step 4/4" in done.stderr and done.stderr.count("'o_porj'") == 1
    for words in (
        "sequence parallel 2",
        "fp4:dge=0, in 14 layers",
        "tokens per second",
        "sent per step",
        "by peer at wire=16",
        "(unconverted: ",
        '(fp4_skip=o_porj, fp4_monitor=2, fp4_overrides={"down_proj": "fp8"}, ',
        "(mean of the last 4 steps)",
        "bytes per parameter  16.0",
    ):
        assert words in done.stdout
    assert f"{sum(losses(root / 'out')) / 4:.4f} at step 4" in done.stdout
    assert "down_proj" in (root / "out/logs/rank0.log").read_text()


def test_the_monitors_figures_reach_visualdl(clean):
    out = clean[0] / "out"
    rows = [json.loads(line) for line in (out / "fp4_monitor.jsonl").read_text().splitlines()]
    reader = LogReader(file_path=str(next(out.rglob("vdlrecords*"))))
    worst = reader.get_data("scalar", "train/fp4/worst_snr_db")[0]
    assert (worst.id, worst.value) == (2, pytest.approx(min(r["snr_db"] for r in rows if r["step"] == 2)))
    assert [point.value for point in reader.get_data("scalar", "train/loss")] == pytest.approx(losses(out))


def test_nothing_calls_out(clean):
    lines = (clean[0] / "network.log").read_text().splitlines()
    assert len(lines) >= 4 and set(lines) == {"watched"}


def test_the_environment_is_not_written_to_the_results(clean):
    assert not any(b"s3cret" in path.read_bytes() for path in (clean[0] / "out").rglob("*") if path.is_file())


@pytest.mark.slow
def test_files_as_people_save_them_give_the_same_run_over_an_earlier_one(clean, tmp_path):
    folder = tmp_path / "mes données"
    out = folder / "résultat 1"
    (out / "checkpoint-7").mkdir(parents=True)
    (out / "metrics.jsonl").write_text(METRICS_LINE)
    (out / "notes.txt").write_text("earlier")
    (folder / "mon texte.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    keys = SMALL | {
        "FLAGS_fp4_Recipe": "FP4",
        "FP4_DGE": "Off",
        "Recompute": "True",
        "fp4_overrides": "down_proj=fp8",
        "fp4_switch_step": "75%",
        "fp4_switch_recipe": "OFF",
        "data": folder / "mon texte.txt",
    }
    lines = [f'{key.upper()}: "{value}"\r\n' for key, value in (keys | {"max_steps": 9}).items()]
    (folder / "Config.YAML").write_bytes("".join(lines).encode("utf-8-sig"))
    arguments = [
        folder / "Config.YAML",
        "--nproc",
        2,
        "--steps",
        4,
        "--output-dir",
        out,
        "--overwrite",
        "--json",
    ]
    done = paddle_fp4("train", *arguments, env={"FLAGS_FP4_RECIPE": "fp8", "FLAGS_NPU_MC2_Recompute": "no"})
    assert losses(out) == losses(clean[0] / "out")
    assert (out / "notes.txt").read_text() == "earlier" and not (out / "checkpoint-7").exists()
    assert json.loads(done.stdout)["recipe"] == "fp4"


def test_resume_passes_over_a_broken_checkpoint_and_needs_no_other_option(clean, tmp_path):
    out = shutil.copytree(clean[0] / "out", tmp_path / "out")
    os.truncate(out / "checkpoint-4/optimizer.tp01.pdopt", 1000)
    done = paddle_fp4("train", "--resume", out, "--json", env={"FLAGS_FP4_CLIP": "0.9"})
    assert "skipping checkpoint-4: optimizer.tp01.pdopt is truncated" in done.stderr
    assert "step 3/4" in done.stderr and "step 1/4" not in done.stderr
    assert losses(out) == losses(clean[0] / "out")
    assert (
        json.loads(done.stdout)["options"]
        == json.loads((clean[0] / "out/summary.json").read_text())["options"]
    )
    assert checkpoints.defect(out / "checkpoint-4") is None


@pytest.mark.slow
def test_overwriting_waits_for_good_input(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(METRICS_LINE)
    (tmp_path / "notes.txt").write_text("earlier")
    arguments = ["train", *as_arguments(SMALL), "--output-dir", tmp_path, "--overwrite"]
    done = paddle_fp4(*arguments, "--data", tmp_path / "notes.txt", "--nproc", 2, status=2)
    assert "notes.txt is too short: it has 7 tokens" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr and (tmp_path / "metrics.jsonl").read_text() == METRICS_LINE


@pytest.fixture
def planned(monkeypatch, capsys):
    """Runs a command as far as its launch. Gives the first job, or None if refused, and the messages."""

    def stop(task, jobs, *_, **__):
        raise SystemExit(jobs[0])

    def plan(*arguments):
        try:
            assert main(list(map(str, arguments))) == 2
            job = None
        except SystemExit as ending:
            job = ending.code
        return job, capsys.readouterr().err

    monkeypatch.setattr(ranks, "run_task", stop)
    return plan


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "earlier release"])
def test_no_damaged_file_is_resumed_from(clean, planned, tmp_path, recorded):
    out = shutil.copytree(clean[0] / "out", tmp_path / "out")
    newest = out / "checkpoint-4"
    if not recorded:
        (newest / checkpoints.RECORD).unlink()

    def chosen():
        job, _ = planned("train", "--resume", "--output-dir", out)
        return Path(job["settings"]["resume_from_checkpoint"]).name

    assert chosen() == "checkpoint-4"
    needed = [path for path in newest.iterdir() if path.suffix in (".pdparams", ".pdopt", ".pth", ".json")]
    assert len(needed) >= 8
    for path in needed:
        whole = path.read_bytes()
        for size in (0, len(whole) // 2):
            path.write_bytes(whole[:size].rstrip(b"."))
            assert chosen() == "checkpoint-2", path.name
        if path.name.startswith(("optimizer", "scheduler", "trainer_state")):
            path.unlink()
            assert chosen() == "checkpoint-2", path.name
        path.write_bytes(whole)
    checkpoints.begin(newest)  # As if the run had died with only its last rank's file to write.
    assert chosen() == "checkpoint-2"
    assert "checkpoint-4 is incomplete" in planned("train", "--resume", newest, "--output-dir", out)[1]
    checkpoints.begin(out / "checkpoint-2")
    assert "no complete checkpoint" in planned("train", "--resume", out)[1]


def test_a_run_that_died_while_saving_its_model_can_be_finished(clean, planned, tmp_path):
    out = shutil.copytree(clean[0] / "out", tmp_path / "out")
    (out / "summary.json").unlink()
    for options, expected in (([], "checkpoint-2"), (["--steps", 6], "checkpoint-4")):
        job, _ = planned("train", "--resume", out, *options)
        assert job["settings"]["resume_from_checkpoint"].endswith(expected)


def test_a_rollback_sets_the_later_checkpoints_aside(clean, planned, tmp_path):
    out = shutil.copytree(clean[0] / "out", tmp_path / "out")
    options = ["--recipe", "fp8", "--steps", 3, "--fp4_distill_weight", 0.5, "--evaluation_strategy", "steps"]
    done = paddle_fp4("train", "--resume", out / "checkpoint-2", "--output-dir", out, *options)
    for name in ("model/model_state.pdparams", "summary.json", "metrics.jsonl", "fp4_monitor.jsonl"):
        assert (out / "abandoned-1" / name).read_bytes() == (clean[0] / "out" / name).read_bytes()
    assert losses(out)[:2] == losses(out / "abandoned-1")[:2] and len(losses(out)) == 3
    held_out = json.loads((out / "summary.json").read_text())["held_out_loss"]
    for words in (
        f"kept in {out}/abandoned-1",
        "fp4_distill_weight has no effect",
        f"step 3: held-out loss {held_out:.4f}",
    ):
        assert done.stderr.count(words) == 1
    assert checkpoints.defect(out / "abandoned-1" / "checkpoint-4") is None
    job, _ = planned("train", "--resume", out, "--steps", 8)
    assert Path(job["settings"]["resume_from_checkpoint"]).name != "checkpoint-4"


def test_resume_says_what_an_option_changes(clean, planned, monkeypatch, tmp_path):
    root = clean[0]
    monkeypatch.chdir(root)
    same = ["config.json", "--nproc", 2, "--learning_rate", "1e-3", "--num_attention_heads", 4]
    assert len(planned("train", *same, "--resume", "out")[1].splitlines()) == 1
    (tmp_path / "other.txt").write_text("other")
    monkeypatch.setenv("FLAGS_FP4_KEEP_LAST", "1")
    job, said = planned(
        "train", "--resume", "out", "--recipe", "fp8", "--steps", 9, "--data", tmp_path / "other.txt"
    )
    for words in (
        "fp4_recipe from fp4 to fp8",
        "max_steps from 4 to 9",
        "not the text",
        "overrides the variable FLAGS_FP4_KEEP_LAST",
    ):
        assert words in said
    assert (job["nproc"], job["flags"]["fp4_recipe"], job["flags"]["fp4_keep_last"]) == (
        2,
        "fp8",
        "",
    )


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("num_attention_heads", "4 to 2"),
        ("nproc", "2 to 1"),
        ("tensor_parallel_degree", "2 to 1"),
        ("lora", "False to 1"),
    ],
)
def test_resume_refuses_another_model_or_degree_by_name(clean, planned, key, change):
    job, said = planned("train", "--resume", clean[0] / "out", f"--{key}", change[-1])
    assert job is None and f"changes {key} from {change}" in said


def test_a_recipes_text_is_overridden_option_by_option_also_at_a_resume(clean, planned, tmp_path):
    def recipe_and_changes(*arguments):
        job, said = planned("train", *arguments)
        changes = [line.partition("this run changes ")[2] for line in said.splitlines() if "changes" in line]
        return describe(inputs.recipe_of(job["flags"])), changes

    config = tmp_path / "a.yaml"
    config.write_text(f"fp4_recipe: fp4:dge=0:clip=0.97\noutput_dir: {tmp_path / 'new'}")
    assert recipe_and_changes(config) == ("fp4:dge=0:clip=0.97", [])
    assert recipe_and_changes(config, "--fp4_dge", 1) == ("fp4:clip=0.97", [])
    assert recipe_and_changes(config, "--recipe", "fp4:weight=0") == ("fp4:weight=0:dge=0", [])

    resume = ["--resume", clean[0] / "out"]  # a run under the text fp4:dge=0
    for same in ([], ["--recipe", "fp4:dge=0"], ["--fp4_dge", 0]):
        assert recipe_and_changes(*resume, *same) == ("fp4:dge=0", [])
    assert recipe_and_changes(*resume, "--fp4_dge", 1) == ("fp4", ["fp4_dge from False to True."])
    assert recipe_and_changes(*resume, "--fp4_recipe", "fp4") == (
        "fp4",
        ["fp4_dge from False to its default."],
    )


def test_yaml_numbers_and_names_are_taken_as_written(planned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("007").write_text("text")
    Path("a.yaml").write_text("max_steps: 0100\noutput_dir: 2024_01_05\ndata: 007")
    settings = json.loads(json.dumps(planned("train", "a.yaml")[0]["settings"]))
    assert (settings["max_steps"], settings["output_dir"]) == (100, "2024_01_05")
    assert settings["data"] == str(tmp_path / "007")


def test_a_runs_recorded_config_repeats_it(clean, planned, tmp_path):
    job, _ = planned("train", clean[0] / "out/run_config.json", "--output-dir", tmp_path / "again")
    assert job["nproc"] == 2 and list(job["flags"].values()) == [
        "fp4:dge=0",
        ("o_porj",),
        2,
        {"down_proj": "fp8"},
        0.75,
        "off",
    ]
    assert job["settings"].items() >= (SMALL | {"data": str(clean[0] / "text.txt"), "seed": 42}).items()


REFUSED = {
    "train --data empty.txt": "empty.txt is empty",
    "train --data absent.txt": "cannot read absent.txt",
    "train --data broken.jsonl": "broken.jsonl, line 2: expected one JSON object",
    "train --model absent": "no model at absent",
    "train --model done/absent": "no model at done/absent",
    "train --model done": "has no config.json",
    "train absent.json": "cannot read absent.json",
    "train --recipe fp5": "fp5",
    "train --backend nccl": "nccl",
    "train --fp4_clip 0.3": "0.3",
    "train --fp4_recipie fp4": "'fp4_recipe'",
    "train --fp4_weight 0 --fp4_dge 1": "dge=True needs FP4 weights",
    "train --nproc 0": "'0' is not a whole number above 0",
    "train --steps 1 2": "2 is not a config",
    "train --output-dir done": "done already holds results (metrics.jsonl)",
    "train --output-dir done --overwrite --model done/model": "this run reads done/model",
    "train --output-dir done --overwrite --model done": "this run reads done/model",
    "train --model adapter": "adapter is a LoRA adapter",
    "train --output-dir empty.txt": "is a file",
    "train --output-dir done --resume": "no checkpoint to resume at done",
    "train --resume= --output-dir done --overwrite": "--resume is empty",
    "train --resume_from_checkpoint= --output-dir done --overwrite": "resume_from_checkpoint is empty",
    "train --data=": "data is empty",
    "train --model=": "model_name_or_path is empty",
    "train --output-dir=": "output_dir is empty",
    "train --logging_dir=": "logging_dir is empty",
    "compare --data=": "data is empty",
    "train --resume": "--resume needs the run's folder",
    "train --recipe fp5 --output-dir new/deep": "fp5",
    "train --fp4_switch_step 5": "fp4_switch_recipe is not set",
    "compare --recipes off,fp4:clip": "options are written name=value",
    "compare --recipes off,fp4 --output-dir done": "loss.png exists",
    "inspect absent": "no model at absent",
    "inspect done --plot done/loss.png": "loss.png exists",
    "bench --nproc 3": "--tokens 1024 must be a multiple of --nproc 3",
    "bench --backends peer": "one rank does not communicate",
    "run absent.py": "no script at absent.py",
    "doctor --verbose": "unrecognized arguments: --verbose",
    "": "required: COMMAND",
}


@pytest.mark.parametrize("command", REFUSED)
def test_bad_input_gets_one_line_and_changes_nothing(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("done/model").mkdir(parents=True)
    Path("adapter").mkdir()
    files = {
        "adapter/lora_config.json": "{}",
        "adapter/lora_model_state.pdparams": "",
        "empty.txt": " \n",
        "broken.jsonl": '{"text": "a"}\n{"src": "b"}',
        "done/metrics.jsonl": "",
        "done/loss.png": "",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    before = sorted(tmp_path.rglob("*"))
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("paddle-fp4: error: ") and REFUSED[command] in line
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)], ids=["ctrl-c", "killed"]
)
def test_a_run_has_its_folder_to_itself_and_no_rank_outlives_it(tmp_path, planned, number):
    arguments = [
        "train",
        *as_arguments(SMALL),
        "--steps",
        "100000",
        "--nproc",
        "2",
        "--output-dir",
        tmp_path / "out",
    ]
    process = subprocess.Popen(
        [*COMMAND, *arguments],
        env=rank_environment({"TMPDIR": str(tmp_path)}),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell starts its background jobs, CI among them, with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        assert any("step 1/" in line for line in process.stderr)
        family = psutil.Process(process.pid).children(recursive=True)
        assert len(family) >= 3
        for second in (["train", "--overwrite"], ["train", "--resume"], ["compare"]):
            assert "another run is using" in planned(*second, "--output-dir", tmp_path / "out")[1]
        os.killpg(process.pid, number)
        last_words = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    if number == signal.SIGINT:
        assert (process.returncode, last_words) == (130, "paddle-fp4: interrupted\n")
    deadline = time.monotonic() + 30
    while (alive := list(filter(is_alive, family))) and time.monotonic() < deadline:
        time.sleep(0.2)
    for member in alive:
        member.kill()
    assert not alive
    assert planned("train", "--overwrite", "--output-dir", tmp_path / "out")[0] is not None


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
