"""The output folder. Its files are made aside and moved in together, so a failed export loses nothing."""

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
# Whoever wrote these, a reader takes them for the folder's model.
_MODEL_FILES = ("config.json", "model.safetensors", saves.INDEX)


def check_unused(folder: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"the output folder {folder} is a file. Choose another.")
    if any(folder.resolve() == path.resolve() for path in inputs):
        raise ConfigError(f"the export reads {folder}, so it cannot write there. Choose another folder.")
    held = [path for path in folder.glob("*") if path.name != _LOCK and not _is_staging(path)]
    if held and not overwrite:
        raise ConfigError(f"{folder} is not empty ({min(held).name}). Choose another, or pass --overwrite.")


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


def check_room(staging: Path, folder: Path) -> Listing:
    """Refuse if a file that is no export's is in the way. Returns the earlier export's files."""
    own = own_files(folder)
    for name in sorted({*_MODEL_FILES, *names_in(staging)} - own.keys()):
        if old := _obstacle(staging, folder, name):
            raise ConfigError(
                f"{old} is not listed as an earlier export's, or has been saved over since, and --overwrite "
                "replaces nothing else. Choose another folder, or move the file away."
            )
    return own


def _obstacle(staging: Path, folder: Path, name: str) -> Path | None:
    """What lies where a new file must go, unless it can stand in: a copy, or the user's own model card."""
    for parent in (folder / parent for parent in Path(name).parents[:-1]):
        if parent.is_symlink() or parent.is_file():
            return parent
    old = folder / name
    if not os.path.lexists(old) or is_document(name):
        return None
    is_copy = name not in _MODEL_FILES and old.is_file() and filecmp.cmp(old, staging / name, shallow=False)
    return None if is_copy else old


def _move_in(staging: Path, folder: Path) -> None:
    old = check_room(staging, folder)
    # What is there already, and is no export's, stands in for ours and stays its owner's.
    names = (name for name in names_in(staging) if name in old or not os.path.lexists(folder / name))
    new = listing(staging, names)

    # Wherever a kill falls, each file is listed, and there is a config only beside a whole model.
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
        # transformers takes no other format's files.
        save_file(shard, folder / str(number), metadata={"format": "pt"})
        names.append(list(shard))
        total += sum(array.nbytes for array in shard.values())
    count = len(names)
    index: dict[str, str] = {}
    for number, held in enumerate(names):
        file = "model.safetensors" if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
        # safetensors makes its files private, and a server is often another user.
        (folder / file).touch()
        (folder / str(number)).chmod((folder / file).stat().st_mode)
        (folder / str(number)).replace(folder / file)
        index |= dict.fromkeys(held, file)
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


MANIFEST = "fp4_export.json"
MANIFEST_VERSION = 1
# A file is listed by its path in the folder, such as adapter/adapter_config.json.
# A weight file is listed with its SHA-256, since a later save may put master weights under the same name.
# So is a model card or a licence, which is its user's own once it is edited.
# The other files are listed with none: people edit an export's configs, and it is an export still.
Listing = dict[str, str | None]


def listing(folder: Path, names: Iterable[str]) -> Listing:
    listed: Listing = dict.fromkeys(sorted(names))
    for name in listed:
        if name.endswith(".safetensors") or is_document(name):
            listed[name] = _digest(folder / name)
    return listed


def names_in(folder: Path) -> list[str]:
    """The paths of the files in it and in its sub-folders."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def is_inside(folder: Path, name: str) -> bool:
    """Whether that path stays in the folder: it does not lead up, or through a link to another folder."""
    parts = name.split("/")
    if {"", ".", ".."} & set(parts) or "\0" in name:
        return False
    return not any(os.path.islink(folder.joinpath(*parts[:depth])) for depth in range(1, len(parts)))


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def _write_manifest(folder: Path, *listings: Listing) -> None:
    entries = [{"name": name, "sha256": digest} for each in listings for name, digest in each.items()]
    write_json(folder / MANIFEST, {"version": MANIFEST_VERSION, "files": entries})


def own_files(folder: Path) -> Listing:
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
    found = listing(folder, (n for n in names if is_inside(folder, n) and os.path.isfile(folder / n)))
    return {name: digest for name, digest in found.items() if {"name": name, "sha256": digest} in entries}
