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
from paddle_fp4.integrations.model_files.kinds import STARTING_FILES_FOLDER, has_tokenizer, is_document

__all__ = ["STARTING_FILES_FOLDER", "gather", "has_tokenizer", "is_document", "search_folders"]

_SHAPE = ("model_type", "hidden_size", "num_hidden_layers")


@dataclass
class ModelFiles:
    """The files that `gather` has read."""

    contents: dict[str, bytes] = field(default_factory=dict)  # by relative path
    sources: dict[str, Path] = field(default_factory=dict)  # where each came from
    auto_map: dict[str, Any] = field(default_factory=dict)  # config.json's entries whose code was found
    notes: list[str] = field(default_factory=list)

    def add(self, folder: Path, name: str) -> None:
        """Read a file, unless an earlier folder had one of that name."""
        if name not in self.contents:
            self.contents[name], self.sources[name] = publishing.read(folder, name), folder / name


@dataclass(frozen=True)
class ConfigsInMemory:
    """The configs of a model that is loaded, which count over those in any folder."""

    generation: Mapping[str, Any]
    model: Mapping[str, Any]


def search_folders(folder: Path) -> list[Path]:
    """Where to look for a model's files: its folder, then the starting model's that a Trainer saved in it."""
    kept = folder / STARTING_FILES_FOLDER
    return [folder, kept] if kept.is_dir() and not kept.is_symlink() else [folder]


def read_json(path: Path) -> dict[str, Any]:
    return files.read_stored(path) if path.is_file() else {}


def is_same_model(folder: Path, config: Mapping[str, Any]) -> bool:
    """Whether the folder holds a model of the config's shape. If not, a path to it is stale or wrong."""
    try:
        theirs = read_json(folder / "config.json")
    except (ConfigError, OSError):
        return False
    return bool(theirs) and all(
        theirs[key] == config[key] for key in _SHAPE if key in theirs and key in config
    )


def gather(
    folders: Sequence[Path],
    tokenizer: Path | None = None,
    auto_map: object = None,
    in_memory: ConfigsInMemory | None = None,
) -> ModelFiles:
    """Read a model's files from `folders`, without what must not be published.

    `tokenizer` is a folder to prefer for the tokenizer and the chat templates. `auto_map` is the model's,
    and by default that of the first config.json.
    """
    found = ModelFiles()
    tokenizer_folders = [tokenizer, *folders] if tokenizer else list(folders)
    vocabulary_folder = next(filter(has_tokenizer, tokenizer_folders), None)
    if vocabulary_folder:
        _add_tokenizer(found, vocabulary_folder, tokenizer_folders)
    _add_templates(found, tokenizer_folders, vocabulary_folder, tokenizer)
    if auto_map is None:
        auto_maps = (read_json(folder / "config.json").get("auto_map") for folder in folders)
        auto_map = next(filter(None, auto_maps), None)
    _add_model_code(found, auto_map, folders)
    _add_generation_config(found, folders, in_memory)
    for folder in folders:
        for name in kinds.documents_and_settings(folder):
            found.add(folder, name)
    for folder in folders:
        if unknown := [name for name in kinds.unknown_files(folder) if name not in found.contents]:
            more = f" and {len(unknown) - 5} more" if len(unknown) > 5 else ""
            names = ", ".join(unknown[:5]) + more
            found.notes.append(f"These files in {folder} may be private, and are left out: {names}.")
    return found


def write(contents: Mapping[str, bytes], folder: Path) -> None:
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def _add_tokenizer(found: ModelFiles, folder: Path, folders: Sequence[Path]) -> None:
    """Its files all come from `folder`, since training may have added tokens. Its code may be elsewhere."""
    for name in kinds.tokenizer_files(folder):
        found.add(folder, name)
    config = folder / kinds.TOKENIZER_CONFIG
    settings = read_json(config)
    named = (Path(str(value)).name for key, value in settings.items() if key.endswith("_file"))
    for name in kinds.resources(folder, named):
        found.add(folder, name)
    for module in code.modules_in(settings.get("auto_map"), config):
        if not _add_code(found, module, [folder, *folders]):
            raise ConfigError(
                f"the auto_map in {config} names {module}, which is not beside it. Copy it there from the "
                "model that training started from, or give that model as --tokenizer."
            )


def _add_model_code(found: ModelFiles, auto_map: object, folders: Sequence[Path]) -> None:
    """transformers can load the exported families without it, so a class with no code is just dropped."""
    if not isinstance(auto_map, dict):
        return
    for kind, classes in auto_map.items():
        modules = code.modules_in([classes], "the model's config.json")
        if lost := [module for module in modules if not _add_code(found, module, folders)]:
            found.notes.append(f"The config's auto_map loses {kind}: {lost[0]} is not beside the model.")
        else:
            found.auto_map[kind] = classes


def _add_code(found: ModelFiles, module: str, folders: Sequence[Path]) -> bool:
    """Add a module with what it imports. Returns False if no folder has it."""
    source = next((folder for folder in folders if (folder / module).is_file()), None)
    if source is None:
        return False
    modules, mentioned = code.needed_by(source, module)
    for name in modules:
        found.add(source, name)
    # A tokenizer's class names its own vocabulary files.
    for folder in folders:
        for name in kinds.resources(folder, mentioned):
            found.add(folder, name)
    return True


def _add_templates(
    found: ModelFiles, folders: Sequence[Path], vocabulary_folder: Path | None, given: Path | None
) -> None:
    """Add the chat templates. They may not be with the tokenizer: PaddleNLP does not save template files."""
    in_configs = {folder: _templates_in_config(folder) for folder in folders}
    source = next((folder for folder in folders if kinds.template_files(folder) or in_configs[folder]), None)
    if given and source == given:
        folders = [given]
    named_source = next(filter(kinds.named_templates, folders), None)
    if named_source:
        for name in kinds.named_templates(named_source):
            found.add(named_source, name)
    if source is None:
        return
    for name in kinds.template_files(source):
        found.add(source, name)
    # Once any template has a file, transformers ignores those in the tokenizer's config.
    if not kinds.template_files(source) and (named_source or source != vocabulary_folder):
        for name, text in in_configs[source].items():
            found.contents.setdefault(name, text.encode(errors="replace"))


def _templates_in_config(folder: Path) -> dict[str, str]:
    """The chat templates in a tokenizer's config, by the names that they would have as files."""
    templates = read_json(folder / kinds.TOKENIZER_CONFIG).get("chat_template")
    if isinstance(templates, str):
        templates = [{"name": "default", "template": templates}]
    texts = {}
    for entry in templates if isinstance(templates, list) else ():
        if isinstance(entry, dict) and isinstance(entry.get("template"), str):
            texts[kinds.template_file(str(entry.get("name")), folder)] = entry["template"]
    return texts


def _add_generation_config(
    found: ModelFiles, folders: Sequence[Path], in_memory: ConfigsInMemory | None
) -> None:
    """Merge them all, from the starting model's to the newest."""
    settings: dict[str, Any] = {}
    for folder in reversed(folders):
        if (folder / generation.FILE).is_file():
            newer = publishing.read_settings(folder, generation.FILE)
            model_folder = folder.parent if folder.name == STARTING_FILES_FOLDER else folder
            settings = generation.merged(settings, newer, read_json(model_folder / "config.json"))
    if in_memory:
        newer = publishing.scrubbed(in_memory.generation)
        settings = generation.merged(settings, newer, in_memory.model, from_paddle=True)
    if settings:
        found.contents[generation.FILE] = json_bytes(settings)
