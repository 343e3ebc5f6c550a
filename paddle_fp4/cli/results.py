"""The output folder of a training run: its names, its lock and its JSON files."""

from __future__ import annotations

import contextlib
import json
import math
import re
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import Timeout

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.writing import locked_folder, write_file, write_json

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


def write(path: Path, value: Any) -> None:
    write_json(path, _strict(value))


def as_line(row: dict[str, Any]) -> str:
    return json.dumps(_strict(row)) + "\n"


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_file(path, "".join(map(as_line, rows)).encode())


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a JSON Lines file, with NaN for each null."""
    for line in path.read_text().splitlines():
        # An interrupted run may have left half a line.
        with contextlib.suppress(json.JSONDecodeError):
            yield {key: math.nan if value is None else value for key, value in json.loads(line).items()}


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
