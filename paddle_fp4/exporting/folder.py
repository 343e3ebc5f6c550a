"""The output folder. Its files are made aside and moved in together, so a failed export loses nothing."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.numpy import save_file

from paddle_fp4.exporting.tokenizer import TOKENIZER_FILES
from paddle_fp4.nlp.errors import ConfigError

SHARD_BYTES = 4 * 10**9
_STAGING = ".exporting"
# The config goes first and comes last: without it no reader takes the folder for a model.
_OUTPUTS = ("config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json")


def check_unused(folder: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"the output folder {folder} is a file. Choose another.")
    if any(folder.resolve() == path.resolve() for path in inputs):
        raise ConfigError(f"the export reads {folder}, so it cannot write there. Choose another folder.")
    held = [path for path in folder.glob("*") if not path.name.startswith(_STAGING)]
    if held and not overwrite:
        raise ConfigError(f"{folder} is not empty ({min(held).name}). Choose another, or pass --overwrite.")


@contextlib.contextmanager
def staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder to write in. If all goes well, its files replace those of an earlier export."""
    lock = folder / f"{_STAGING}.lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0), contextlib.ExitStack() as cleanup:
            cleanup.callback(lock.unlink, missing_ok=True)
            check_unused(folder, overwrite)
            staging = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder)))
            yield staging
            for pattern in (*_OUTPUTS, *TOKENIZER_FILES.values()):
                for old in list(folder.glob(pattern)):
                    old.unlink()
            for path in sorted(staging.iterdir(), key=lambda path: path.name == "config.json"):
                path.replace(folder / path.name)
    except Timeout:
        raise ConfigError(f"another export is writing to {folder}. Choose another folder.") from None
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot write to {folder}: {error}") from None


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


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
        write_json(folder / _OUTPUTS[-1], {"metadata": {"total_size": total}, "weight_map": index})
    return total


def _shards(batches: Iterable[Mapping[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for batch in batches:
        if shard and sum(array.nbytes for array in (*shard.values(), *batch.values())) > SHARD_BYTES:
            yield shard
            shard = {}
        shard |= {name: np.ascontiguousarray(array) for name, array in batch.items()}
    yield shard
