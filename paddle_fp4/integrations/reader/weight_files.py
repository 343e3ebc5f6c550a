"""Reads the weight files of one save. Each tensor keeps the name and the layout that it was stored with."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.integrations.reader import saves, stacked_experts
from paddle_fp4.paddle_api import PaddleChangedError, pickles
from paddle_fp4.paddle_api.pickles import files_of_shards

# By name, a function that reads the tensor. So a large model is never in memory twice.
LazyTensors = dict[str, Callable[[], np.ndarray]]

GATHER_HINT = "The folder needs every rank's files from one save, and none from an earlier one."
_DTYPES: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn, "BOOL": bool}
_DTYPES |= {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (2, 4, 8)}
_DTYPES |= {"I8": np.int8, "U8": np.uint8}


class SaveContents(NamedTuple):
    ranks: list[LazyTensors]  # those of each tensor-parallel rank
    format_tag: str | None  # safetensors' "format" metadata: empty if it has none, and None for a pickle
    paths: list[Path]


def read_save(save: saves.Save) -> SaveContents:
    by_rank: dict[int, LazyTensors] = {}
    format_tag = None
    if save.paths[0].suffix == ".metadata":
        by_rank, paths = _read_flex(save.paths[0])
    else:
        paths = []
        for rank, files in save.files_by_rank().items():
            by_rank[rank], format_tag = _read_files(files)
            paths += files
    ranks = range(len(by_rank))
    if sorted(by_rank) != list(ranks) or any(other.keys() != by_rank[0].keys() for other in by_rank.values()):
        raise ConfigError(f"the ranks' files in {save.paths[0].parent} do not make one model. {GATHER_HINT}")
    return SaveContents([by_rank[rank] for rank in ranks], format_tag, paths)


def _read_flex(index: Path) -> tuple[dict[int, LazyTensors], list[Path]]:
    """Each tensor-parallel rank's tensors in a flex checkpoint, and its files. Any rank may hold a tensor."""
    try:
        shards = files_of_shards(index)
    except ConfigError:
        raise
    except (PaddleChangedError, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"cannot read {index}: {error}. Is the file whole?") from None
    tensors_by_file = {}
    for path in set().union(*shards.values()):
        tensors_by_file[path], _ = read_file(path)
    stacks = {name: paths for name, paths in shards.items() if stacked_experts.is_stacked(name)}
    degree = max((len(paths) for name, paths in shards.items() if name not in stacks), default=bool(stacks))
    if not degree or any(
        name not in tensors_by_file[path] for name, paths in shards.items() for path in paths
    ):
        raise ConfigError(f"the files in {index.parent} do not hold what its index lists. {GATHER_HINT}")
    by_rank = {
        rank: {name: tensors_by_file[paths[rank % len(paths)]][name] for name, paths in shards.items()}
        for rank in range(degree)
    }
    for name, paths in stacks.items():  # Stacks are sharded by expert, not by tensor-parallel rank.
        for tensors in by_rank.values():
            tensors[name] = partial(_concatenated, [tensors_by_file[path][name] for path in paths])
    return by_rank, list(tensors_by_file)


def _concatenated(loaders: Iterable[Callable[[], np.ndarray]]) -> np.ndarray:
    return np.concatenate([load() for load in loaders])


def _read_files(paths: list[Path]) -> tuple[LazyTensors, str | None]:
    """One tensor-parallel rank's tensors. Pipeline stages may share a tensor, and must then agree on it."""
    holders: dict[str, dict[Path, Callable[[], np.ndarray]]] = {}
    format_tag = None
    for path in paths:
        tensors, format_tag = read_file(path)
        for name, loader in tensors.items():
            holders.setdefault(name, {})[path] = loader

    def load(name: str) -> np.ndarray:
        (first, loader), *others = holders[name].items()
        array = loader()
        for path, other in others:
            if array.tobytes() != other().tobytes():
                if stacked_experts.is_stacked(name) and "moe" in path.name:
                    return _concatenated(holders[name].values())
                raise ConfigError(f"{first} and {path.name} hold different values of {name}. {GATHER_HINT}")
        return array

    return {name: partial(load, name) for name in holders}, format_tag


def read_file(path: Path) -> tuple[LazyTensors, str | None]:
    """The file's tensors, and its format tag as in `SaveContents`."""
    try:
        if path.suffix == ".safetensors":
            return _read_safetensors(path)
        state = pickles.load_tensors(path)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot read {path}: {error}. Is the file whole?") from None
    return {name: partial(view_bfloat16, np.asarray(value)) for name, value in state.items()}, None


def view_bfloat16(array: np.ndarray) -> np.ndarray:
    """Paddle gives bfloat16 to NumPy as uint16."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


def _read_safetensors(path: Path) -> tuple[LazyTensors, str]:
    """The safetensors library only checks the header, because it can't give NumPy an FP8 tensor."""
    with safe_open(path, framework="np") as checked, path.open("rb") as file:
        format_tag = (checked.metadata() or {}).get("format", "")
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)

    def load(name: str) -> np.ndarray:
        entry = header[name]
        if entry["dtype"] not in _DTYPES:
            raise ConfigError(f"{path} holds {name} as {entry['dtype']}. It may be: {', '.join(_DTYPES)}.")
        first, stop = entry["data_offsets"]
        data = np.fromfile(path, np.uint8, stop - first, offset=start + first)
        return view_bfloat16(data.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"]))

    return {name: partial(load, name) for name in header}, format_tag
