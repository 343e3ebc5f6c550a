"""`train`'s checkpoints: which are complete, which one a run resumes from, and with what settings.

A kill or a full disk can leave a checkpoint half written. So its run_record.json is written twice: empty
before the Trainer saves, and with the files' sizes and the run's settings once every rank is done.
"""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
from pathlib import Path
from typing import Any

from paddle_fp4.cli import display, results
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.keys import split_config
from paddle_fp4.config.options import OPTIONS, UNSET, Option, merge_keys, spelled_out
from paddle_fp4.config.parsers import SWITCHES, as_text
from paddle_fp4.core.writing import write_json

RECORD = "run_record.json"
PICKLES = (".pdparams", ".pdopt", ".pth")


def begin(checkpoint: Path) -> None:
    """Mark a checkpoint as incomplete, before the Trainer writes it."""
    checkpoint.mkdir(exist_ok=True)
    write_json(checkpoint / RECORD, {"version": 1})


def finish(checkpoint: Path, run: dict[str, Any]) -> None:
    """Mark a checkpoint as complete, and record `run`'s settings in it."""
    paths = (path for path in sorted(checkpoint.iterdir()) if path.is_file() and path.name != RECORD)
    sizes = {path.name: path.stat().st_size for path in paths}
    write_json(checkpoint / RECORD, {"version": 1, **run, "files": sizes})


def read_record(checkpoint: Path) -> dict[str, Any] | None:
    """None for a checkpoint from a release that wrote no record."""
    path = checkpoint / RECORD
    return json.loads(path.read_text()) if path.exists() else None


def step_of(checkpoint: Path) -> int:
    return json.loads((checkpoint / "trainer_state.json").read_text())["global_step"]


def defect(checkpoint: Path) -> str | None:
    """Why the checkpoint is incomplete, or None if it is complete."""
    for path in sorted(checkpoint.iterdir()):
        if path.is_file() and _is_truncated(path):
            return f"{path.name} is truncated"
    record = read_record(checkpoint)
    if record is not None and "files" not in record:
        return "its writing never finished"
    for name in record["files"] if record else _expected_files(checkpoint):
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if record and (checkpoint / name).stat().st_size < record["files"][name]:
            return f"{name} is truncated"
    return None


def _expected_files(checkpoint: Path) -> list[str]:
    """For a checkpoint with no record: the files that are written last, and each shard's optimizer state."""
    shards = [path.name for path in checkpoint.glob("model_state*.pdparams")]
    optimizers = [name.replace("model_state", "optimizer").replace(".pdparams", ".pdopt") for name in shards]
    sharded = any(checkpoint.glob("optimizer*shard*"))
    return ["trainer_state.json", "scheduler.pdparams", *([] if sharded else optimizers)]


def _is_truncated(path: Path) -> bool:
    """Whether the file ends before its format says that it should."""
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


# A resumed run can't change these: the checkpoint's weights and optimizer state depend on them.
_FIXED_ON_RESUME = {
    *("model_name_or_path", "model_type", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "fuse_attention_qkv", "fuse_attention_ffn", "lora", "lora_rank"),
    *("nproc", "tensor_parallel_degree", "pipeline_parallel_degree", "sharding", "sharding_parallel_degree"),
}
# These say where a run's results go, not how it trains.
UNRECORDED = ("output_dir", "overwrite_output_dir", "resume_from_checkpoint")
PRETRAINING_RATE = 1e-3  # the default learning rate of a new model


def find_checkpoint(folder: Path, max_steps: Any = None) -> Path:
    """`folder` itself if it is a checkpoint, or else the newest complete one in it."""
    candidates = list(results.checkpoints(folder).values())
    if not candidates and folder.is_dir() and _looks_like_checkpoint(folder):
        if problem := defect(folder):
            raise ConfigError(
                f"{folder} is incomplete: {problem}. Pass its run's folder to take the newest complete one."
            )
        return folder.resolve()
    skipped: list[str] = []
    for path in filter(Path.is_dir, candidates):
        problem = defect(path)
        if not problem and path != candidates[-1] and _stopped_before_results(path, max_steps):
            problem = "it is at the last step, and the run's results were never written"
        if not problem:
            for reason in skipped:
                display.note(f"skipping {reason}.")
            return path.resolve()
        skipped.append(f"{path.name}: {problem}")
    if skipped:
        raise ConfigError(f"no complete checkpoint in {folder} ({skipped[0]}). Start again with --overwrite.")
    raise ConfigError(f"no checkpoint to resume at {folder}. Runs write them with --save_steps N.")


