"""Reads the recipe records and input amaxes that a Trainer saved, and checks that they match the weights."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.recipe import Recipe, parse
from paddle_fp4.integrations.model_files import STARTING_FILES_FOLDER
from paddle_fp4.integrations.reader import stacked_experts
from paddle_fp4.integrations.reader.architecture import Architecture, StoredLinear
from paddle_fp4.integrations.reader.weights import SavedWeights
from paddle_fp4.integrations.trainer.digest import DTYPES, Digest
from paddle_fp4.integrations.trainer.record import (
    INPUTS_FILES,
    INPUTS_VERSION,
    RECORD_FILES,
    RECORD_VERSION,
    Record,
)

_ADAPTER_ROLE = re.compile(r"lora_[AB]$")


def read(folder: Path, weights: SavedWeights, architecture: Architecture) -> Record | None:
    """The recipe record in `folder`, merged over the pipeline stages, or None if it has none."""
    stages = {path: _read_version(path, RECORD_VERSION) for path in sorted(folder.glob(RECORD_FILES))}
    if not stages:
        return None
    merged = _merged_stages(stages)
    if merged.version > 1:
        for path, stage in stages.items():
            _check_weights(path, _digests(path, stage), weights, architecture)
    return merged


def _merged_stages(stages: Mapping[Path, dict[str, Any]]) -> Record:
    (first_path, first), *others = stages.items()
    merged = _parse_stage(first_path, first)
    for path, stage in others:
        record = _parse_stage(path, stage)
        differs = any(stage.get(key) != first.get(key) for key in ("version", "step", "stages"))
        if differs or record.degree != merged.degree or record.recipes.keys() & merged.recipes.keys():
            raise ConfigError(
                f"{path} does not fit the stages before it, so the records are from different saves. "
                "Delete the earlier save's."
            )
        merged.add(record)
    if first.get("stages") not in (None, len(stages)):
        raise ConfigError(
            f"{first_path} is one of {first['stages']!r} pipeline stages' records, and its folder has "
            f"{len(stages)}. Gather every rank's files from one save."
        )
    return merged


def _parse_stage(path: Path, stage: dict[str, Any]) -> Record:
    layers = stage.get("layers")
    lists: dict[str, Any] = {key: stage.get(key, []) for key in ("unsplit", "spared")}
    lists["overridden"] = stage.get("overridden")
    if not (isinstance(layers, dict) and all(isinstance(names, list) for names in lists.values())):
        raise ConfigError(f'{path} is damaged: it needs a table of "layers" and a list of "overridden"')
    name_sets = {key: set(map(str, names)) for key, names in lists.items()}
    parsed = {text: _recipe(path, text) for text in set(map(str, layers.values()))}
    recipes = {name: parsed[str(text)] for name, text in layers.items()}
    degree = _degree(path, stage.get("tensor_parallel_degree"))
    return Record(recipes=recipes, degree=degree, version=stage["version"], **name_sets)


def _digests(path: Path, stage: dict[str, Any]) -> dict[str, Digest]:
    damaged = ConfigError(f'{path} is damaged: it needs a table of its weights\' "digests"')
    try:
        digests = {name: Digest(**entry) for name, entry in stage["digests"].items()}
    except (KeyError, AttributeError, TypeError):
        raise damaged from None
    for dtype, values, checksums in digests.values():
        if dtype not in DTYPES.values() or type(values) is not int or not isinstance(checksums, list):
            raise damaged
    return digests


def _check_weights(
    path: Path, digests: Mapping[str, Digest], weights: SavedWeights, architecture: Architecture
) -> None:
    """Raise if the record's checksums show that it was written for other weights."""

    def refuse(reason: str) -> ConfigError:
        return ConfigError(
            f"{path} is not the record of the weights beside it: {reason}. Another save or an edit has "
            f"replaced them. Delete the folder's {RECORD_FILES}, and give --recipe. If the weights come from "
            f"another starting model, delete {STARTING_FILES_FOLDER} too."
        )

    digests = {name: digest for name, digest in digests.items() if not architecture.is_left_out(name)}
    if digests and any(map(_ADAPTER_ROLE.search, digests)) != any(map(_ADAPTER_ROLE.search, weights.tensors)):
        raise refuse("one is of an adapter, and the other of a whole model")
    fused = architecture.linears(architecture.fusable)
    for name, digest in digests.items():
        found = next((n for n in _stored_names(name, architecture, fused) if n in weights.tensors), None)
        # A missing weight is reported later, by the reader.
        if found and not digest.matches(weights.tensors[found]()[:1].ravel()):
            raise refuse(f"{found} has other values")


