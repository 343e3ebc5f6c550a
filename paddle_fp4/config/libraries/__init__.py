"""What this package knows of each training library, as plain data that any part may read."""

from __future__ import annotations

from collections.abc import Mapping

from paddle_fp4.config.libraries.paddlefleet import PADDLEFLEET
from paddle_fp4.config.libraries.paddleformers import PADDLEFORMERS
from paddle_fp4.config.libraries.paddlenlp import PADDLENLP
from paddle_fp4.config.libraries.rows import Library

LIBRARIES = (PADDLENLP, PADDLEFORMERS, PADDLEFLEET)

WITH_TRAINER = tuple(library.package for library in LIBRARIES)
PARENTS = {name: row for library in LIBRARIES for name, row in library.parents.items()}
SILU_LAYERS = {name for library in LIBRARIES for name in library.silu_layers}


def saver_of(config: Mapping[str, object]) -> Library | None:
    """Return the library that saved a model, if its config has that library's version key."""
    # PaddleNLP keeps the keys of a config that it starts from, so the later library counts.
    return next((library for library in LIBRARIES[::-1] if config.keys() & library.signatures), None)


def library_of(config: Mapping[str, object]) -> Library:
    """Return the library that saved a model, or else the first that has its family."""
    with_family = [library for library in LIBRARIES if str(config.get("model_type")) in library.families]
    saver = saver_of(config)
    if with_family and saver not in with_family:
        return with_family[0]
    return saver or PADDLENLP


def dotted_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def package_of(function: object) -> str:
    """Return the package that defines a function. `functools.wraps` copies `__module__`, but not globals."""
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
