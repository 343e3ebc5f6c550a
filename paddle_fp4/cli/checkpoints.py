"""Tells a whole checkpoint from one that a kill or a full disk cut short.

Before the Trainer writes one, its record says that it is unfinished. When every rank is done, the record
lists the files and their sizes. It also holds the run's settings, for `resume`.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import zipfile
from pathlib import Path
from typing import Any

from paddle_fp4.cli import display, results
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.keys import split_config
from paddle_fp4.config.options import OPTIONS, UNSET, Option
from paddle_fp4.config.parsers import SWITCHES, as_text
from paddle_fp4.core.writing import write_json

RECORD = "run_record.json"
PICKLES = (".pdparams", ".pdopt", ".pth")


def begin(checkpoint: Path) -> None:
    checkpoint.mkdir(exist_ok=True)
    write_json(checkpoint / RECORD, {"version": 1})


def finish(checkpoint: Path, run: dict[str, Any]) -> None:
    paths = (path for path in sorted(checkpoint.iterdir()) if path.is_file() and path.name != RECORD)
    sizes = {path.name: path.stat().st_size for path in paths}
    write_json(checkpoint / RECORD, {"version": 1, **run, "files": sizes})


def read_record(checkpoint: Path) -> dict[str, Any] | None:
    """None for a checkpoint from a release that wrote no record."""
    path = checkpoint / RECORD
    return json.loads(path.read_text()) if path.exists() else None


def step_of(checkpoint: Path) -> int:
    return json.loads((checkpoint / "trainer_state.json").read_text())["global_step"]


def set_aside_later(checkpoint: Path) -> Path | None:
    """Move the run's later whole checkpoints to a new folder, or the next resume would take one of them."""
    run, step = checkpoint.parent, step_of(checkpoint)
    later = [
        path
        for n, path in results.checkpoints(run).items()
        if n > step and path.is_dir() and not defect(path)
    ]
    if not later:
        return None
    aside = next(path for n in itertools.count(1) if not (path := run / f"abandoned-{n}").exists())
    aside.mkdir()
    for path in later:
        path.rename(aside / path.name)
    return aside


def defect(checkpoint: Path) -> str | None:
    """Why the checkpoint is not whole, or None if it is."""
    for path in sorted(checkpoint.iterdir()):
        if path.is_file() and _is_cut_short(path):
            return f"{path.name} is cut short"
    record = read_record(checkpoint)
    if record is not None and "files" not in record:
        return "its writing never finished"
    for name in record["files"] if record else _expected_files(checkpoint):
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if record and (checkpoint / name).stat().st_size < record["files"][name]:
            return f"{name} is cut short"
    return None


def _expected_files(checkpoint: Path) -> list[str]:
    """With no record: the first rank's last file, and an optimizer's file for each shard of the model."""
    shards = [path.name for path in checkpoint.glob("model_state*.pdparams")]
    optimizers = [name.replace("model_state", "optimizer").replace(".pdparams", ".pdopt") for name in shards]
    sharded = any(checkpoint.glob("optimizer*shard*"))
    return ["trainer_state.json", "scheduler.pdparams", *([] if sharded else optimizers)]


def _is_cut_short(path: Path) -> bool:
    """Each of the Trainer's formats shows where it must end."""
    size = path.stat().st_size
    with path.open("rb") as file:
        try:
            if path.suffix == ".json":
                json.load(file)
            elif path.suffix == ".npz":
                return not zipfile.is_zipfile(file)
            elif path.suffix in PICKLES:
                file.seek(-1, os.SEEK_END)
                return file.read() != b"."  # A pickle's last instruction.
            elif path.suffix == ".safetensors":
                header = json.loads(file.read(min(size, int.from_bytes(file.read(8), "little"))))
                ends = [entry["data_offsets"][1] for entry in header.values() if "data_offsets" in entry]
                return size < file.tell() + max(ends, default=0)
        except (OSError, ValueError):
            return True
    return False


# A checkpoint's weights and optimizer state fit only these values.
_FIXED = {
    *("model_name_or_path", "model_type", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "fuse_attention_qkv", "fuse_attention_ffn", "lora", "lora_rank"),
    *("nproc", "tensor_parallel_degree", "pipeline_parallel_degree", "sharding", "sharding_parallel_degree"),
}
# These say where a run's results go, not how it trains.
UNRECORDED = ("output_dir", "overwrite_output_dir", "resume_from_checkpoint")
PRETRAINING_RATE = 1e-3


