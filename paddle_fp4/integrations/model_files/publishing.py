"""Reads files for a folder that will be published, and removes local paths and secrets from them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.writing import json_bytes

# The libraries save the arguments that a config or a tokenizer was loaded with.
_SECRET_KEY = re.compile(
    r"((use_auth|auth|access|hf|hub|api)_)?token|.*(secret|password|api_key|private_key).*"
)
_ORIGIN_KEY = re.compile(r".*name_or_path|cache_dir|init_inputs|proxies")
_PATH_KEY = re.compile(r".*(file|path|dir|folder)")
_ABSOLUTE = re.compile(r"(~?/|[A-Za-z]:\\)[^{}\n]*[/\\][^{}\n]*")
_RUN_KEY = re.compile(
    r"key|username|output_dir|learning_rate|lr|.*batch_size.*|global_step|epoch|(.*_)?loss|optimizer"
    r"|weight_map|(train|eval)_.*|data|text|src|tgt|messages|input|output|instruction|prompt|question"
)


def read(folder: Path, name: str) -> bytes:
    """The file's bytes. A config is rewritten if it has private keys, or is not plain UTF-8."""
    path = _checked_path(folder, name)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if not name.endswith("config.json"):
        return data
    settings = files.read_stored(path)
    public = scrubbed(settings)
    # transformers takes neither a byte-order mark nor UTF-16.
    is_plain_utf8 = data.lstrip()[:1] == b"{" and b"\0" not in data
    return data if is_plain_utf8 and public == settings else json_bytes(public)


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    return scrubbed(files.read_stored(_checked_path(folder, name)))


def scrubbed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A config without access tokens, and without the paths that its files were loaded from."""
    public = {}
    for key, value in settings.items():
        if _SECRET_KEY.fullmatch(key) or _ORIGIN_KEY.fullmatch(key) or _is_path(key, value):
            continue
        if key == "auto_map":
            value = _without_folders(value)
        elif isinstance(value, dict) and key.endswith(("config", "kwargs")):
            value = scrubbed(value)
        public[key] = value
    return public


def is_public(settings: Mapping[str, Any]) -> bool:
    """Whether a JSON file that we don't know holds only settings: no secrets, paths, data or a run's keys."""
    for key, value in settings.items():
        name = key.lower()
        if _SECRET_KEY.fullmatch(name) or _ORIGIN_KEY.fullmatch(name) or _RUN_KEY.fullmatch(name):
            return False
        if isinstance(value, dict) and not is_public(value):
            return False
        for item in value if isinstance(value, list) else [value]:
            is_record = isinstance(value, list) and isinstance(item, dict)
            is_prose = isinstance(item, str) and item.count(" ") > 2
            if is_record or is_prose or _is_path(name, item):
                return False
    return True


def is_cached(path: Path) -> bool:
    """Whether it links to its contents in the Hugging Face cache, or in git-annex's store."""
    target = path.resolve()
    return target.parent.name == "blobs" or "/annex/objects/" in target.as_posix()


def _checked_path(folder: Path, name: str) -> Path:
    """Refuse a huge file, and a link to an unrelated one: a downloaded folder may link to anything."""
    path = folder / name
    target = path.resolve()
    is_renamed = target.parent == path.parent.resolve() and target.stem == path.stem
    if not (target.name == path.name or is_renamed or is_cached(path)):
        raise ConfigError(
            f"{path} is a link to {target}, which may be private. To publish it, put a copy there."
        )
    if path.stat().st_size > files.MAX_STORED_BYTES:
        raise ConfigError(
            f"{path} is over the limit of {files.MAX_STORED_BYTES:,} bytes. Is it the right file?"
        )
    return path


def _is_path(key: str, value: object) -> bool:
    if not isinstance(value, str):
        return False
    if _PATH_KEY.fullmatch(key):
        return "/" in value or "\\" in value
    return not key.endswith(("_token", "_strings")) and _ABSOLUTE.fullmatch(value) is not None


def _without_folders(classes: Any) -> Any:
    """transformers writes a class that it loaded from a folder as /that/folder--module.Class."""
    if isinstance(classes, dict):
        return {kind: _without_folders(value) for kind, value in classes.items()}
    if isinstance(classes, list):
        return [_without_folders(value) for value in classes]
    if isinstance(classes, str) and not re.match(r"\w[\w.-]*/\w[\w.-]*--", classes):
        return classes.rpartition("--")[2]
    return classes
