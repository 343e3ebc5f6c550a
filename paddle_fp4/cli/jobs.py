"""Turns the options of `train` and `compare` into jobs, and runs them. A job describes one training run."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

from paddle_fp4.cli import checkpoints, earlier_results, inputs, installed, ranks, results
from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.keys import arguments_to_config, split_arguments, split_config
from paddle_fp4.config.libraries import PADDLENLP
from paddle_fp4.config.options import merge_keys
from paddle_fp4.config.parsers import SWITCHES
from paddle_fp4.integrations import hub

Keys = dict[str, Any]  # a config, with its keys in lower case

# For each option that stands for a config key: that key, its metavar and its help.
_SHORTHANDS = {
    "--nproc": ("nproc", "N", "ranks (default: 1)"),
    "--backend": ("fp4_comm", "NAME", "auto, collective, pipelined, peer or mc2"),
    "--steps": ("max_steps", "N", "optimizer steps (default: 250)"),
    "--data": ("data", "FILE", "text or JSON Lines (default: Python's language reference)"),
    "--model": ("model_name_or_path", "MODEL", "a folder or Hugging Face name (default: a new small Llama)"),
    "--output-dir": ("output_dir", "DIR", "where results go (default: a new folder under runs/)"),
}
_SWITCHES = SWITCHES | {"none": False, "": False}
_PATH_KEYS = (
    *("data", "model_name_or_path", "output_dir", "resume_from_checkpoint"),
    *("logging_dir", "output_signal_dir", "metrics_output_path"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [CONFIG] [options] [--KEY VALUE ...]"
    for option, (key, metavar, text) in _SHORTHANDS.items():
        parser.add_argument(option, dest=key, metavar=metavar, help=text)
    parser.add_argument("--overwrite", action="store_true", help="replace the output folder's results")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(overrides=[])


def read_keys(args: argparse.Namespace) -> Keys:
    """The config's keys, overridden by `--key value` arguments, and those by the command's own options."""
    words = list(args.overrides)
    sources_of_keys = [files.read_config(words.pop(0))] if words and not words[0].startswith("-") else []
    fp4_arguments, other_words = split_arguments(words)
    sources_of_keys += [fp4_arguments, arguments_to_config(other_words)]
    sources_of_keys.append({key: getattr(args, key) for key, _, _ in _SHORTHANDS.values()})
    keys: Keys = {}
    for source in sources_of_keys:
        fp4_keys, others = split_config(source)
        keys = merge_keys(keys, fp4_keys)
        keys |= files.unique((key.lower(), v) for key, v in others.items() if v is not None)
    installed.require(PADDLENLP, "this command")
    for key in _PATH_KEYS:
        if key in keys:
            check_path(key, keys[key])
    path_keys = ["data", "model_name_or_path"]
    if _teacher(keys):
        path_keys.append("fp4_distill")
    for key in keys.keys() & path_keys:
        # Absolute, since a run may be resumed from another folder.
        path = os.path.expanduser(str(keys[key]))
        keys[key] = os.path.abspath(path) if os.path.exists(path) else path
    overwrite = switch_or_text(keys.get("overwrite_output_dir", False))
    if not isinstance(overwrite, bool):
        raise ConfigError(f"overwrite_output_dir={overwrite!r} must be true or false")
    return keys | {"overwrite_output_dir": args.overwrite or overwrite}


def check_path(name: str, value: Any) -> None:
    if isinstance(value, list | dict):
        raise ConfigError(f"{name} must be one path, not {value!r}. Quote a path that has spaces.")
    # An unset shell variable gives this. The default would be another text, model or folder than was meant.
    if not str(value).strip():
        raise ConfigError(f"{name} is empty. Give a path, or leave it out.")


def switch_or_text(value: Any) -> bool | str:
    """A bool if the value spells one, or else its text."""
    return _SWITCHES.get(str(value).strip().lower(), str(value))


def _teacher(keys: Keys) -> str | None:
    """The model that `fp4_distill` names, or None if it is only on or off."""
    value = keys.get("fp4_distill")
    return value if value and isinstance(value, str) else None


def output_folder(keys: Keys, command: str) -> Path:
    return Path(str(keys.get("output_dir", "")) or results.new_folder(command)).expanduser()


def make(
    keys: Keys, folder: Path, checkpoint: Path | None = None, can_resume: bool = False
) -> dict[str, Any]:
    """Check one run's recipe, text, folder and model, and describe it for the workers."""
    fp4_keys, settings = split_config(
        keys if checkpoint is None else checkpoints.resumed_keys(checkpoint, keys)
    )
    settings |= {"output_dir": str(folder), "resume_from_checkpoint": checkpoint and str(checkpoint)}
    try:
        nproc = inputs.positive_int(str(settings.pop("nproc", 1)))
    except argparse.ArgumentTypeError as error:
        raise ConfigError(f"nproc: {error}") from None
    inputs.recipe_of(fp4_keys)
    text, model = settings.get("data") or None, settings.get("model_name_or_path")
    checksum = inputs.check_text(text)
    if checkpoint is not None:
        checkpoints.check_same_text(checkpoint, checksum, text or "the built-in text")
    # A model may be given as the folder of the run that made it.
    models = [Path(path) for path in (model, _teacher(fp4_keys)) if path]
    sources = [*models, *(path / results.MODEL for path in models)]
    sources += [Path(path) for path in (text, checkpoint) if path]
    if checkpoint is not None and checkpoint.parent == folder.resolve():
        earlier_results.check_resumable(folder, checkpoints.step_of(checkpoint), sources)
    else:
        overwrite = settings.get("overwrite_output_dir", False)
        earlier_results.check_unused(folder, overwrite, sources, can_resume and checkpoint is None)
    model_folder = hub.find_model(model) if model else None
    if model_folder and Path(model_folder, hub.ADAPTER_CONFIG).exists():
        raise ConfigError(
            f"{model} is a LoRA adapter. Give its base model, or --resume the run that made it."
        )
    return {
        "flags": fp4_keys,
        "settings": settings,
        "nproc": nproc,
        "text": inputs.rereadable(text),
        "text_checksum": checksum,
        "model_folder": model_folder,
    }


def run(jobs: list[dict[str, Any]], folder: Path) -> list[dict[str, Any]]:
    """Run the jobs one after another on the same ranks, and return their summaries."""
    on_cpu = str(jobs[0]["settings"].get("device")).lower() == "cpu"
    return ranks.run_task("training", jobs, jobs[0]["nproc"], folder / results.LOGS, cpu=on_cpu)
