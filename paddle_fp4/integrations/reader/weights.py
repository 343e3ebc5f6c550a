"""Reads a save as unsharded, unfused NumPy arrays under its library's names, with linears as [out, in]."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries import PADDLENLP
from paddle_fp4.integrations.reader import saves, stacked_experts, weight_files
from paddle_fp4.integrations.reader.architecture import (
    HEAD,
    ROUTER,
    Architecture,
    StoredLinear,
    fusing_kind,
    kind_of,
)
from paddle_fp4.integrations.reader.weight_files import GATHER_HINT, LazyTensors

LORA_ROLES = ("lora_A", "lora_AB", "lora_B")
_FLOATS = ("float64", "float32", "float16", "bfloat16")


@dataclass
class SavedWeights:
    """The tensors of one save, and how it stored them."""

    tensors: LazyTensors  # unfused
    fused: set[str]  # the kinds of layer that were saved fused
    degree: int  # the number of tensor-parallel ranks that wrote them
    is_torch: bool  # whether the files have Hugging Face's layout
    size: int  # of the files, in bytes
    notes: list[str] = field(default_factory=list)


def read(
    folder: Path,
    architecture: Architecture | None,
    names: tuple[str, ...] = saves.MODEL,
    is_split: bool | None = None,
) -> SavedWeights:
    """Read the folder's model or adapter. With no `architecture`, the tensors stay as Paddle holds them.

    `names` and `is_split` choose among the folder's saves, as in `saves.find`.
    """
    found = saves.find(folder, names, is_split)
    if not found:
        loader = architecture.library.title if architecture else PADDLENLP.title
        raise ConfigError(f"{folder} has no weights that {loader} would load: expected {' or '.join(names)}")
    chosen, *others = found
    read_save = partial(_read_save, architecture=architecture, is_full_model=names == saves.MODEL)
    weights = read_save(chosen)
    for other in others:
        if other.has_lost_its_shards or (
            not weights.is_torch and any(save.replaces(other) for save in found)
        ):
            weights.notes.append(f"{chosen} was read, as its library does, and not the earlier {other}.")
        # Equal copies are common: a model published in two formats, or one that PaddleNLP converted.
        elif not _is_copy(partial(read_save, other), weights):
            raise ConfigError(
                f"{folder} holds two saves with different weights, {chosen} and {other}. "
                "Move the one that is not meant out of the folder."
            )
    return weights


def _is_copy(read_other: Callable[[], SavedWeights], weights: SavedWeights) -> bool:
    """Whether another save has the same weights. It may leave out a tied head."""
    try:
        other = read_other().tensors
        for name, load in weights.tensors.items():
            if not is_weight(name) or (name == HEAD and name not in other):
                continue
            if name not in other or not is_same(other[name](), load()):
                return False
    except ConfigError:
        return False
    return True


def is_weight(name: str) -> bool:
    """False for the scaling state and the RoPE tables that a save may also hold."""
    return ".fp4_state." not in name and ".rotary_emb." not in name


def is_same(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether one is the other, perhaps in a narrower dtype."""
    wide, narrow = sorted((first, second), key=lambda array: -array.itemsize)
    return np.array_equal(wide.astype(narrow.dtype, copy=False), narrow)


def _read_save(save: saves.Save, architecture: Architecture | None, is_full_model: bool) -> SavedWeights:
    contents = weight_files.read_save(save)
    ranks, format_tag = contents.ranks, contents.format_tag
    degree, size = len(ranks), sum(path.stat().st_size for path in contents.paths)
    is_torch = format_tag not in (None, "", "np", "pd")
    if format_tag == "" and is_full_model:
        # PaddleFormers saves a model in Hugging Face's layout with no tag, but an adapter in Paddle's.
        is_torch = any(name.startswith("model.") for name in ranks[0])
    if architecture is None:
        return SavedWeights(ranks[0], set(), degree, is_torch, size)
    if is_full_model:
        architecture.check_extent(len(ranks[0]), size)
    shards = [from_stored(tensors, architecture, architecture.is_tied, is_torch) for tensors in ranks]
    tensors = shards[0] if degree == 1 else _merged_shards(shards, architecture)
    tensors = stacked_experts.unstacked(
        tensors, architecture, is_transposed=is_full_model and format_tag == "pt"
    )
    if is_full_model and architecture.is_tied and HEAD in tensors and architecture.embedding not in tensors:
        tensors[architecture.embedding] = tensors.pop(HEAD)  # Either name may be kept for a shared tensor.
    fused = fused_kinds(tensors, architecture)
    return SavedWeights(unfused(tensors, architecture), fused, degree, is_torch, size)


