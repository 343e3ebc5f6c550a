"""An adapter for each library. They are plain data, so any part of the package may read them."""

from __future__ import annotations

from paddle_fp4.integrations.libraries.paddlefleet import PADDLEFLEET
from paddle_fp4.integrations.libraries.paddleformers import PADDLEFORMERS
from paddle_fp4.integrations.libraries.paddlenlp import PADDLENLP

LIBRARIES = (PADDLENLP, PADDLEFORMERS, PADDLEFLEET)

WITH_TRAINER = tuple(library.package for library in LIBRARIES if library.has_trainer)
LINEARS = {name: row for library in LIBRARIES for name, row in library.linears.items()}
PARENTS = {name: row for library in LIBRARIES for name, row in library.parents.items()}
EXPERTS = {name: row for library in LIBRARIES for name, row in library.experts.items()}


def dotted_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def package_of(function: object) -> str:
    """Where its code was written. `functools.wraps` copies `__module__`, but not the globals."""
    return str(getattr(function, "__globals__", {}).get("__name__", "")).partition(".")[0]


def keeps_forward(cls: type, known: type) -> bool:
    """Whether `cls` runs the `forward` that `known` was written with: no subclass's, and no patch."""
    author = next(base for base in cls.__mro__ if "forward" in vars(base))
    forward = vars(author)["forward"]
    return (
        issubclass(known, author)
        and package_of(forward) == author.__module__.partition(".")[0]
        and forward.__qualname__ == f"{author.__qualname__}.forward"
    )
