"""Reads a save as whole NumPy arrays under its library's names, with linears as [out, in]."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.integrations.libraries import PADDLENLP
from paddle_fp4.integrations.reader import saves, stacked_experts, weight_files
from paddle_fp4.integrations.reader.architecture import (
    HEAD,
    ROUTER,
    Architecture,
    Linear,
    fusing_kind,
    kind_of,
)
from paddle_fp4.integrations.reader.weight_files import GATHER, Tensors

NOT_WEIGHTS = (".fp4_state.", ".rotary_emb.")
LORA_ROLES = ("lora_A", "lora_AB", "lora_B")
_FLOATS = ("float64", "float32", "float16", "bfloat16")


@dataclass
class Weights:
    tensors: Tensors  # unfused
    fused: set[str]  # the kinds of layer that were saved fused
    degree: int  # the number of tensor-parallel ranks that wrote them
    is_torch: bool
    size: int  # of the files, in bytes
    notes: list[str] = field(default_factory=list)


def read(
    folder: Path,
    architecture: Architecture | None,
    names: tuple[str, ...] = saves.MODEL,
    is_split: bool | None = None,
) -> Weights:
    """The folder's one model or adapter. With no `architecture`, the tensors stay as Paddle holds them."""
    found = saves.find(folder, names, is_split)
    if not found:
        loader = architecture.library.title if architecture else PADDLENLP.title
        raise ConfigError(f"{folder} has no weights that {loader} would load: expected {' or '.join(names)}")
    chosen, *others = found
    read_save = partial(_read_save, architecture=architecture, is_whole=names == saves.MODEL)
    weights = read_save(chosen)
    for other in others:
        if other.is_emptied or (not weights.is_torch and any(save.replaces(other) for save in found)):
            weights.notes.append(f"{chosen} was read, as its library does, and not the earlier {other}.")
        # A publisher may give one model in two formats, and PaddleNLP keeps what it converts.
        elif not _is_copy(partial(read_save, other), weights):
            raise ConfigError(
                f"{folder} holds two saves with different weights, {chosen} and {other}. "
                "Move the one that is not meant out of the folder."
            )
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


def _read_save(save: saves.Save, architecture: Architecture | None, is_whole: bool) -> Weights:
    ranks, label, paths = weight_files.read_save(save)
    degree, size = len(ranks), sum(path.stat().st_size for path in paths)
    is_torch = label not in (None, "", "np", "pd")
    if label == "" and is_whole:
        # PaddleFormers writes Hugging Face's layout without saying so, but leaves an adapter as it holds it.
        is_torch = any(name.startswith("model.") for name in ranks[0])
    if architecture is None:
        return Weights(ranks[0], set(), degree, is_torch, size)
    if is_whole:
        architecture.check_extent(len(ranks[0]), size)
    shards = [from_stored(tensors, architecture, architecture.is_tied, is_torch) for tensors in ranks]
    tensors = shards[0] if degree == 1 else _joined(shards, architecture)
    tensors = stacked_experts.unstacked(tensors, architecture, is_turned=is_whole and label == "pt")
    if is_whole and architecture.is_tied and HEAD in tensors and architecture.embedding not in tensors:
        tensors[architecture.embedding] = tensors.pop(HEAD)  # Either name may be kept for a shared tensor.
    fused = fused_kinds(tensors, architecture)
    return Weights(unfused(tensors, architecture), fused, degree, is_torch, size)


def from_stored(
    tensors: Mapping[str, Callable[[], Any]], architecture: Architecture, tied: bool, is_torch: bool = False
) -> Tensors:
    """Paddle holds a linear as [in, out], but for a `tied` head, and gives bfloat16 to NumPy as uint16."""
    turns_routers = not any(".embedding.embed_tokens" in name for name in tensors)  # PaddleFleet's does not

    def load(name: str) -> np.ndarray:
        array = tensors[name]()
        array = array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array
        layer, _, role = name.rpartition(".")
        # A save for transformers turns only the weights that transformers has.
        if is_torch and role not in LORA_ROLES and kind_of(layer) not in architecture.fusable:
            return array
        if name == HEAD and architecture.family.head_is_linear:
            return array if tied and array.shape[1:] == (architecture.hidden,) else array.T
        return array.T if "_proj." in name or (turns_routers and layer.endswith(f".{ROUTER}")) else array

    return {architecture.usual_name(name): partial(load, name) for name in tensors}


def in_order_of_parts(tensors: Tensors, architecture: Architecture, degree: int) -> Tensors:
    """Mend an adapter whose ranks were merely put end to end: each had its share of gate, then of up."""

    def load(name: str, linear: Linear) -> np.ndarray:
        return _reordered(name, tensors[name](), linear, degree)

    linears = {
        f"{name}.lora_B": linear for name, linear in architecture.linears(architecture.fusable).items()
    }
    return tensors | {name: partial(load, name, linears[name]) for name in linears.keys() & tensors.keys()}


def _reordered(name: str, stacked: np.ndarray, linear: Linear, degree: int) -> np.ndarray:
    check_shape(name, stacked, (linear.outputs, *stacked.shape[1:]))
    return stacked[np.argsort(linear.rows_by_rank(degree).ravel())]


def _joined(shards: list[Tensors], architecture: Architecture) -> Tensors:
    linears = architecture.linears(set()) | architecture.linears(architecture.fusable)
    whole_shapes, degree = architecture.other_shapes(), len(shards)
    whole_shapes[HEAD] = whole_shapes[architecture.embedding]
    # Under expert parallelism an expert is not split.
    whole_shapes |= {f"{n}.weight": (x.outputs, x.inputs) for n, x in linears.items() if ".experts." in n}

    def load(name: str) -> np.ndarray:
        layer, _, role = name.rpartition(".")
        pieces = [shard[name]() for shard in shards]
        if any(piece.shape != pieces[0].shape for piece in pieces):
            raise ConfigError(f"the ranks' parts of {name} differ in shape. {GATHER}")
        if stacked_experts.is_stacked(name) or pieces[0].shape == whole_shapes.get(name):
            return pieces[0]
        if layer not in linears:
            return np.concatenate(pieces)
        linear = linears[layer]
        if linear.splits_inputs:
            return np.concatenate(pieces, axis=1) if role in ("weight", "lora_A") else pieces[0]
        if role not in ("weight", "bias", "lora_B") or architecture.ranks_of(linear, degree) == 1:
            return pieces[0]
        return _reordered(name, np.concatenate(pieces), linear, degree)

    return {name: partial(load, name) for name in shards[0]}


def fused_kinds(names: Collection[str], architecture: Architecture) -> set[str]:
    """Those among these names of tensors or layers."""
    layers = (layer for name in names for layer in (name, name.rpartition(".")[0]))
    return architecture.fusable.intersection(map(fusing_kind, layers))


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
    for linear in architecture.linears(architecture.fusable).values():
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


def check_values(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.name not in _FLOATS:
        raise ConfigError(f"{name} is stored as {array.dtype}. It may be: {', '.join(_FLOATS)}.")
    if not np.isfinite(array).all():
        raise ConfigError(f"{name} holds NaN or Inf. Give a checkpoint from before the run diverged.")
    return array