def _stored_names(name: str, architecture: Architecture, fused: Mapping[str, StoredLinear]) -> Iterator[str]:
    """The names under which a weight's first output channel may be found, after unstacking and unfusing."""
    layer, _, role = architecture.canonical_name(name).rpartition(".")
    if stacked_experts.is_stacked(f"{layer}.{role}") and architecture.experts:
        up, down, *_ = stacked_experts.listed_layers([layer], architecture)  # the first expert's
        layer = down if role.startswith(("down_proj", "weight2")) else up
        adapter_role = _ADAPTER_ROLE.search(role)
        role = adapter_role[0] if adapter_role else "weight"
    yield f"{layer}.{role}"
    if layer in fused:
        yield f"{next(iter(fused[layer].parts))}.{role}"


def read_amaxes(folder: Path) -> list[tuple[str, float]]:
    """Each layer's input amax, as every rank recorded it. So a layer may appear several times."""
    paths = sorted(folder.glob(INPUTS_FILES))
    if {path.stem.rpartition("of")[2] for path in paths} - {str(len(paths))}:
        raise ConfigError(
            f"{folder} has {len(paths)} of the files {INPUTS_FILES}, which is not one for each rank. "
            "Gather them, or calibrate with --data."
        )
    stage = min(folder.glob(RECORD_FILES), default=None)
    step = _read_version(stage, RECORD_VERSION).get("step") if stage else None
    found: list[tuple[str, float]] = []
    for path in paths:
        inputs = _read_version(path, INPUTS_VERSION)
        amaxes = inputs.get("amax")
        if not (isinstance(amaxes, dict) and all(isinstance(x, int | float) for x in amaxes.values())):
            raise ConfigError(f'{path} is damaged: it needs a table of numbers, "amax"')
        if inputs.get("step") != step:
            raise ConfigError(
                f"{path} is from another save than the weights beside it. "
                "Gather every rank's file from their save, or calibrate with --data."
            )
        found += amaxes.items()
    return found


def _read_version(path: Path, version: int) -> dict[str, Any]:
    """Read a JSON record, unless it is newer than `version`."""
    record = files.read_stored(path)
    if record.get("version") not in range(1, version + 1):
        raise ConfigError(
            f"{path} has version {record.get('version')!r}, and this release reads version {version}. "
            "Upgrade paddle_fp4."
        )
    return record


def read_summary(folder: Path) -> tuple[Recipe, int] | None:
    """The recipe and the tensor-parallel degree of a `train` run that is too old to have recipe records."""
    path = folder.parent / "summary.json"
    if not (path.is_file() and (folder.name == "model" or folder.name.startswith("checkpoint-"))):
        return None
    summary = files.read_config(path)
    if "recipe" not in summary or not isinstance(summary.get("degrees"), dict):
        return None
    # A summary with "options" is from a release that writes records, so this folder's were deleted as stale.
    # The exception is an old checkpoint that such a release resumed from: it has no run_record.json.
    if "options" in summary and (folder.name == "model" or (folder / "run_record.json").exists()):
        return None
    degree = next((degree for kind, degree in summary["degrees"].items() if kind.startswith("tensor")), None)
    return _recipe(path, str(summary["recipe"]).partition(":")[0]), _degree(path, degree)


def _recipe(path: Path, text: Any) -> Recipe:
    try:
        return parse(str(text))
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def _degree(path: Path, degree: Any) -> int:
    if type(degree) is not int or degree < 1:
        raise ConfigError(f"{path} has a tensor-parallel degree of {degree!r}. It must be a number of ranks.")
    return degree
