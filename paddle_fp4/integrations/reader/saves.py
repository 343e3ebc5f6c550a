"""Finds the saved weights in a folder. It may hold several saves, since the libraries seldom delete one."""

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
# The names of a model's and an adapter's weights, in the order in which `from_pretrained` looks for them.
# It never reads the last, which only a resumed run does.
MODEL = (INDEX, "model.safetensors", "model_state.pdparams.index.json", "model_state.pdparams", FLEX_FOLDER)
ADAPTER = (
    "peft_model.safetensors.index.json",
    "lora_model_state.pdparams",
    "peft_model.safetensors",
    FLEX_FOLDER,
)
# Each rank adds its position before the last suffix, as in model_state.tp01_pp00.pdparams.
_RANK_SUFFIX = re.compile(r"\.(?:(?:tp|pp|shard|moe)\d+_?)+(?=\.\w+$)")


@dataclass(frozen=True)
class Save:
    """The files that one call of `save_pretrained`, or one checkpoint, wrote."""

    name: str  # of its file or index, without the rank's suffix
    axes: tuple[str, ...]  # the kinds of parallelism that it is split by, such as ("tp", "pp")
    paths: list[Path]  # a weight file or an index for each rank, or the index of a flex checkpoint

    def __str__(self) -> str:
        return self.paths[0].name + (" (with its other ranks)" if len(self.paths) > 1 else "")

    def replaces(self, other: Save) -> bool:
        """Whether this is `other` saved again in shards. PaddleNLP would have deleted earlier shards."""
        return (self.name, self.axes) == (f"{other.name}.index.json", other.axes)

    @property
    def has_lost_its_shards(self) -> bool:
        """Whether only its indexes are left, because a later save deleted the shards."""
        indexes = [path for path in self.paths if path.suffix == ".json"]
        return bool(indexes) and not any(
            os.path.isfile(index.parent / name) for index in indexes for name in _listed_names(index)
        )

    def files_by_rank(self) -> dict[int, list[Path]]:
        """The weight files of each tensor-parallel rank."""
        found: dict[int, list[Path]] = defaultdict(list)
        for path in self.paths:
            rank = re.search(r"\.tp(\d+)", path.name)
            found[int(rank[1]) if rank else 0] += listed_files(path) if path.suffix == ".json" else [path]
        return dict(found)


def find(folder: Path, names: tuple[str, ...], is_split: bool | None = None) -> list[Save]:
    """The saves under `names`, in the order in which the library's loader would try them.

    `is_split` prefers those that are, or are not, split over tensor-parallel ranks. It is known for an
    adapter, whose config is rewritten by every save.
    """
    paths: dict[tuple[str, tuple[str, ...]], list[Path]] = defaultdict(list)  # by a save's name and axes
    for path in sorted(folder.iterdir()):
        name = _RANK_SUFFIX.sub("", path.name)
        if name in names and path.is_file():
            axes = tuple(re.findall(r"([a-z]+)\d", path.name))
            paths[name, axes].append(path)
    if indexes := sorted((folder / FLEX_FOLDER).glob("*.metadata")):
        paths[FLEX_FOLDER, ()] = indexes[-1:]
    found = [Save(name, axes, save_paths) for (name, axes), save_paths in paths.items()]
    found.sort(key=lambda save: (names.index(save.name), "tp" in save.axes, save.axes))
    return [save for save in found if ("tp" in save.axes) == is_split] or found


def _listed_names(index: Path) -> list[Path]:
    text = files.read_text(index)  # An index can be far larger than a config.
    try:
        names = sorted({Path(name) for name in json.loads(text)["weight_map"].values()})
    except json.JSONDecodeError as error:
        raise ConfigError(f"{index}, line {error.lineno}: broken JSON: {error.msg}. Is it whole?") from None
    except (RecursionError, ValueError, LookupError, TypeError, AttributeError):
        names = []
    if not names:
        raise ConfigError(f'{index} is no index: it needs a "weight_map" from tensors to file names')
    return names


def listed_files(index: Path) -> list[Path]:
    """The weight files that an index lists. Raises if one is missing or lies outside the folder."""
    names = _listed_names(index)
    for name in names:
        if name.is_absolute() or ".." in name.parts:
            raise ConfigError(
                f"{index} lists {name}, which is outside its folder. List the file by its name."
            )
        if not os.path.isfile(index.parent / name):
            raise ConfigError(
                f"{index} lists {name}, which is missing. If an earlier save left the index, delete it."
            )
    return [index.parent / name for name in names]
