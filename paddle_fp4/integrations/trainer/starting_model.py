"""Keeps the starting model's tokenizer, templates, generation config, code and licence with each save.

The libraries save only some of them, and by the time of an export the starting model may have moved.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.writing import PARTIAL_SUFFIX, write_file
from paddle_fp4.integrations import model_files
from paddle_fp4.integrations.model_files import generation
from paddle_fp4.integrations.trainer.library import config_of, loaded_modules, warn
from paddle_fp4.nn.names import without_lora

_ATTRIBUTE = "fp4_starting_folder"


def find(name: object, config: dict[str, Any]) -> Path | None:
    """Return that model's folder on this machine, if it has the config's shape. Nothing is downloaded."""
    if not name or not isinstance(name, str | os.PathLike):
        return None
    folder = Path(name).expanduser()
    candidates = [folder, folder / "model"] if os.path.isdir(folder) else _in_caches(os.fspath(name))
    return next((path.resolve() for path in candidates if model_files.is_same_model(path, config)), None)


def folders_of(model: Any) -> list[Path]:
    """Return the folder that a model in memory came from, if it can be found. No library records it."""
    inner, config = without_lora(model), _config_values(model)
    base = getattr(getattr(model, "lora_config", None), "base_model_name_or_path", None)
    # This key may be left over from the model's own ancestor, which a cache may hold too.
    named = str(config.get("_name_or_path") or "")
    for name in (getattr(inner, _ATTRIBUTE, None), base, os.path.isdir(named) and named):
        if folder := find(name, config):
            return [folder]
    return []


class StartingFiles:
    """The files, read as training starts: a run may save over the model that it started from."""

    def __init__(self, trainer: Any) -> None:
        self._model = trainer.model
        self._contents: dict[str, bytes] = {}
        config = _config_values(self._model)
        tokenizer = getattr(trainer, "tokenizer", None)
        given = find(getattr(trainer.args, "model_name_or_path", None), config)
        folders = [given, *folders_of(self._model), find(getattr(tokenizer, "name_or_path", None), config)]
        folder = next(filter(None, folders), None) if config else None
        if folder is None:
            return
        setattr(without_lora(self._model), _ATTRIBUTE, str(folder))
        if trainer.args.should_save:
            try:
                self._contents = model_files.gather(model_files.search_folders(folder)).contents
            except (ConfigError, OSError) as error:
                warn(f"This run's saves will lack the starting model's other files: {error}")

    def write(self, folder: Path) -> None:
        contents, kept = dict(self._contents), folder / model_files.STARTING_FILES_FOLDER
        # An adapter's save has no generation config, nor has a flex one.
        if contents or not (folder / generation.FILE).exists():
            contents |= self._generation_config()
        if kept.is_symlink():
            kept.unlink()
        for path in kept.rglob("*"):
            is_stale = path.relative_to(kept).as_posix() not in contents
            # A partial file may be that of a rank on another node.
            if is_stale and not path.is_dir() and not path.name.endswith(PARTIAL_SUFFIX):
                path.unlink(missing_ok=True)
        for name, data in contents.items():
            write_file(kept / name, data)

    def _generation_config(self) -> dict[str, bytes]:
        own = getattr(without_lora(self._model), "generation_config", None)
        if own is None or not hasattr(own, "to_json_string"):
            return {}
        start = json.loads(self._contents.get(generation.FILE, b"{}"))
        settings = generation.merged(
            start, json.loads(own.to_json_string()), _config_values(self._model), True
        )
        return {generation.FILE: json.dumps(settings, indent=2).encode()}


def _config_values(model: Any) -> dict[str, Any]:
    config = config_of(without_lora(model))
    return config.to_dict() if config is not None and hasattr(config, "to_dict") else {}


def _in_caches(name: str) -> list[Path]:
    """Return where the libraries keep a model that they have downloaded, from any of their hubs."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        return []
    homes = [Path(module.MODEL_HOME) for module in loaded_modules("utils.env")]
    homes.append(Path(os.environ.get("AISTUDIO_CACHE_HOME", "~/.cache/aistudio"), "models").expanduser())
    homes.append(Path(os.environ.get("MODELSCOPE_CACHE", "~/.cache/modelscope/hub"), "models").expanduser())
    configs = [try_to_load_from_cache(name, "config.json", cache) for cache in (None, *homes)]
    snapshots = [Path(path).parent for path in configs if isinstance(path, str)]
    return snapshots + [home / name for home in homes]
