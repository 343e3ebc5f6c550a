"""An export's files that are not weights: the starting model's, translated to what servers read."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries import PADDLEFORMERS, saver_of
from paddle_fp4.core.writing import json_bytes
from paddle_fp4.exporting import chat_template, tokenizer_files, vocabulary
from paddle_fp4.exporting.trained import TrainedModel
from paddle_fp4.integrations import hub, model_files
from paddle_fp4.integrations.model_files import code, kinds, publishing
from paddle_fp4.integrations.model_files.generation import FILE as GENERATION_FILE
from paddle_fp4.integrations.trainer import starting_model

_IMPORTS_PADDLE = re.compile(rb"^(import|from) paddle", re.MULTILINE)


class ExtraFiles:
    """Reads the files when it is created, so that a bad one is refused before the weights are quantized."""

    def __init__(self, model: TrainedModel, tokenizer: str | os.PathLike[str] | None) -> None:
        config = model.architecture.config
        given = None if tokenizer is None else _tokenizer_folder(tokenizer)
        places = _source_folders(model, given)
        self.folders = [*places, *filter(None, [given])]  # all that the export reads
        in_memory = None
        if model.generation is not None:
            in_memory = model_files.ConfigsInMemory(generation=model.generation, model=config)
        self._found = found = model_files.gather(places, given, config.get("auto_map"), in_memory)

        if any(map(model_files.has_tokenizer, self.folders)):
            vocabulary.check_fits(found, model.config["vocab_size"])
            tokenizer_files.translate(found)
        elif model.config["vocab_size"] == 256:
            found.contents |= tokenizer_files.byte_tokenizer()
        else:
            found.notes.append("No tokenizer was found beside the model. Give its folder with --tokenizer.")
        is_old_formers_save = model.record_version == 1 and saver_of(config) is PADDLEFORMERS
        if is_old_formers_save and not tokenizer and GENERATION_FILE not in found.contents:
            found.notes.append(
                f"This run's release saved no {GENERATION_FILE}, so the export may lack stop tokens. "
                "Give the model that it started from as --tokenizer."
            )
        _drop_paddle_classes(found)
        _translate_template(found)
        _translate_generation_config(found)

    def write(self, staging: Path) -> list[str]:
        """Write the files, and return notes for the user."""
        model_files.write(self._found.contents, staging)
        return self._found.notes

    def config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The export's config.json: with no paths, and with the classes that transformers can load."""
        public = publishing.scrubbed({**config, "auto_map": self._found.auto_map})
        if not self._found.auto_map:
            del public["auto_map"]
        return public


def _drop_paddle_classes(found: model_files.ModelFiles) -> None:
    """Drop auto_map entries whose code needs Paddle: transformers would load them in place of its own."""
    for kind, classes in list(found.auto_map.items()):
        for name in code.modules_in(classes, "the model's config.json"):
            if _IMPORTS_PADDLE.search(found.contents[name]) and found.auto_map.pop(kind, None):
                found.notes.append(f"The config's auto_map loses {kind}: {name} is written for Paddle.")


def _source_folders(model: TrainedModel, tokenizer: Path | None) -> list[Path]:
    """The model's own folders, then those of the run that saved it and of the model that it started from."""
    config, folders = model.architecture.config, list(model.folders)
    if folders and (folders[0].name == "model" or folders[0].name.startswith("checkpoint-")):
        run = folders[0].parent
        if model_files.is_same_model(run / "model", config):
            folders.append(run / "model")
        start = model_files.read_json(run / "run_config.json").get("model_name_or_path")
        if not model.lora and (start_folder := starting_model.find(start, dict(config))):
            folders.append(start_folder)
    # For a model in memory, or an earlier release's save, --tokenizer may be the only link to its start.
    from_paddle = model.generation is not None or saver_of(config) is not None
    if tokenizer and from_paddle and model_files.is_same_model(tokenizer, config):
        folders.append(tokenizer)
    return list(dict.fromkeys(place for folder in folders for place in model_files.search_folders(folder)))


def _tokenizer_folder(given: str | os.PathLike[str]) -> Path:
    folder = Path(given).expanduser()
    folder = folder if folder.is_dir() else Path(hub.find_model(os.fspath(given)))
    found = next(filter(model_files.has_tokenizer, model_files.search_folders(folder)), None)
    if found is None:
        raise ConfigError(f"{given} has no tokenizer: expected tokenizer.json, tokenizer.model or vocab.json")
    return found


def _translate_template(found: model_files.ModelFiles) -> None:
    """A chat_template.json has PaddleNLP's parts, or a whole template as transformers once stored it."""
    contents, source = found.contents, found.sources.get(kinds.JSON_TEMPLATE)
    parts = files.read_stored(source) if source else {}
    contents.pop(kinds.JSON_TEMPLATE, None)
    if parts and not isinstance(parts.get("chat_template"), str):
        template = chat_template.from_parts(parts, source)
    elif kinds.JINJA_TEMPLATE in found.sources or not parts:
        template = None
    else:
        template = parts["chat_template"]
    # transformers would take a byte-order mark for text.
    for name, path in found.sources.items():
        if name.endswith(".jinja"):
            contents[name] = files.read_text(path).encode()
    if template is not None:
        contents[kinds.JINJA_TEMPLATE] = template.encode(errors="backslashreplace")


def _translate_generation_config(found: model_files.ModelFiles) -> None:
    settings, warnings = _without_paddle_keys(json.loads(found.contents.pop(GENERATION_FILE, b"{}")))
    found.notes += warnings
    if settings:
        found.contents[GENERATION_FILE] = json_bytes(settings)


# These mean nothing outside Paddle's libraries.
_PADDLE_ONLY_KEYS = (
    *("paddlenlp_version", "paddleformers_version", "paddlefleet_version", "decode_strategy"),
    *("trunc_input", "diversity_rate", "use_fast", "use_fp16_decoding", "fast_ptq_sampling"),
)
_NUMERIC_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
)


def _without_paddle_keys(config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The generation settings as transformers reads them, and notes on what had to be left out."""
    exported = {key: value for key, value in config.items() if key not in _PADDLE_ONLY_KEYS}
    for key in _NUMERIC_KEYS:
        if exported.get(key) is not None and not _holds_numbers(exported[key]):
            raise ConfigError(
                f"the model's generation_config.json has {key}={exported[key]!r}. It must be a number."
            )
    if config.get("decode_strategy") == "sampling":
        exported.setdefault("do_sample", True)
    stops = exported.get("eos_token_id")
    if not isinstance(stops, list):
        return exported, []
    # PaddleNLP also takes a list of sequences.
    sequences = [stop if isinstance(stop, list) else [stop] for stop in stops]
    exported["eos_token_id"] = [tokens[0] for tokens in sequences if len(tokens) == 1]
    notes = [
        f"The stop sequence {tokens} is left out: transformers stops at one token."
        for tokens in sequences
        if len(tokens) > 1
    ]
    return exported, notes


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_holds_numbers, value))
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
