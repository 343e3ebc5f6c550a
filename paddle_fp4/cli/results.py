"""The output folder of a training run. Earlier results in it are replaced only under --overwrite."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import Timeout

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.writing import locked_folder, write_file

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
def locked(folder: Path) -> Iterator[None]:
    """Create a run's output folder and lock it. Raises if another run is using it."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"the output folder {folder} is a file. Choose another --output-dir.")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked_folder(folder, _LOCK, lock_is_optional=True))
        except Timeout:
            raise ConfigError(
                f"another run is using {folder}. Wait for it, or choose another --output-dir."
            ) from None
        except OSError as error:
            raise ConfigError(f"cannot write to {folder}: {error.strerror}") from None
        yield


def checkpoints(folder: Path) -> dict[int, Path]:
    """The folder's checkpoints by their step, newest first."""
    found = []
    for path in folder.glob("checkpoint-*"):
        if match := re.fullmatch(r"checkpoint-(\d+)", path.name):
            found.append((int(match[1]), path))
    return dict(sorted(found, reverse=True))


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
    """Remove the logged steps that a resumed run is about to repeat."""
    for path in (folder / METRICS, folder / MONITOR):
        if path.exists():
            kept = [json.dumps(row) + "\n" for row in read_lines(path) if row["step"] <= step]
            write_file(path, "".join(kept).encode())
