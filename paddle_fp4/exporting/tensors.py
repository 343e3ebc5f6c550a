"""Reads a folder's weight files as whole NumPy arrays under PaddleNLP's names, with linears as [out, in]."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from safetensors import safe_open

from paddle_fp4.exporting.architecture import FUSED_KINDS, Architecture
from paddle_fp4.nlp import files
from paddle_fp4.nlp.errors import ConfigError

# A tensor is read when it is needed, so that a large model is never in memory twice.
Tensors = dict[str, Callable[[], np.ndarray]]

_MODEL_FILES = re.compile(r"(model|model_state)([.-].*)?\.(safetensors|pdparams)")
_ADAPTER_FILES = re.compile(r"(peft_model|lora_model_state)([.-].*)?\.(safetensors|pdparams)")


def read(folder: Path, architecture: Architecture, adapter: bool = False) -> tuple[Tensors, int, bool]:
    """The tensors, the number of tensor-parallel ranks that wrote them, and whether they are PyTorch's."""
    by_rank: dict[int, Tensors] = {}
    is_torch = False
    for path in _weight_files(folder, _ADAPTER_FILES if adapter else _MODEL_FILES):
        rank = re.search(r"[._]tp(\d+)", path.name)
        tensors, is_torch = _read_file(path)
        by_rank.setdefault(int(rank[1]) if rank else 0, {}).update(tensors)
    if is_torch:
        prefix = f"{architecture.prefix}."
        return {re.sub(r"^model\.", prefix, name): load for name, load in by_rank[0].items()}, 1, True
    degree = len(by_rank)
    if sorted(by_rank) != list(range(degree)) or any(t.keys() != by_rank[0].keys() for t in by_rank.values()):
        raise ConfigError(f"{folder} lacks a tensor-parallel rank's files. Gather them all in one folder.")
    shards = [from_paddle(by_rank[rank]) for rank in range(degree)]
    return (shards[0] if degree == 1 else _joined(shards, architecture)), degree, False


def _weight_files(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    paths = sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name))
    # Some publishers give one model in both formats.
    paths = [path for path in paths if path.suffix == ".safetensors"] or paths
    for index in folder.glob("*model.safetensors.index.json"):
        if pattern.fullmatch(index.name.removesuffix(".index.json")):
            names = json.loads(files.read_text(index))["weight_map"].values()
            paths = [folder / Path(name).name for name in sorted(set(names))]
    if not paths:
        raise ConfigError(f"{folder} has no weights in PaddleNLP's or transformers' file names")
    return paths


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


def from_paddle(tensors: Mapping[str, Callable[[], Any]]) -> Tensors:
    """Paddle holds a linear as [in, out], and gives bfloat16 to NumPy as uint16."""

    def load(name: str) -> np.ndarray:
        array = tensors[name]()
        array = array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array
        return array.T if "_proj." in name or name == "lm_head.weight" else array

    return {name: partial(load, name) for name in tensors}


def _joined(shards: list[Tensors], architecture: Architecture) -> Tensors:
    linears = architecture.linears(set()) | architecture.linears(set(FUSED_KINDS))
    whole_shapes, degree = architecture.other_shapes(), len(shards)

    def load(name: str) -> np.ndarray:
        layer, _, role = name.rpartition(".")
        pieces = [shard[name]() for shard in shards]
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
