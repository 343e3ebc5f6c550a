"""A training run's output folder, whose earlier results are never replaced unasked."""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddle_fp4.nlp.errors import ConfigError

METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
MONITOR = "fp4_monitor.jsonl"
MODEL = "model"
LOGS = "logs"


def new_folder(command: str) -> Path:
    stem = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (Path("runs", stem if n == 1 else f"{stem}-{n}") for n in range(1, 1000))
    return next(folder for folder in candidates if not folder.exists())


def _checkpoints(folder: Path) -> dict[int, Path]:
    names = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in folder.glob("checkpoint-*"))
    return {int(name[1]): folder / name[0] for name in names if name}


def find_checkpoint(folder: Path, request: str | bool) -> Path:
    """The checkpoint named by `request`, or for True the newest whole one in `folder`."""
    candidates = (
        [path for _, path in sorted(_checkpoints(folder).items())]
        if request is True
        else [Path(str(request))]
    )
    whole = [path for path in candidates if (path / "trainer_state.json").is_file()]
    if not whole:
        place = folder if request is True else request
        raise ConfigError(f"no checkpoint to resume at {place}. Runs write them with --save_steps N.")
    return whole[-1].resolve()


def _results(folder: Path) -> list[Path]:
    named = [folder / name for name in (METRICS, SUMMARY, MONITOR, MODEL)]
    return [path for path in named if path.exists()] + list(_checkpoints(folder).values())


def check_unused(folder: Path, overwrite: bool, inputs: list[Path]) -> None:
    """Refuse a folder with results in it, unless they may be replaced and are not among this run's inputs."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"the output folder {folder} is a file. Choose another --output-dir.")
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


def create(folder: Path) -> None:
    try:
        (folder / LOGS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}") from None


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
            path.write_text(
                "".join(json.dumps(row) + "\n" for row in list(read_lines(path)) if row["step"] <= step)
            )
