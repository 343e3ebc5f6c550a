"""The module that loads a whole model and its tokenizer, for each library."""

from __future__ import annotations

import importlib
from typing import Any

_MODULES = {"paddlenlp": "models", "paddleformers": "formers_models"}


def of(library: str) -> Any:
    return importlib.import_module(f"{__package__}.{_MODULES[library]}")
