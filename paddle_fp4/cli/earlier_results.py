"""What a run does with the results that are already in its folder: refuse, replace or set them aside."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from paddle_fp4.cli import ownership, results
from paddle_fp4.cli.results import BASE, METRICS, MODEL, MONITOR, SETTINGS, SUMMARY
from paddle_fp4.config.errors import ConfigError


def check_unused(folder: Path, overwrite: bool, inputs: Sequence[Path], can_resume: bool = False) -> None:
    """Refuse a folder with results in it, unless they may be replaced and are not among this run's inputs."""
    found = _existing(folder, METRICS, SUMMARY, MONITOR, MODEL, BASE, SETTINGS)
    found += results.checkpoints(folder).values()
    _check_ours(found)
    added = next(filter(None, map(ownership.added_file, found)), None)
    if found and not overwrite:
        options = ["--resume"] if can_resume and results.checkpoints(folder) else []
        options += [] if added else ["--overwrite"]
        advice = f", or pass {' or '.join(options)}" if options else ""
        raise ConfigError(
            f"{folder} already holds results ({found[0].name}). Choose another --output-dir{advice}."
        )
    _check_not_read(found, inputs)
    if added:
        raise ConfigError(
            f"{added} was not written by train, and would be deleted with the results around it. "
            "Move it away, or choose another --output-dir."
        )


def check_resumable(folder: Path, step: int, inputs: Sequence[Path]) -> None:
    """Refuse to continue from `step` in a folder where that would change a user's files, or an input."""
    changed = _existing(folder, METRICS, MONITOR, SETTINGS) + _after(folder, step)
    _check_ours(changed)
    _check_not_read(changed, inputs)


def clear(folder: Path) -> None:
    """Remove an earlier run's results, and nothing else."""
    check_unused(folder, overwrite=True, inputs=())  # again, since loading a model may have taken long
    # If this is cut short, no summary says that the run is whole, and the last files say whose it is.
    paths = [*_existing(folder, SUMMARY, MODEL, BASE), *results.checkpoints(folder).values()]
    for path in paths + _existing(folder, MONITOR, METRICS, SETTINGS, ownership.LISTING):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def set_aside(folder: Path, step: int) -> Path | None:
    """Move what the run wrote after `step` to a new folder, with a copy of its settings and its metrics."""
    later, logs = _after(folder, step), _existing(folder, METRICS, MONITOR)
    aside = None
    if later or any(row["step"] > step for path in logs for row in results.read_lines(path)):
        names = (folder / f"abandoned-{number}" for number in itertools.count(1))
        aside = next(path for path in names if not os.path.lexists(path))
        aside.mkdir()
        for path in logs + _existing(folder, SETTINGS, ownership.LISTING):
            shutil.copyfile(path, aside / path.name)
        for path in later:
            path.rename(aside / path.name)
    for path in logs:
        results.write_lines(path, [row for row in results.read_lines(path) if row["step"] <= step])
    return aside


def _existing(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names if os.path.lexists(folder / name)]


def _after(folder: Path, step: int) -> list[Path]:
    later = [path for other_step, path in results.checkpoints(folder).items() if other_step > step]
    return _existing(folder, SUMMARY, MODEL) + later


def _check_ours(paths: Sequence[Path]) -> None:
    for path in paths:
        if not ownership.is_ours(path):
            raise ConfigError(
                f"{path} was not written by train, which needs that name for its results. "
                "Move it away, or choose another --output-dir."
            )


def _check_not_read(paths: Sequence[Path], inputs: Sequence[Path]) -> None:
    for result in paths:
        if any(path.resolve().is_relative_to(result.resolve()) for path in inputs):
            raise ConfigError(
                f"this run reads {result}, so it cannot overwrite it. Choose another --output-dir."
            )
