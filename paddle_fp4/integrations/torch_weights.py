"""Writes a PyTorch model as PaddleNLP's. Its loader would write into the source, and can't split it."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open


def has_torch_weights(folder: str) -> bool:
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, framework="np") as weights:
            return (weights.metadata() or {}).get("format") == "pt"
    return False


def save_as_paddle(folder: Path, source: str, model_class: Any) -> None:
    config = model_class.config_class.from_pretrained(source)
    config.save_pretrained(str(folder))
    if Path(source, "generation_config.json").is_file():  # A chat model's stop tokens are only there.
        shutil.copyfile(Path(source, "generation_config.json"), folder / "generation_config.json")
    index = Path(source, "model.safetensors.index.json")
    weights = index if index.is_file() else Path(source, "model.safetensors")
    model_class.convert(str(weights), config, cache_dir=str(folder))
