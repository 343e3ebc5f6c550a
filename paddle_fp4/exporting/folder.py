"""The output folder of an export.

Files are written to a staging folder and moved in at the end, so a failed export loses nothing. A manifest
lists them, and no file that it does not list is ever replaced or removed.
"""

from __future__ import annotations

import contextlib
import filecmp
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from filelock import Timeout
from safetensors import SafetensorError
from safetensors.numpy import save_file

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.writing import locked_folder, write_json
from paddle_fp4.integrations.model_files import is_document
from paddle_fp4.integrations.reader import saves

SHARD_BYTES = 4 * 10**9
_STAGING = ".exporting"
_LOCK = f"{_STAGING}.lock"
# A server takes these for the folder's model, so another model's may not stay beside an export.
_MODEL_FILES = ("config.json", "model.safetensors", saves.INDEX)

MANIFEST = "fp4_export.json"
MANIFEST_VERSION = 1
# Each file's SHA-256, by its relative path. Weights have one, since a later save may put master weights under
# the same name. So do model cards and licences, which become the user's once edited. Other files have None:
# an export whose config was edited is still an export.
Manifest = dict[str, str | None]


def check_unused(folder: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse a folder that the export reads, or one that is not empty unless `overwrite` is set."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"the output folder {folder} is a file. Choose another.")
    if any(folder.resolve() == path.resolve() for path in inputs):
        raise ConfigError(f"the export reads {folder}, so it cannot write there. Choose another folder.")
    paths = [path for path in folder.glob("*") if path.name != _LOCK and not _is_staging(path)]
    if paths and not overwrite:
        raise ConfigError(f"{folder} is not empty ({min(paths).name}). Choose another, or pass --overwrite.")


def _is_staging(path: Path) -> bool:
    return bool(re.fullmatch(rf"\{_STAGING}\w{{8}}", path.name)) and path.is_dir()


@contextlib.contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder to write in. If the block succeeds, its files replace an earlier export's."""
    try:
        with locked_folder(folder, _LOCK):
            check_unused(folder, overwrite)
            # We hold the lock, so any staging folder was left by a killed export.
            for leftover in filter(_is_staging, list(folder.iterdir())):
                shutil.rmtree(leftover)
            with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
                yield Path(staging)
                _move_in(Path(staging), folder)
    except Timeout:
        raise ConfigError(f"another export is writing to {folder}. Choose another folder.") from None
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot write to {folder}: {error}") from None


def check_replaceable(staging: Path, folder: Path) -> Manifest:
    """Raise if the staged files would replace any that is not an earlier export's. Returns that export's."""
    earlier = _listed_files(folder)
    for name in sorted({*_MODEL_FILES, *_file_names(staging)} - earlier.keys()):
        if old := _file_in_the_way(staging, folder, name):
            raise ConfigError(
                f"{old} is not listed as an earlier export's, or has been saved over since, and --overwrite "
                f"replaces only the files in {MANIFEST}. Choose another folder, or move the file away."
            )
    return earlier


def _file_in_the_way(staging: Path, folder: Path, name: str) -> Path | None:
    """The file that blocks `name`, if any. An identical copy, or the user's own model card, does not."""
    for parent in (folder / parent for parent in Path(name).parents[:-1]):
        if parent.is_symlink() or parent.is_file():
            return parent
    old = folder / name
    if not os.path.lexists(old) or is_document(name):
        return None
    is_copy = name not in _MODEL_FILES and old.is_file() and filecmp.cmp(old, staging / name, shallow=False)
    return None if is_copy else old


def _move_in(staging: Path, folder: Path) -> None:
    old = check_replaceable(staging, folder)
    # A file that is there and is not listed stays, in place of ours, and stays unlisted.
    names = (name for name in _file_names(staging) if name in old or not os.path.lexists(folder / name))
    new = _describe_files(staging, names)

    # In this order, a kill at any point leaves every file listed, and config.json only with a complete model.
    _write_manifest(folder, old, new)
    for name in sorted(old, key=lambda name: name != "config.json"):
        (folder / name).unlink()
        for parent in (folder / parent for parent in Path(name).parents[:-1]):
            if not any(parent.iterdir()):
                parent.rmdir()
    for name in sorted(new, key=lambda name: name == "config.json"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)
    _write_manifest(folder, new)


def write_weights(folder: Path, batches: Iterable[Mapping[str, np.ndarray]]) -> int:
    """Write the tensors as they come, in files of about SHARD_BYTES, and return their size."""
    names: list[list[str]] = []
    total = 0
    for number, shard in enumerate(_shards(batches)):
        # transformers needs the "pt" tag. Files are numbered for now, as their names need the total count.
        save_file(shard, folder / str(number), metadata={"format": "pt"})
        names.append(list(shard))
        total += sum(array.nbytes for array in shard.values())
    count = len(names)
    index: dict[str, str] = {}
    for number, names_in_shard in enumerate(names):
        file = "model.safetensors" if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
        # safetensors makes its files private, and a server is often another user.
        (folder / file).touch()
        (folder / str(number)).chmod((folder / file).stat().st_mode)
        (folder / str(number)).replace(folder / file)
        index |= dict.fromkeys(names_in_shard, file)
    if count > 1:
        write_json(folder / saves.INDEX, {"metadata": {"total_size": total}, "weight_map": index})
    return total


def _shards(batches: Iterable[Mapping[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for batch in batches:
        if shard and sum(array.nbytes for array in (*shard.values(), *batch.values())) > SHARD_BYTES:
            yield shard
            shard = {}
        shard |= {name: np.asarray(array, order="C") for name, array in batch.items()}
    yield shard


def _describe_files(folder: Path, names: Iterable[str]) -> Manifest:
    listed: Manifest = dict.fromkeys(sorted(names))
    for name in listed:
        if name.endswith(".safetensors") or is_document(name):
            listed[name] = _sha256(folder / name)
    return listed


def _file_names(folder: Path) -> list[str]:
    """The relative paths of all files under the folder."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _is_inside(folder: Path, name: str) -> bool:
    """Whether the relative path stays inside the folder, with no `..` and no link to another folder."""
    parts = name.split("/")
    if {"", ".", ".."} & set(parts) or "\0" in name:
        return False
    return not any(os.path.islink(folder.joinpath(*parts[:depth])) for depth in range(1, len(parts)))


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def _write_manifest(folder: Path, *manifests: Manifest) -> None:
    entries = [{"name": name, "sha256": digest} for each in manifests for name, digest in each.items()]
    write_json(folder / MANIFEST, {"version": MANIFEST_VERSION, "files": entries})


def _listed_files(folder: Path) -> Manifest:
    """The files of an earlier export in `folder`, as its manifest lists them, less those changed since."""
    if not (folder / MANIFEST).exists():
        return {}
    manifest = files.read_stored(folder / MANIFEST)
    entries = manifest.get("files")
    if manifest.get("version") != MANIFEST_VERSION or not isinstance(entries, list):
        raise ConfigError(
            f"{folder / MANIFEST} is not a list of an export's files in version {MANIFEST_VERSION}. "
            "Choose another folder."
        )
    names = {str(entry.get("name")) for entry in entries if isinstance(entry, dict)}
    present = [name for name in names if _is_inside(folder, name) and os.path.isfile(folder / name)]
    found = _describe_files(folder, present)
    return {name: digest for name, digest in found.items() if {"name": name, "sha256": digest} in entries}