def find_checkpoint(place: Path, max_steps: Any = None) -> Path:
    """`place` itself if it is a checkpoint, or else the newest whole one in it."""
    candidates = list(results.checkpoints(place).values())
    if not candidates and place.is_dir() and _looks_like_checkpoint(place):
        if problem := defect(place):
            raise ConfigError(
                f"{place} is not whole: {problem}. Pass its run's folder for the newest whole one."
            )
        return place.resolve()
    passed_over: list[str] = []
    for path in filter(Path.is_dir, candidates):
        problem = defect(path)
        if not problem and path != candidates[-1] and _died_at_the_end(path, max_steps):
            problem = "it leaves no step to take, and the run's results were never written"
        if not problem:
            for reason in passed_over:
                display.note(f"passing over {reason}.")
            return path.resolve()
        passed_over.append(f"{path.name}: {problem}")
    if passed_over:
        raise ConfigError(f"no whole checkpoint in {place} ({passed_over[0]}). Start again with --overwrite.")
    raise ConfigError(f"no checkpoint to resume at {place}. Runs write them with --save_steps N.")


def _looks_like_checkpoint(place: Path) -> bool:
    return place.name.startswith("checkpoint-") or (place / "trainer_state.json").exists()


def _died_at_the_end(checkpoint: Path, max_steps: Any) -> bool:
    recorded = (read_record(checkpoint) or {}).get("settings", {})
    is_last = _plain(max_steps or recorded.get("max_steps")) == step_of(checkpoint)
    return is_last and not (checkpoint.parent / results.SUMMARY).exists()


def merge(checkpoint: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The run's recorded keys with `given` over them. Each change is announced, or refused."""
    record = read_record(checkpoint)
    if record is None:
        display.note(f"resuming from {checkpoint}, which records no settings: only those given now are used.")
        return {"learning_rate": PRETRAINING_RATE} | given  # the default of the releases that wrote those
    fp4_keys, others = split_config(record["settings"])
    own = dict.fromkeys(OPTIONS, UNSET) | fp4_keys | others
    changed = {key for key in given.keys() - UNRECORDED if _plain(given[key]) != _plain(own.get(key))}
    changes = {key: f"{key} from {_shown(own.get(key))} to {_shown(given[key])}" for key in sorted(changed)}
    refused = [change for key, change in changes.items() if key in _FIXED and not _has_moved(key, own)]
    if refused:
        raise ConfigError(
            f"a resumed run keeps its model and its ranks, and this one changes {', '.join(refused)}. "
            "Leave that out, or start a new run."
        )
    display.note(f"resuming from {checkpoint}, with that run's settings.")
    for change in changes.values():
        display.note(f"this run changes {change}.")
    for key, option in OPTIONS.items():
        if key not in given and _variable_differs(option, own[key]):
            display.note(
                f"the run's own setting beats the variable {option.variable}. To change it, pass --{key}."
            )
    # Each of the two batch sizes follows from the other.
    if "global_batch_size" in changed:
        own.pop("per_device_train_batch_size", None)
    elif "per_device_train_batch_size" in own | given:
        own.pop("global_batch_size", None)
    return own | given


def check_same_text(checkpoint: Path, checksum: str, source: str) -> None:
    if (read_record(checkpoint) or {}).get("text_checksum", checksum) != checksum:
        display.note(f"{source} is not the text that the run had, so its batches differ from here on.")


def _variable_differs(option: Option, value: Any) -> bool:
    text = os.environ.get(option.variable, "").strip()
    try:
        return bool(text) and option.parse(option.variable, text) != value
    except ValueError:
        return True


def _has_moved(key: str, own: dict[str, Any]) -> bool:
    """The base model's folder may be given anew once it is gone."""
    folder = Path(str(own.get(key)))
    return key == "model_name_or_path" and folder.is_absolute() and not folder.exists()


def _shown(value: Any) -> str:
    if value in (None, UNSET):
        return "its default"
    return json.dumps(value) if isinstance(value, dict) else as_text(value)


def _plain(value: Any) -> Any:
    """One form for what the command line and a config spell differently, such as "1e-3" and 0.001."""
    if isinstance(value, dict):
        value = json.dumps(value)
    text = "" if value is None else as_text(value)
    with contextlib.suppress(ValueError):
        return float(SWITCHES.get(text.lower(), text))
    return text if "/" in text else text.lower()
