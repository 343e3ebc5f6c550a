"""Reads a folder's weight files as whole NumPy arrays under PaddleNLP's names, with linears as [out, in]."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from safetensors import safe_open

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.exporting import saves
from paddle_fp4.exporting.architecture import FUSED_KINDS, HEAD, Architecture

# A tensor is read when it is needed, so that a large model is never in memory twice.
Tensors = dict[str, Callable[[], np.ndarray]]

NOT_WEIGHTS = (".fp4_state.", ".rotary_emb.")
_GATHER = "The folder needs every rank's files from one save, and none from an earlier one."


@dataclass
class Weights:
    tensors: Tensors  # unfused
    fused: set[str]  # the kinds of layer that were saved fused
    degree: int  # the number of tensor-parallel ranks that wrote them
    is_torch: bool
    time: float  # when the first file was written
    size: int  # of the files, in bytes
    notes: list[str] = field(default_factory=list)


def read(
    folder: Path, architecture: Architecture, names: tuple[str, ...] = saves.MODEL, split_first: bool = False
) -> Weights:
    """The weights that PaddleNLP would load, unless the folder holds others that are more likely meant."""
    found = saves.find(folder, names, split_first)
    if not found:
        raise ConfigError(f"{folder} has no weights that PaddleNLP would load: expected {' or '.join(names)}")
    chosen, *others = found
    read_save = partial(_read_save, architecture=architecture, is_whole=names == saves.MODEL)
    weights = read_save(chosen)
    for other in others:
        # Between two ways of splitting, the loader goes by how it was launched.
        is_rival = other.time > weights.time or (chosen.axes and other.axes and chosen.axes != other.axes)
        # A publisher may give one model in two formats, and PaddleNLP keeps what it converts.
        if is_rival and not _is_copy(partial(read_save, other), weights):
            raise ConfigError(
                f"{folder} holds two saves with different weights, {chosen} and {other}. "
                "Move the one that is not meant out of the folder."
            )
        if not is_rival:
            weights.notes.append(f"The export read {chosen}, as PaddleNLP does, and not the older {other}.")
    return weights


def _is_copy(read_other: Callable[[], Weights], weights: Weights) -> bool:
    try:
        theirs = read_other().tensors
        names = (name for name in weights.tensors if name != HEAD or name in theirs)
        return all(
            name in theirs and is_same(theirs[name](), weights.tensors[name]())
            for name in names
            if not any(part in name for part in NOT_WEIGHTS)
        )
    except ConfigError:
        return False


def is_same(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether one is the other, perhaps in a narrower dtype."""
    wide, narrow = sorted((first, second), key=lambda array: -array.itemsize)
    return np.array_equal(wide.astype(narrow.dtype, copy=False), narrow)


def _read_save(save: saves.Save, architecture: Architecture, is_whole: bool) -> Weights:
    paths, by_rank, is_torch = save.files_by_rank(), {}, False
    for rank in paths:
        by_rank[rank], is_torch = _read_files(paths[rank])
    facts = [path.stat() for held in paths.values() for path in held]
    degree, size, time = len(by_rank), sum(f.st_size for f in facts), min(f.st_mtime for f in facts)
    if sorted(by_rank) != list(range(degree)) or any(t.keys() != by_rank[0].keys() for t in by_rank.values()):
        raise ConfigError(f"the ranks' files in {save.paths[0].parent} do not make one model. {_GATHER}")
    if is_whole:
        architecture.check_extent(len(by_rank[0]), size)
    if is_torch:
        prefix = f"{architecture.prefix}."
        tensors = {re.sub(r"^model\.", prefix, name): load for name, load in by_rank[0].items()}
    else:
        shards = [from_paddle(by_rank[rank], architecture, architecture.is_tied) for rank in range(degree)]
        tensors = shards[0] if degree == 1 else _joined(shards, architecture)
    return Weights(unfused(tensors, architecture), fused_kinds(tensors), degree, is_torch, time, size)


