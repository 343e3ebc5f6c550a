"""An export replaces only an export's files, and clears up after one that was cut short."""

import json
import os
import signal
from pathlib import Path

import pytest

from paddle_fp4.cli import main
from paddle_fp4.exporting import export
from paddle_fp4.exporting import folder as writing
from tests.exporting.folders import edit_json, make_model


@pytest.fixture(autouse=True)
def model(source):
    make_model(source)


def contents(folder):
    return {str(p.relative_to(folder)): p.is_dir() or p.read_bytes() for p in folder.rglob("*")}


def assert_refused(source, out, name):
    before = contents(out)
    with pytest.raises(ValueError, match=f"{name} is not listed"):
        export(source, out, "fp8", overwrite=True)
    assert contents(out) == before


def unlisted_export(source, out, recipe):
    """As exports were before they listed their files."""
    export(source, out, recipe)
    (out / "fp4_export.json").unlink()


def test_a_models_own_folder_is_refused(source, out):
    make_model(out)
    assert_refused(source, out, "config.json")


@pytest.mark.parametrize("earlier", [export, unlisted_export])
def test_master_weights_that_were_saved_over_an_export_are_refused(source, out, earlier):
    earlier(source, out, "mxfp4")
    (out / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes())
    assert_refused(source, out, "(model.safetensors|config.json)")


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors.index.json"])
def test_a_users_file_that_is_in_the_way_is_refused(source, out, name):
    out.mkdir()
    (out / name).write_text("mine")
    assert_refused(source, out, name)


@pytest.mark.parametrize("shard_bytes", [20_000, 10**9])
def test_an_export_goes_and_a_users_files_stay(source, out, tmp_path, monkeypatch, shard_bytes):
    with monkeypatch.context() as patch:
        patch.setattr(writing, "SHARD_BYTES", shard_bytes)
        export(source, out, "mxfp4")
    edit_json(out / "config.json", max_position_embeddings=32)
    mine = dict.fromkeys(("model-backup.safetensors", "model_v2.safetensors", ".exporting.txt"), b"mine")
    for name, data in mine.items():
        (out / name).write_bytes(data)
    export(source, out, "fp8", overwrite=True)
    export(source, tmp_path / "fresh", "fp8")
    assert contents(out) == contents(tmp_path / "fresh") | mine


def test_a_tokenizer_that_was_put_in_by_hand_stays(source, out, monkeypatch):
    monkeypatch.setattr("paddle_fp4.exporting.tokenizer_files.byte_tokenizer", dict)
    export(source, out, "mxfp4")
    (out / "tokenizer.json").write_text("mine")
    export(source, out, "fp8", overwrite=True)
    assert (out / "tokenizer.json").read_text() == "mine"


@pytest.mark.parametrize("recipe", ["off", "fp8", "mxfp4"])
@pytest.mark.parametrize("shard_bytes", [20_000, 10**9])
def test_an_export_with_no_list_is_refused_and_left_whole(source, out, monkeypatch, recipe, shard_bytes):
    with monkeypatch.context() as patch:
        patch.setattr(writing, "SHARD_BYTES", shard_bytes)
        unlisted_export(source, out, recipe)
    (out / "tokenizer.json").write_text("mine")
    assert_refused(source, out, "config.json")


def write_files(folder, files):
    with writing.staged(folder, overwrite=True) as staging:
        for name, text in files.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_text(text)


def test_an_exports_sub_folders_go_and_a_users_files_in_them_stay(out):
    write_files(out, {"adapter/a.safetensors": "old", "code/deep/b.py": "old", "named/c.jinja": "old"})
    (out / "named/mine.jinja").write_text("mine")
    write_files(out, {"adapter/a.safetensors": "new"})
    found = contents(out)
    del found["fp4_export.json"]
    assert found == {"adapter": 1, "adapter/a.safetensors": b"new", "named": 1, "named/mine.jinja": b"mine"}
    (out / "adapter/a.safetensors").write_text("trained further")
    with pytest.raises(ValueError, match=r"adapter/a\.safetensors is not listed"):
        write_files(out, {"adapter/a.safetensors": "newer"})


def test_nothing_is_written_through_a_link_or_over_a_file_in_a_sub_folders_place(out, source):
    out.mkdir()
    (out / "linked").symlink_to(source)
    (out / "file").write_text("mine")
    before = contents(source), contents(out)
    for name in ("linked", "file"):
        with pytest.raises(ValueError, match=f"{name} is not listed"):
            write_files(out, {f"{name}/a.json": "new"})
    assert (contents(source), contents(out)) == before


def test_a_list_cannot_name_files_outside_its_folder(out, tmp_path):
    out.mkdir()
    (mine := tmp_path / "mine.txt").write_text("mine")
    (out / "linked").symlink_to(tmp_path)
    entries = [{"name": name, "sha256": None} for name in ("../mine.txt", str(mine), "linked/mine.txt", 7)]
    (out / "fp4_export.json").write_text(json.dumps({"version": 1, "files": entries}))
    write_files(out, {"config.json": "{}"})
    assert mine.read_text() == "mine"


def test_what_a_killed_export_left_is_removed(source, out):
    (out / ".exportingk3_x9a0q").mkdir(parents=True)
    (out / ".exportingk3_x9a0q/0").write_text("half a file")
    (out / ".exporting.lock").touch()
    export(source, out, "fp8")
    assert not list(out.glob(".*"))


@pytest.mark.parametrize("moves", range(1, 6))
def test_an_export_that_stopped_among_its_last_moves_can_be_repeated(
    source, out, tmp_path, monkeypatch, moves
):
    export(source, out, "mxfp4")
    replace, left = Path.replace, iter(range(moves))

    def stopping_replace(path, target):
        if target.parent == out and next(left, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", stopping_replace)
        export(source, out, "fp8", overwrite=True)
    export(source, out, "nvfp4", overwrite=True)
    export(source, tmp_path / "fresh", "nvfp4")
    assert contents(out) == contents(tmp_path / "fresh")


def test_the_command_clears_up_on_sigterm(source, out, monkeypatch):
    export(source, out, "mxfp4")
    before = contents(out)
    monkeypatch.setattr(writing, "write_weights", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        main(["export", str(source), "--recipe", "fp8", "--output-dir", str(out), "--overwrite"])
    assert contents(out) == before
