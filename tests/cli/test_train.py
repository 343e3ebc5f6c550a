import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from paddle_fp4.cli import inputs, main
from tests.cli.commands import COMMAND, SMALL, as_arguments, losses, paddle_fp4
from tests.launcher import ROOT, rank_environment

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
        "fp4_recipe": "fp4",
        "fp4_dge": False,
        "recompute": True,
        "save_steps": 2,
        "data": "text.txt",
    }
    (root / "config.json").write_text(json.dumps(keys))
    (root / "sitecustomize.py").write_text(NETWORK_GUARD)
    env = {"SECRET": "s3cret", "PYTHONPATH": f"{root}{os.pathsep}{ROOT}"}
    done = paddle_fp4("train", "config.json", "--nproc", 2, "--output-dir", "out", cwd=root, env=env)
    return root, done


def test_a_run_shows_progress_and_ends_with_a_summary(clean):
    root, done = clean
    assert "step 4/4" in done.stderr
    for words in (
        "sequence parallel 2",
        "fp4, in 14 layers",
        "tokens a second",
        "gathered a step",
        "(bf16: ",
    ):
        assert words in done.stdout
    assert f"{sum(losses(root / 'out')) / 4:.4f} at step 4" in done.stdout
    assert "llama.layers.1.mlp.down_proj" in (root / "out/logs/rank0.log").read_text()


def test_nothing_calls_out(clean):
    lines = (clean[0] / "network.log").read_text().splitlines()
    assert len(lines) >= 4 and set(lines) == {"watched"}


def test_the_environment_is_not_written_to_the_results(clean):
    assert not any(b"s3cret" in path.read_bytes() for path in (clean[0] / "out").rglob("*") if path.is_file())


def test_files_as_people_save_them_give_the_same_run(clean, tmp_path):
    folder = tmp_path / "mes données"
    folder.mkdir()
    (folder / "mon texte.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    keys = SMALL | {
        "FLAGS_fp4_Recipe": "FP4",
        "FP4_DGE": "Off",
        "Recompute": "True",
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
        folder / "résultat 1",
        "--json",
    ]
    done = paddle_fp4("train", *arguments, env={"FLAGS_FP4_RECIPE": "fp8", "FLAGS_NPU_MC2_Recompute": "no"})
    assert losses(folder / "résultat 1") == losses(clean[0] / "out")
    assert json.loads(done.stdout)["recipe"] == "fp4"


def test_resuming_in_place_rewrites_only_the_later_steps(clean):
    root = clean[0]
    before = losses(root / "out")
    (root / "out/checkpoint-4/trainer_state.json").unlink()  # As if the run had died while saving.
    done = paddle_fp4("train", "config.json", "--nproc", 2, "--output-dir", "out", "--resume", cwd=root)
    assert "step 3/4" in done.stderr and "step 1/4" not in done.stderr
    assert losses(root / "out") == before


def test_overwriting_waits_for_good_input_and_spares_other_files(tmp_path):
    (tmp_path / "checkpoint-7").mkdir()
    for name in ("metrics.jsonl", "notes.txt"):
        (tmp_path / name).write_text("earlier")
    arguments = ["train", *as_arguments(SMALL), "--output-dir", tmp_path, "--overwrite"]
    done = paddle_fp4(*arguments, "--data", tmp_path / "notes.txt", "--nproc", 2, status=2)
    assert "notes.txt is too short: it has 7 tokens" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr and (tmp_path / "metrics.jsonl").read_text() == "earlier"
    paddle_fp4(*arguments)
    assert len(losses(tmp_path)) == 4 and not (tmp_path / "checkpoint-7").exists()
    assert (tmp_path / "notes.txt").read_text() == "earlier"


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
    "train --output-dir empty.txt": "is a file",
    "train --output-dir done --resume": "no checkpoint to resume at done",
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
    files = {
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


def test_prompts_are_read_but_not_learnt(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"Src": "Q", "TGT": "A"}\n\n{"text": "T"}\n')
    assert inputs.read_passages(str(tmp_path / "data.jsonl")) == [
        ("Q\n", False),
        ("A\n\n", True),
        ("T\n\n", True),
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_no_rank_outlives_the_command(tmp_path, number):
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


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
