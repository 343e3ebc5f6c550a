"""Tells what `train` wrote in an output folder from a user's files that have the same names."""

from __future__ import annotations

import json
from pathlib import Path

from paddle_fp4.cli import checkpoints, results
from paddle_fp4.integrations.model_files import kinds

LISTING = ".paddle-fp4.files"  # every file of the run's models and checkpoints, as JSON Lines
# The keys that every release has written to each of these files, or to each of its lines.
_KEYS = {
    results.METRICS: {"step", "loss", "learning_rate", "tokens_per_second"},
    results.SUMMARY: {"recipe", "converted_layers", "held_out_loss"},
    results.MONITOR: {"step", "layer", "snr_db"},
    results.SETTINGS: {"nproc", "max_steps", "disable_tqdm", "prediction_loss_only"},
}
_SAVED_FOLDERS = (kinds.STARTING_FILES_FOLDER, "additional_chat_templates")


def list_files(saved: Path) -> None:
    """Note the files of a model or checkpoint that was just saved, so that later additions show."""
    with (saved.parent / LISTING).open("a") as listing:
        listing.writelines(json.dumps({"file": name}) + "\n" for name in _files_in(saved))


def is_run(folder: Path) -> bool:
    """Whether `train` has run in this folder. The monitor's file is no sign: any Trainer may write it."""
    return any(_has_our_keys(folder / name) for name in (results.SETTINGS, results.METRICS, results.SUMMARY))


def is_ours(result: Path) -> bool:
    """Whether `train` made this file or folder. An empty one counts, since it has nothing to lose."""
    if result.name in _KEYS:
        return _has_our_keys(result) or (result.is_file() and result.stat().st_size == 0)
    if not result.is_dir():
        return False
    if not (names := _files_in(result)) or (result / checkpoints.RECORD).is_file():
        return True
    if _listed(result.parent).intersection(names) and is_run(result.parent):
        return True
    # An earlier release's, or one that was cut short. Any Trainer writes this file, so it is not enough.
    first_file = "config.json" if result.name == results.BASE else "training_args.bin"
    return (result / first_file).is_file() and is_run(result.parent)


def added_file(result: Path) -> Path | None:
    """A file that someone else put into one of the run's models or checkpoints."""
    if not result.is_dir():
        return None
    names, listed = _files_in(result), _listed(result.parent)
    if listed.intersection(names):
        return next((result.parent / name for name in names if name not in listed), None)
    # With no listing, only the kind of a file tells.
    copied = result / kinds.STARTING_FILES_FOLDER
    added = [result / name for name in kinds.unknown_files(result) if not (copied / name).exists()]
    added += [path for path in result.iterdir() if path.is_dir() and path.name not in _SAVED_FOLDERS]
    return min(added, default=None)


def _files_in(saved: Path) -> list[str]:
    paths = (path for path in saved.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(str(path.relative_to(saved.parent)) for path in paths)


def _listed(folder: Path) -> set[str]:
    path = folder / LISTING
    return {row["file"] for row in results.read_lines(path)} if path.is_file() else set()


def _has_our_keys(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        text = file.readline() if path.suffix == ".jsonl" else file.read()
    try:
        contents = json.loads(text)
    except ValueError:
        return False
    return isinstance(contents, dict) and contents.keys() >= _KEYS[path.name]
