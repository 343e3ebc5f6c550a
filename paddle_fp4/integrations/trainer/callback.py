"""Stand-ins that suit PaddleNLP and its successor PaddleFormers alike, without importing either."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from typing import Any

from paddle_fp4.config.libraries import WITH_TRAINER


def logger() -> Any:
    """The loaded library's logger, so that our lines stand among the Trainer's."""
    modules = (sys.modules.get(f"{library}.utils.log") for library in WITH_TRAINER)
    return next((module.logger for module in modules if module), logging.getLogger("paddle_fp4"))


class Callback:
    """A `TrainerCallback`: it ignores every event that a subclass does not define."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None