def _read_files(paths: list[Path]) -> tuple[Tensors, bool]:
    """One rank's tensors. Pipeline stages may share one, but a stage of an earlier save has other values."""
    holders: dict[str, dict[Path, Callable[[], np.ndarray]]] = {}
    is_torch = False
    for path in paths:
        tensors, is_torch = _read_file(path)
        for name, loader in tensors.items():
            holders.setdefault(name, {})[path] = loader

    def load(name: str) -> np.ndarray:
        (first, loader), *others = holders[name].items()
        array = loader()
        for path, other in others:
            if array.tobytes() != other().tobytes():
                raise ConfigError(f"{first} and {path.name} hold different values of {name}. {_GATHER}")
        return array

    return {name: partial(load, name) for name in holders}, is_torch


def _read_file(path: Path) -> tuple[Tensors, bool]:
    try:
        if path.suffix == ".safetensors":
            file = safe_open(path, framework="np")
            names = file.keys()
            is_torch = (file.metadata() or {}).get("format") == "pt"
            return {name: partial(file.get_tensor, name) for name in names}, is_torch
        state = paddle.load(str(path), return_numpy=True)
        return {name: partial(np.asarray, value) for name, value in state.items()}, False
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ConfigError(f"cannot read {path}: {error}. Is the file whole?") from None


def from_paddle(tensors: Mapping[str, Callable[[], Any]], architecture: Architecture, tied: bool) -> Tensors:
    """Paddle holds a linear as [in, out], but for a `tied` head, and gives bfloat16 to NumPy as uint16."""

    def load(name: str) -> np.ndarray:
        array = tensors[name]()
        array = array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array
        if name == HEAD:
            return array if tied and array.shape[1:] == (architecture.hidden,) else array.T
        return array.T if "_proj." in name else array

    return {name: partial(load, name) for name in tensors}


def _joined(shards: list[Tensors], architecture: Architecture) -> Tensors:
    linears = architecture.linears(set()) | architecture.linears(set(FUSED_KINDS))
    whole_shapes, degree = architecture.other_shapes(), len(shards)
    whole_shapes[HEAD] = whole_shapes[architecture.embedding]

    def load(name: str) -> np.ndarray:
        layer, _, role = name.rpartition(".")
        pieces = [shard[name]() for shard in shards]
        if any(piece.shape != pieces[0].shape for piece in pieces):
            raise ConfigError(f"the ranks' parts of {name} differ in shape. {_GATHER}")
        if layer not in linears:
            return pieces[0] if pieces[0].shape == whole_shapes.get(name) else np.concatenate(pieces)
        linear = linears[layer]
        if linear.splits_inputs:
            return np.concatenate(pieces, axis=1) if role in ("weight", "lora_A") else pieces[0]
        if role not in ("weight", "bias", "lora_B") or architecture.ranks_of(linear, degree) == 1:
            return pieces[0]
        stacked = np.concatenate(pieces)
        check_shape(name, stacked, (linear.outputs, *stacked.shape[1:]))
        return stacked[np.argsort(linear.rows_by_rank(degree).ravel())]

    return {name: partial(load, name) for name in shards[0]}


def fused_kinds(tensors: Tensors) -> set[str]:
    return {kind for kind in FUSED_KINDS if any(f".{kind}." in name for name in tensors)}


def without_tied_head(tensors: Tensors, architecture: Architecture) -> Tensors:
    """Drop a head that is tied, and is indeed the embedding."""
    if architecture.is_tied and {HEAD, architecture.embedding} <= tensors.keys():
        head, embedding = tensors[HEAD](), tensors[architecture.embedding]()
        if is_same(head, embedding) or is_same(head.T, embedding):
            return {name: load for name, load in tensors.items() if name != HEAD}
    return tensors


def unfused(tensors: Tensors, architecture: Architecture) -> Tensors:
    """Split each fused weight and bias into Hugging Face's layers."""

    def load(name: str, outputs: int, rows: np.ndarray) -> np.ndarray:
        array = tensors[name]()
        return check_shape(name, array, (outputs, *array.shape[1:]))[rows]

    result = dict(tensors)
    for linear in architecture.linears(set(FUSED_KINDS)).values():
        for role in ("weight", "bias"):
            name = f"{linear.name}.{role}"
            if len(linear.parts) > 1 and name in result:
                del result[name]
                for part, rows in linear.parts.items():
                    result[f"{part}.{role}"] = partial(load, name, linear.outputs, rows)
    return result


def check_shape(name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.shape != shape:
        raise ConfigError(
            f"{name} has shape {list(array.shape)}, and the config gives {list(shape)}. "
            "A rank's file may be missing, or the base model may be the wrong one."
        )
    return array
