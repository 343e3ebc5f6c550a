"""Atomic files and locked folders."""

import errno
import subprocess
import sys

import pytest
from filelock import Timeout

from paddle_fp4.core.writing import atomic_path, locked_folder, write_file


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_file(path := tmp_path / "new/file.json", b"old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary:
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    path = tmp_path / "hook.pth"
    with atomic_path(path) as first, atomic_path(path) as second:
        first.write_text("first")
        second.write_text("second")
        assert not list(tmp_path.glob("*.pth"))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "first"


def test_a_locked_folder_is_refused_and_only_new_empty_ones_are_removed(tmp_path):
    folder = tmp_path / "runs/mine"
    with locked_folder(folder, ".lock"):
        with pytest.raises(Timeout), locked_folder(folder, ".lock", lock_is_optional=True):
            pass
        assert (folder / ".lock").exists()
    assert list(tmp_path.iterdir()) == []
    with locked_folder(folder, ".lock"):
        (folder / "result").touch()
    assert [path.name for path in folder.iterdir()] == ["result"]


def test_the_lock_of_a_process_that_died_is_free(tmp_path):
    code = "import os, sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, tmp_path / ".lock"], check=True)
    assert (tmp_path / ".lock").exists()
    with locked_folder(tmp_path, ".lock"):
        pass
    assert list(tmp_path.iterdir()) == []


def test_a_file_system_without_locks_warns_or_refuses(tmp_path, monkeypatch, caplog):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    with locked_folder(tmp_path, ".lock", lock_is_optional=True):
        assert "a second run there won't be noticed" in caplog.text
    with pytest.raises(OSError, match="No locks"), locked_folder(tmp_path, ".lock"):
        pass
