"""A model's files that are not weights: tokenizer, chat templates, generation config, code and licence.

They may lie in several folders, such as an adapter's, its base model's and the one that training started
from. For each kind of file, the first folder that has it counts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.writing import json_bytes
from paddle_fp4.integrations.model_files import code, generation, kinds, publishing
from paddle_fp4.integrations.model_files.kinds import KEPT_FOLDER, has_tokenizer, is_document

__all__ = ["KEPT_FOLDER", "gather", "has_tokenizer", "is_document", "places_of"]

_SHAPE = ("model_type", "hidden_size", "num_hidden_layers")


@dataclass
class Gathered:
    contents: dict[str, bytes] = field(default_factory=dict)  # by their paths in a model's folder
    sources: dict[str, Path] = field(default_factory=dict)  # where each came from
    auto_map: dict[str, Any] = field(default_factory=dict)  # config.json's classes whose code is here
    notes: list[str] = field(default_factory=list)

    def take(self, folder: Path, name: str) -> None:
        if name not in self.contents:
            self.contents[name], self.sources[name] = publishing.read(folder, name), folder / name


def places_of(folder: Path) -> list[Path]:
    """The folder, and the one in it where a Trainer's save keeps the starting model's files."""
    kept = folder / KEPT_FOLDER
    return [folder, kept] if kept.is_dir() and not kept.is_symlink() else [folder]


def read_json(path: Path) -> dict[str, Any]:
    return files.read_stored(path) if path.is_file() else {}


def is_same_model(folder: Path, config: Mapping[str, Any]) -> bool:
    """Whether the folder holds a model of that shape. A path in a config is followed only to such a one."""
    try:
        theirs = read_json(folder / "config.json")
    except (ConfigError, OSError):
        return False
    return bool(theirs) and all(
        theirs[key] == config[key] for key in _SHAPE if key in theirs and key in config
    )


def gather(
    places: Sequence[Path],
    tokenizer: Path | None = None,
    auto_map: object = None,
    in_memory: tuple[Mapping[str, Any], Mapping[str, Any]] | None = None,
) -> Gathered:
    """Read the files, less what must not be published.

    `tokenizer` is a folder to take that from. `auto_map` is the model's, by default that of the first
    config.json. `in_memory` has the generation config and the config of a model that is loaded.
    """
    found = Gathered()
    with_tokenizer = [tokenizer, *places] if tokenizer else list(places)
    vocabulary = next(filter(has_tokenizer, with_tokenizer), None)
    if vocabulary:
        _take_tokenizer(found, vocabulary, with_tokenizer)
    _take_templates(found, with_tokenizer, vocabulary, tokenizer)
    if auto_map is None:
        auto_map = next(filter(None, (read_json(p / "config.json").get("auto_map") for p in places)), None)
    _take_model_code(found, auto_map, places)
    _take_generation_config(found, places, in_memory)
    for place in places:
        for name in kinds.documents_and_settings(place):
            found.take(place, name)
    for place in places:
        if unknown := [name for name in kinds.unknown_files(place) if name not in found.contents]:
            more = f" and {len(unknown) - 5} more" if len(unknown) > 5 else ""
            names = ", ".join(unknown[:5]) + more
            found.notes.append(f"These files in {place} may be private, and are left out: {names}.")
    return found


def write(contents: Mapping[str, bytes], folder: Path) -> None:
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def _take_tokenizer(found: Gathered, folder: Path, places: Sequence[Path]) -> None:
    """Its files come from one folder, since training may have added tokens. A save may lack only its code."""
    for name in kinds.tokenizer_files(folder):
        found.take(folder, name)
    config = folder / kinds.TOKENIZER_CONFIG
    settings = read_json(config)
    named = (Path(str(value)).name for key, value in settings.items() if key.endswith("_file"))
    for name in kinds.resources(folder, named):
        found.take(folder, name)
    for module in code.modules_in(settings.get("auto_map"), config):
        if not _take_code(found, module, [folder, *places]):
            raise ConfigError(
                f"the auto_map in {config} names {module}, which is not beside it. Copy it there from the "
                "model that training started from, or give that model as --tokenizer."
            )


def _take_model_code(found: Gathered, auto_map: object, places: Sequence[Path]) -> None:
    """The exported families load without it, so a class whose code is lost is only dropped."""
    for kind, classes in auto_map.items() if isinstance(auto_map, dict) else ():
        modules = code.modules_in([classes], "the model's config.json")
        if lost := [module for module in modules if not _take_code(found, module, places)]:
            found.notes.append(f"The config's auto_map loses {kind}: {lost[0]} is not beside the model.")
        else:
            found.auto_map[kind] = classes


def _take_code(found: Gathered, module: str, places: Sequence[Path]) -> bool:
    home = next((place for place in places if (place / module).is_file()), None)
    if home is None:
        return False
    modules, mentioned = code.needed_by(home, module)
    for name in modules:
        found.take(home, name)
    # A tokenizer's class names its own vocabulary files.
    for place in places:
        for name in kinds.resources(place, mentioned):
            found.take(place, name)
    return True


def _take_templates(
    found: Gathered, places: Sequence[Path], vocabulary: Path | None, given: Path | None
) -> None:
    """The search goes past the tokenizer: PaddleNLP saves one without the templates that have files."""
    in_configs = {place: _templates_in_config(place) for place in places}
    home = next((place for place in places if kinds.template_files(place) or in_configs[place]), None)
    if given and home == given:
        places = [given]
    has_named = next(filter(kinds.named_templates, places), None)
    if has_named:
        for name in kinds.named_templates(has_named):
            found.take(has_named, name)
    if home is None:
        return
    for name in kinds.template_files(home):
        found.take(home, name)
    # Once any template has a file, transformers ignores those in the tokenizer's config.
    if not kinds.template_files(home) and (has_named or home != vocabulary):
        for name, text in in_configs[home].items():
            found.contents.setdefault(name, text.encode(errors="replace"))


def _templates_in_config(folder: Path) -> dict[str, str]:
    """By the names that they would have as files."""
    templates = read_json(folder / kinds.TOKENIZER_CONFIG).get("chat_template")
    if isinstance(templates, str):
        templates = [{"name": "default", "template": templates}]
    texts = {}
    for entry in templates if isinstance(templates, list) else ():
        if isinstance(entry, dict) and isinstance(entry.get("template"), str):
            texts[kinds.template_file(str(entry.get("name")), folder)] = entry["template"]
    return texts


def _take_generation_config(
    found: Gathered, places: Sequence[Path], in_memory: tuple[Mapping[str, Any], Mapping[str, Any]] | None
) -> None:
    holders = [place for place in places if (place / generation.FILE).is_file()]
    settings: dict[str, Any] = {}
    for place in reversed(holders):
        own = publishing.read_settings(place, generation.FILE)
        model = place.parent if place.name == KEPT_FOLDER else place
        settings = generation.merged(settings, own, read_json(model / "config.json"))
    if in_memory:
        settings = generation.merged(
            settings, publishing.scrubbed(in_memory[0]), in_memory[1], is_paddles=True
        )
    if settings:
        found.contents[generation.FILE] = json_bytes(settings)
