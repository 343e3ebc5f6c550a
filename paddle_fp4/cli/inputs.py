"""What the commands read: text, models, lists of recipes and small values."""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from paddle_fp4.core.recipe import Recipe
from paddle_fp4.nlp import config, files
from paddle_fp4.nlp.errors import ConfigError

_MODEL_FILES = [
    "*config.json",
    "*.index.json",
    "*.safetensors",
    "*.pdparams",
    "*token*",
    "vocab*",
    "merges.txt",
]


class Passage(NamedTuple):
    text: str
    is_target: bool = True  # False for a prompt, which the model reads but does not learn.


def read_passages(path: str | None) -> list[Passage]:
    """A text file, a JSON Lines file of `{"text"}` or `{"src", "tgt"}`, or by default Python's reference."""
    if path is None:
        from pydoc_data.topics import topics

        # Neighbouring topics repeat each other; held-out text must not also be training text.
        paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
        return [Passage("\n\n".join(paragraphs))]
    text = files.read_text(path)
    if not text.strip():
        raise ConfigError(f"{path} is empty. Give a file of text.")
    if not path.lower().endswith((".jsonl", ".json")):
        return [Passage(text)]
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    return [passage for number, line in lines for passage in _read_record(line, f"{path}, line {number}")]


def _read_record(line: str, place: str) -> list[Passage]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    fields = {key.lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    if isinstance(fields.get("src"), str) and isinstance(fields.get("tgt"), str):
        return [Passage(fields["src"] + "\n", is_target=False), Passage(fields["tgt"] + "\n\n")]
    if isinstance(fields.get("text"), str):
        return [Passage(fields["text"] + "\n\n")]
    raise ConfigError(
        f'{place}: expected one JSON object a line, with "text" or with "src" and "tgt" strings'
    )


def find_model(name: str) -> str:
    """A model's folder. It is fetched from the Hugging Face Hub if `name` is `owner/model`."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        # A mistyped path must not be sent to the Hub as a name.
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) or folder.parent.is_dir():
            raise ConfigError(
                f"no model at {name}. Give a folder, or a Hugging Face name such as owner/model."
            )
        folder = _download(name)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{name} is not a model's folder: it has no config.json")
    if not any(file.suffix in (".safetensors", ".pdparams") for file in folder.iterdir()):
        raise ConfigError(f"{name} has no weights: expected a .safetensors or .pdparams file")
    return str(folder.resolve())


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_MODEL_FILES))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"no model {name}: it is not a folder, and the Hugging Face Hub did not give it "
            f"({type(error).__name__})"
        ) from None


def parse_recipes(text: str) -> dict[str, dict[str, Any]]:
    """`off,fp4:clip=0.97:dge=0` as each variant's flags, by its label."""
    variants = {}
    for label in filter(None, text.lower().replace(" ", "").split(",")):
        name, *options = label.split(":")
        if not all("=" in option for option in options):
            raise ConfigError(f"recipe {label!r}: options are written name=value, as in fp4:clip=0.97:dge=0")
        pairs = [("recipe", name), *(option.split("=", 1) for option in options)]
        variants[label] = config.split_config({f"fp4_{key}": value for key, value in pairs})[0]
        recipe_of(variants[label])
    if not variants:
        raise ConfigError("--recipes is empty. Give names such as off,fp4.")
    return variants


def recipe_of(settings: dict[str, Any]) -> Recipe:
    """The recipe that these flags select, over those in the environment."""
    with config.exported(settings):
        return config.requested_recipe() or Recipe.preset("fp4")


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def check_plot_path(path: Path | None, overwrite: bool) -> None:
    if path is not None and path.exists() and (path.is_dir() or not overwrite):
        raise ConfigError(f"{path} exists. Choose another name, or pass --overwrite to replace a file.")