def _looks_like_checkpoint(folder: Path) -> bool:
    return folder.name.startswith("checkpoint-") or (folder / "trainer_state.json").exists()


def _stopped_before_results(checkpoint: Path, max_steps: Any) -> bool:
    """Whether the run saved its last step, then died. The Trainer must take a step to write its results."""
    recorded = (read_record(checkpoint) or {}).get("settings", {})
    is_last = _normalized(max_steps or recorded.get("max_steps")) == step_of(checkpoint)
    return is_last and not (checkpoint.parent / results.SUMMARY).exists()


def resumed_keys(checkpoint: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint's recorded keys, updated with those `given`. Each change is reported, or refused."""
    record = read_record(checkpoint)
    if record is None:
        display.note(f"resuming from {checkpoint}, which records no settings: only those given now are used.")
        return {"learning_rate": PRETRAINING_RATE} | given  # the default when such checkpoints were written
    fp4_keys, others = split_config(record["settings"])
    recorded = dict.fromkeys(OPTIONS, UNSET) | fp4_keys | others
    before, after = spelled_out(recorded), spelled_out(merge_keys(recorded, given))
    changes = {}
    for key in sorted(after.keys() - UNRECORDED):
        old, new = before.get(key), after[key]
        if _normalized(old) != _normalized(new):
            changes[key] = f"{key} from {_shown(old)} to {_shown(new)}"
    refused = [
        change for key, change in changes.items() if key in _FIXED_ON_RESUME and not _has_moved(key, recorded)
    ]
    if refused:
        raise ConfigError(
            f"a resumed run keeps its model and its ranks, and this one changes {', '.join(refused)}. "
            "Leave that out, or start a new run."
        )
    display.note(f"resuming from {checkpoint}, with that run's settings.")
    for change in changes.values():
        display.note(f"this run changes {change}.")
    for key, option in OPTIONS.items():
        if key not in given and _variable_differs(option, recorded[key]):
            display.note(
                f"the run's own setting overrides the variable {option.variable}. To change it, pass --{key}."
            )
    # Each of the two batch sizes follows from the other.
    if "global_batch_size" in changes:
        recorded.pop("per_device_train_batch_size", None)
    elif "per_device_train_batch_size" in recorded | given:
        recorded.pop("global_batch_size", None)
    return merge_keys(recorded, given)


def check_same_text(checkpoint: Path, checksum: str, source: str) -> None:
    if (read_record(checkpoint) or {}).get("text_checksum", checksum) != checksum:
        display.note(f"{source} is not the text that the run had, so its batches differ from here on.")


def _variable_differs(option: Option, value: Any) -> bool:
    text = os.environ.get(option.variable, "").strip()
    try:
        return bool(text) and option.parse(option.variable, text) != value
    except ValueError:
        return True


def _has_moved(key: str, recorded: dict[str, Any]) -> bool:
    """Whether `key` is the starting model's folder and that is gone, so that a new path may be given."""
    folder = Path(str(recorded.get(key)))
    return key == "model_name_or_path" and folder.is_absolute() and not folder.exists()


def _shown(value: Any) -> str:
    if value in (None, UNSET):
        return "its default"
    return as_text(value)


def _normalized(value: Any) -> Any:
    """A form in which values can be compared however they were spelled, such as "1e-3" and 0.001."""
    text = "" if value is None else as_text(value)
    with contextlib.suppress(ValueError):
        return float(SWITCHES.get(text.lower(), text))
    return text if "/" in text else text.lower()
