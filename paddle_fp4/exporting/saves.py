"""Finds the saves in a folder. The libraries remove little of an earlier one, so there may be several."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.integrations.hub import FLEX_FOLDER

INDEX = "model.safetensors.index.json"
# In the order in which `from_pretrained` looks for them. Only a resume reads the last.
MODEL = (INDEX, "model.safetensors", "model_state.pdparams.index.json", "model_state.pdparams", FLEX_FOLDER)
ADAPTER = (
    "peft_model.safetensors.index.json",
    "lora_model_state.pdparams",
    "peft_model.safetensors",
    FLEX_FOLDER,
)
# A rank puts its place before the last suffix, as in model_state.tp01_pp00.pdparams.
_PLACE = re.compile(r"\.(?:(?:tp|pp|shard|moe)\d+_?)+(?=\.\w+$)")


@dataclass(frozen=True)
class Save:
    axes: tuple[str, ...]  # what it is split along, such as ("tp", "pp")
    paths: list[Path]  # a weight file or an index for each rank, or the index of a flex checkpoint

    def __str__(self) -> str:
        return self.paths[0].name + (" (with its other ranks)" if len(self.paths) > 1 else "")

    @property
    def time(self) -> float:
        """When the first of its files was written."""
        return min(path.stat().st_mtime for path in self.paths)

    def files_by_rank(self) -> dict[int, list[Path]]:
        """The weight files of each tensor-parallel rank."""
        found: dict[int, list[Path]] = defaultdict(list)
        for path in self.paths:
            rank = re.search(r"\.tp(\d+)", path.name)
            found[int(rank[1]) if rank else 0] += listed_files(path) if path.suffix == ".json" else [path]
        return dict(found)


def find(folder: Path, names: tuple[str, ...], split_first: bool = False) -> list[Save]:
    """The saves under `names`, in the loader's order. `split_first` is for one that is told to split."""
    groups = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if (name := _PLACE.sub("", path.name)) in names and path.is_file():
            axes = tuple(re.findall(r"([a-z]+)\d", path.name))
            groups[names.index(name), ("tp" in axes) != split_first, axes].append(path)
    if indexes := sorted((folder / FLEX_FOLDER).glob("*.metadata")):
        groups[names.index(FLEX_FOLDER), False, ()] = indexes[-1:]
    return [Save(key[-1], groups[key]) for key in sorted(groups)]


def listed_files(index: Path) -> list[Path]:
    text = files.read_text(index)  # An index can be far larger than a config.
    try:
        paths = sorted({index.parent / Path(name).name for name in json.loads(text)["weight_map"].values()})
    except json.JSONDecodeError as error:
        raise ConfigError(f"{index}, line {error.lineno}: broken JSON: {error.msg}. Is it whole?") from None
    except (RecursionError, ValueError, LookupError, TypeError, AttributeError):
        paths = []
    if not paths:
        raise ConfigError(f'{index} is no index: it needs a "weight_map" from tensors to file names')
    for path in paths:
        if not os.path.isfile(path):
            raise ConfigError(
                f"{index} lists {path.name}, which is missing. If an earlier save left the index, delete it."
            )
    return paths
