"""A logger, a callback and readers of configs and arguments that suit every library, and import none."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from paddle_fp4.config.libraries import WITH_TRAINER


def loaded_modules(submodule: str) -> list[ModuleType]:
    """Return this submodule of each library that has imported it, such as "utils.log"."""
    names = (f"{library}.{submodule}" for library in WITH_TRAINER)
    return [sys.modules[name] for name in names if name in sys.modules]


def logger() -> Any:
    """Return the loaded library's logger, so that our lines appear among the Trainer's."""
    modules = loaded_modules("utils.log")
    return modules[0].logger if modules else logging.getLogger("paddle_fp4")


class OwnWarning(str):
    """The text of one of this package's warnings, which a command can tell from the library's in its log."""


def warn(message: str) -> None:
    logger().warning(OwnWarning(message))


class Callback:
    """A `TrainerCallback`: it ignores every event that a subclass does not define."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None


def config_of(model: Any) -> Any:
    """Return the config that is saved with a model, or None. PaddleFleet's models have two."""
    return getattr(model, "config_to_save", None) or getattr(model, "config", None)


def degree_of(args: Any, kind: str) -> int:
    """Return the number of ranks for a kind of parallelism, such as "tensor" or "pipeline"."""
    # PaddleFormers renamed the arguments.
    names = ("parallel_degree", "model_parallel_size", "parallel_size")
    return max(1, *(getattr(args, f"{kind}_{name}", 1) for name in names))


def sharding_stages(args: Any) -> list[str]:
    """Return the run's sharding options, such as ["stage2", "offload"]."""
    return [getattr(stage, "value", stage) for stage in args.sharding or ()]