def from_stored(
    tensors: Mapping[str, Callable[[], Any]], architecture: Architecture, tied: bool, is_torch: bool = False
) -> LazyTensors:
    """Give tensors their canonical names, and make weights [out, in]. A `tied` head may be so already."""
    # PaddleFleet, known by its embedding's name, holds a router as [out, in] already.
    transposes_routers = not any(".embedding.embed_tokens" in name for name in tensors)

    def load(name: str) -> np.ndarray:
        array = weight_files.view_bfloat16(tensors[name]())
        layer, _, role = name.rpartition(".")
        # A save in Hugging Face's layout has transposed all but the LoRA matrices and the fused weights.
        if is_torch and role not in LORA_ROLES and kind_of(layer) not in architecture.fusable:
            return array
        if name == HEAD and architecture.family.head_is_linear:
            return array if tied and array.shape[1:] == (architecture.hidden,) else array.T
        is_linear = "_proj." in name or (transposes_routers and layer.endswith(f".{ROUTER}"))
        return array.T if is_linear else array

    return {architecture.canonical_name(name): partial(load, name) for name in tensors}


def with_gate_before_up(tensors: LazyTensors, architecture: Architecture, degree: int) -> LazyTensors:
    """Reorder the fused lora_B of an adapter whose shards were just concatenated: gate, up, gate, up..."""

    def load(name: str, linear: StoredLinear) -> np.ndarray:
        return _reordered(name, tensors[name](), linear, degree)

    linears = {
        f"{name}.lora_B": linear for name, linear in architecture.linears(architecture.fusable).items()
    }
    return tensors | {name: partial(load, name, linears[name]) for name in linears.keys() & tensors.keys()}


def _reordered(name: str, stacked: np.ndarray, linear: StoredLinear, degree: int) -> np.ndarray:
    """Put a column-parallel layer's rows, given rank after rank, in the order of the unsharded layer."""
    check_shape(name, stacked, (linear.outputs, *stacked.shape[1:]))
    return stacked[np.argsort(linear.rows_by_rank(degree).ravel())]


def _merged_shards(shards: list[LazyTensors], architecture: Architecture) -> LazyTensors:
    """Merge the tensor-parallel ranks' shards. A tensor that is not sharded is taken from the first rank."""
    linears = architecture.linears(set()) | architecture.linears(architecture.fusable)
    full_shapes, degree = architecture.other_shapes(), len(shards)
    full_shapes[HEAD] = full_shapes[architecture.embedding]
    # Under expert parallelism an expert is not split.
    for linear in linears.values():
        if ".experts." in linear.name:
            full_shapes[f"{linear.name}.weight"] = (linear.outputs, linear.inputs)

    def load(name: str) -> np.ndarray:
        layer, _, role = name.rpartition(".")
        pieces = [shard[name]() for shard in shards]
        if any(piece.shape != pieces[0].shape for piece in pieces):
            raise ConfigError(f"the ranks' parts of {name} differ in shape. {GATHER_HINT}")
        if stacked_experts.is_stacked(name) or pieces[0].shape == full_shapes.get(name):
            return pieces[0]
        if layer not in linears:
            return np.concatenate(pieces)
        linear = linears[layer]
        if linear.is_row_parallel:
            return np.concatenate(pieces, axis=1) if role in ("weight", "lora_A") else pieces[0]
        if role not in ("weight", "bias", "lora_B") or architecture.ranks_of(linear, degree) == 1:
            return pieces[0]
        return _reordered(name, np.concatenate(pieces), linear, degree)

    return {name: partial(load, name) for name in shards[0]}


def fused_kinds(names: Collection[str], architecture: Architecture) -> set[str]:
    """The fused kinds, such as qkv_proj, that occur in these names of tensors or layers."""
    layers = (layer for name in names for layer in (name, name.rpartition(".")[0]))
    return architecture.fusable.intersection(map(fusing_kind, layers))


def without_tied_head(tensors: LazyTensors, architecture: Architecture) -> LazyTensors:
    """Drop the head's weight if the config ties it and it does equal the embedding."""
    if architecture.is_tied and {HEAD, architecture.embedding} <= tensors.keys():
        head, embedding = tensors[HEAD](), tensors[architecture.embedding]()
        if is_same(head, embedding) or is_same(head.T, embedding):
            return {name: load for name, load in tensors.items() if name != HEAD}
    return tensors


def unfused(tensors: LazyTensors, architecture: Architecture) -> LazyTensors:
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
