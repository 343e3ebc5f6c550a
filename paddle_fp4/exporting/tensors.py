"""Reads weight files as whole NumPy arrays under its library's names, with linears as [out, in]."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from safetensors import safe_open

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.exporting import experts, saves
from paddle_fp4.exporting.architecture import HEAD, ROUTER, Architecture, Linear, fusing_kind, kind_of
from paddle_fp4.paddle_api.flex_checkpoint import files_of_shards

# A tensor is read when it is needed, so that a large model is never in memory twice.
Tensors = dict[str, Callable[[], np.ndarray]]

NOT_WEIGHTS = (".fp4_state.", ".rotary_emb.")
LORA_ROLES = ("lora_A", "lora_AB", "lora_B")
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
    """The weights that the library would load, unless the folder holds others that are more likely meant."""
    found, loader = saves.find(folder, names, split_first), architecture.library.title
    if not found:
        raise ConfigError(f"{folder} has no weights that {loader} would load: expected {' or '.join(names)}")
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
            weights.notes.append(f"The export read {chosen}, as {loader} does, and not the older {other}.")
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
    if save.paths[0].suffix == ".metadata":
        (by_rank, paths), is_torch = _read_flex(save.paths[0]), False
    else:
        by_rank, paths, label = {}, [], None
        for rank, held in save.files_by_rank().items():
            by_rank[rank], label = _read_files(held)
            paths += held
        # PaddleFormers writes Hugging Face's layout without saying so, but leaves an adapter as it holds it.
        is_torch = label == "pt" or (label == "" and is_whole and architecture.library.saves_as_torch)
    facts = [path.stat() for path in paths]
    degree, size, time = len(by_rank), sum(f.st_size for f in facts), min(f.st_mtime for f in facts)
    if sorted(by_rank) != list(range(degree)) or any(t.keys() != by_rank[0].keys() for t in by_rank.values()):
        raise ConfigError(f"the ranks' files in {save.paths[0].parent} do not make one model. {_GATHER}")
    if is_whole:
        architecture.check_extent(len(by_rank[0]), size)
    shards = [
        from_stored(by_rank[rank], architecture, architecture.is_tied, is_torch) for rank in range(degree)
    ]
    tensors = experts.unstacked(shards[0] if degree == 1 else _joined(shards, architecture), architecture)
    fused = fused_kinds(tensors, architecture)
    return Weights(unfused(tensors, architecture), fused, degree, is_torch, time, size)


def _read_flex(index: Path) -> tuple[dict[int, Tensors], list[Path]]:
    """Each tensor-parallel rank's tensors, and their files. Replicas have shared out the writing."""
    try:
        shards = files_of_shards(index)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ConfigError(f"cannot read {index}: {error}. Is the file whole?") from None
    held = {path: _read_file(path)[0] for path in set().union(*shards.values())}
    stacks = {name: paths for name, paths in shards.items() if experts.is_stacked(name)}
    degree = max((len(paths) for name, paths in shards.items() if name not in stacks), default=bool(stacks))
    if not degree or any(name not in held[path] for name, paths in shards.items() for path in paths):
        raise ConfigError(f"the files in {index.parent} do not hold what its index lists. {_GATHER}")
    by_rank = {
        rank: {name: held[paths[rank % len(paths)]][name] for name, paths in shards.items()}
        for rank in range(degree)
    }
    for name, paths in stacks.items():  # Their shards are those of expert-parallel ranks.
        for tensors in by_rank.values():
            tensors[name] = partial(_end_to_end, [held[path][name] for path in paths])
    return by_rank, list(held)


def _end_to_end(loaders: Iterable[Callable[[], np.ndarray]]) -> np.ndarray:
    return np.concatenate([load() for load in loaders])


def _read_files(paths: list[Path]) -> tuple[Tensors, str | None]:
    """One rank's tensors. Pipeline stages may share one, but a stage of an earlier save has other values."""
    holders: dict[str, dict[Path, Callable[[], np.ndarray]]] = {}
    label = None
    for path in paths:
        tensors, label = _read_file(path)
        for name, loader in tensors.items():
            holders.setdefault(name, {})[path] = loader

    def load(name: str) -> np.ndarray:
        (first, loader), *others = holders[name].items()
        array = loader()
        for path, other in others:
            if array.tobytes() != other().tobytes():
                if experts.is_stacked(name) and "moe" in path.name:
                    return _end_to_end(holders[name].values())
                raise ConfigError(f"{first} and {path.name} hold different values of {name}. {_GATHER}")
        return array

    return {name: partial(load, name) for name in holders}, label


def _read_file(path: Path) -> tuple[Tensors, str | None]:
    """Its tensors, and the format that it names: empty if none, and None for a pickle."""
    try:
        if path.suffix == ".safetensors":
            file = safe_open(path, framework="np")
            names = file.keys()
            label = (file.metadata() or {}).get("format", "")
            return {name: partial(file.get_tensor, name) for name in names}, label
        state = paddle.load(str(path), return_numpy=True)
        return {name: partial(np.asarray, value) for name, value in state.items()}, None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ConfigError(f"cannot read {path}: {error}. Is the file whole?") from None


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
            raise ConfigError(f"the ranks' parts of {name} differ in shape. {_GATHER}")
        if experts.is_stacked(name) or pieces[0].shape == whole_shapes.get(name):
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
