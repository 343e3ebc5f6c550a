"""FP4 under PaddleNLP's Trainer. Names load on first use, since importing PaddleNLP takes seconds."""

from __future__ import annotations

import importlib
from typing import Any

__all__ = ["FP4Arguments", "FP4Monitor", "prepare"]

_MODULES = {
    "FP4Arguments": "nlp.arguments",
    "FP4Monitor": "integrations.trainer.monitor",
    "prepare": "integrations.trainer.prepare",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"paddle_fp4.{_MODULES[name]}"), name)
