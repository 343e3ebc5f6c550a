"""FP4 under PaddleNLP's Trainer. Names load on first use, so that the start-up hook imports no Paddle."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

__all__ = ["FP4Arguments", "FP4Monitor", "prepare"]

if TYPE_CHECKING:
    from paddle_fp4.integrations.trainer.monitor import FP4Monitor
    from paddle_fp4.integrations.trainer.prepare import prepare
    from paddle_fp4.nlp.arguments import FP4Arguments
else:
    _MODULE_OF = {
        "FP4Arguments": "nlp.arguments",
        "FP4Monitor": "integrations.trainer.monitor",
        "prepare": "integrations.trainer.prepare",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"paddle_fp4.{_MODULE_OF[name]}"), name)
