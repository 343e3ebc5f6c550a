"""A training run's output folder, whose earlier results are never replaced unasked."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from paddle_fp4.cli import display
from paddle_fp4.config.errors import ConfigError

METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
MONITOR = "fp4_monitor.jsonl"
SETTINGS = "run_config.json"
MODEL = "model"
BASE = "lora_base_model"
LOGS = "logs"
_LOCK = ".paddle-fp4.lock"


def new_folder(command: str) -> Path:
    """A name under runs/ that no other run has, even one that starts in the same second."""
    return Path("runs", f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Make the folder this process's alone. A folder that was made here and stays empty is removed."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"the output folder {folder} is a file. Choose another --output-dir.")
    with contextlib.ExitStack() as undo:
        try:
            for made in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
                made.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, made)
            lock = undo.enter_context((folder / _LOCK).open("a"))
        except OSError as error:
            raise ConfigError(f"cannot write to {folder}: {error.strerror}") from None
        if not _take(lock):
            raise ConfigError(f"another run is using {folder}. Wait for it, or choose another --output-dir.")
        undo.callback((folder / _LOCK).unlink, missing_ok=True)
        yield


def _take(lock: IO[str]) -> bool:
    """The system lets go of the lock when its process ends, however it ends."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        display.note(f"cannot lock {lock.name} ({error.strerror}), so a second run there won't be noticed.")
    # Its last holder may have removed the file since it was opened.
    return os.fstat(lock.fileno()).st_nlink > 0


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def checkpoints(folder: Path) -> dict[int, Path]:
    """The folder's checkpoints by their step, newest first."""
    names = filter(
        None, (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*"))
    )
    return dict(sorted(((int(name[1]), folder / name[0]) for name in names), reverse=True))


def _results(folder: Path) -> list[Path]:
    named = [folder / name for name in (METRICS, SUMMARY, MONITOR, MODEL, BASE, SETTINGS)]
    return [path for path in named if path.exists()] + list(checkpoints(folder).values())


def check_unused(folder: Path, overwrite: bool, inputs: list[Path]) -> None:
    """Refuse a folder with results in it, unless they may be replaced and are not among this run's inputs."""
    for result in _results(folder):
        if not overwrite:
            raise ConfigError(
                f"{folder} already holds results ({result.name}). "
                "Choose another --output-dir, or pass --resume or --overwrite."
            )
        if any(path.resolve().is_relative_to(result.resolve()) for path in inputs):
            raise ConfigError(
                f"this run reads {result}, so it cannot overwrite it. Choose another --output-dir."
            )


def clear(folder: Path) -> None:
    """Remove an earlier run's results, and nothing else."""
    for path in _results(folder):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_text().splitlines():
        # An interrupted run may have left half a line.
        with contextlib.suppress(json.JSONDecodeError):
            yield json.loads(line)


def drop_steps_after(folder: Path, step: int) -> None:
    """Forget the steps that a resumed run is about to take again."""
    for path in (folder / METRICS, folder / MONITOR):
        if path.exists():
            _replace(path, "".join(json.dumps(row) + "\n" for row in read_lines(path) if row["step"] <= step))


def write_json(path: Path, value: Any) -> None:
    _replace(path, json.dumps(value, indent=2) + "\n")


def _replace(path: Path, text: str) -> None:
    """A kill or a full disk leaves the old file or the new one, never half of either."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
