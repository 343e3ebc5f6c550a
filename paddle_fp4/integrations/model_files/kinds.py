"""Classifies the files in a model's folder by their names. The folder may also hold a run's private files."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.integrations.model_files import publishing

STARTING_FILES_FOLDER = "fp4_companions"  # where a Trainer's save keeps the starting model's files
TOKENIZER_CONFIG = "tokenizer_config.json"
JINJA_TEMPLATE = "chat_template.jinja"
JSON_TEMPLATE = "chat_template.json"
_NAMED_TEMPLATES = "additional_chat_templates"

_VOCABULARY = re.compile(
    r"(tokenizer|vocab|tekken)\.json|.+\.tiktoken"
    r"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model(\.v\d+)?"
)
_TOKENIZER_PART = re.compile(r"(tokenizer_config|special_tokens_map|added_tokens)\.json|(merges|vocab)\.txt")
_LICENCE = r"([\w. -]+[_ -])?licen[cs]es?([_ -](?!key|token|secret)([a-z]+\d*[_ -])*[a-z]*\d*(\.\d+)?)?"
_NOTICE = r"(third[_-]party[_-])?notices?|copying|(acceptable_)?use_policy|citation"
_CARD = r"(readme|model_card)([_.-][a-z]{2}([_-][a-z]{2})?)?"
_DOCUMENT = re.compile(rf"({_LICENCE}|{_NOTICE}|{_CARD})(\.(md|txt|rst|pdf|cff))?", re.IGNORECASE)
# These are translated or merged, not just copied.
_OTHER_KINDS = re.compile(r"(generation_)?config\.json|chat_template\.(json|jinja)")
# Weights and optimizer state in any format, and our own records.
_WEIGHTS = re.compile(
    r".*\.(safetensors|pd\w+|distcp|metadata|bin|pt|pth|ckpt|h5|msgpack|onnx\w*|gguf|np[yz]|pkl)|fp4_.*",
    re.IGNORECASE,
)
# Words that mark a file as private: descriptions of other weights, a run's arguments, logs, data or secrets.
_PRIVATE_WORD = re.compile(
    r"index|meta|quant\w*|lora|adapter|peft|recipe|static|partial"
    r"|train(ing|er)?|finetune|sft|dpo|run|job|launch|ds|deepspeed|accelerate|wandb|args|arguments?|hparams"
    r"|state|optimizer|scheduler|checkpoint|rng|signal|logs?|history|results?|metrics|summary|predictions"
    r"|outputs|data|datasets?|corpus|samples|prompts|dev|test|eval|val|valid|validation"
    r"|token|secrets?|credentials?|keys?|auth|password|private"
)
_TRAINER_FILES = ("training_args.bin", "trainer_state.json", "fp4_layers.stage0.json")


def has_tokenizer(folder: Path) -> bool:
    if any(map(_VOCABULARY.fullmatch, _names(folder))):
        return True
    # A tokenizer with its own code may call its vocabulary anything.
    config = folder / TOKENIZER_CONFIG
    return config.is_file() and bool(files.read_stored(config).get("auto_map"))


def is_document(name: str) -> bool:
    """Whether it is a licence or a model card."""
    return _DOCUMENT.fullmatch(name) is not None


def tokenizer_files(folder: Path) -> list[str]:
    return [name for name in _names(folder) if _is_tokenizer_file(name)]


def template_files(folder: Path) -> list[str]:
    return [name for name in (JSON_TEMPLATE, JINJA_TEMPLATE) if (folder / name).is_file()]


def named_templates(folder: Path) -> list[str]:
    names = _names(folder / _NAMED_TEMPLATES)
    return [f"{_NAMED_TEMPLATES}/{name}" for name in names if name.endswith(".jinja")]


def template_file(name: str, folder: Path) -> str:
    """Where transformers keeps the template of that name."""
    if not re.fullmatch(r"\w[\w .-]*", name):
        raise ConfigError(
            f"{folder / TOKENIZER_CONFIG} has a chat template named {name!r}. It must be a file's name."
        )
    return JINJA_TEMPLATE if name == "default" else f"{_NAMED_TEMPLATES}/{name}.jinja"


def documents_and_settings(folder: Path) -> list[str]:
    """The licences and model cards, and other programs' settings, such as preprocessor_config.json."""
    documents = [name for name in _names(folder) if is_document(name)]
    return documents + [name for name in _unclassified(folder) if _holds_settings(folder / name)]


def unknown_files(folder: Path) -> list[str]:
    """The files that we can't tell from a user's own, and so do not copy."""
    return [name for name in _unclassified(folder) if not _holds_settings(folder / name)]


def resources(folder: Path, mentioned: Iterable[str]) -> list[str]:
    """The folder's files whose names are `mentioned` in a tokenizer's code or config."""
    names = sorted(set(_names(folder)).intersection(mentioned))
    return [name for name in names if not (_is_known_kind(name) or _is_private(name))]


def _names(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("[!.]*") if path.is_file())


def _is_tokenizer_file(name: str) -> bool:
    return bool(_VOCABULARY.fullmatch(name) or _TOKENIZER_PART.fullmatch(name))


def _is_known_kind(name: str) -> bool:
    return _is_tokenizer_file(name) or is_document(name) or bool(_OTHER_KINDS.fullmatch(name))


def _is_private(name: str) -> bool:
    words = re.findall("[a-z]+", name.lower())
    return bool(_WEIGHTS.fullmatch(name)) or any(map(_PRIVATE_WORD.fullmatch, words))


def _unclassified(folder: Path) -> list[str]:
    """The files that are of no known kind and not plainly private.

    A Trainer's output folder has none, since users put anything there. `train`'s own saves are safe.
    """
    is_run = any((folder / name).exists() for name in _TRAINER_FILES)
    if is_run and not (folder.parent / "run_config.json").is_file():
        return []
    return [name for name in _names(folder) if not (_is_known_kind(name) or _is_private(name))]


def _holds_settings(path: Path) -> bool:
    if path.suffix == ".jinja":
        return True
    if path.suffix != ".json" or (path.is_symlink() and not publishing.is_cached(path)):
        return False
    try:
        return publishing.is_public(files.read_config(path))
    except ConfigError:  # A list of records, or a large file, is data.
        return False
