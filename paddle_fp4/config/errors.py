"""The error for input that the user can correct, and the checks that options and arguments share."""

import contextlib
from collections.abc import Collection, Iterator
from numbers import Real


class ConfigError(ValueError):
    """A config, argument or file that cannot be used. Commands show it as one line, with no traceback."""


@contextlib.contextmanager
def as_config_error() -> Iterator[None]:
    """Raise a failed check as a `ConfigError`, where the value came from the user's input."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ConfigError(str(error)) from None


def check_choice(name: str, value: object, choices: Collection[str], context: str = "") -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is not known{context}. It may be: {', '.join(choices)}.")


def check_clip(clip: object, name: str = "clip") -> None:
    meaning = "It is the upper quantile: 0.99 clamps 1% at each end."
    if isinstance(clip, bool) or not isinstance(clip, Real):
        raise TypeError(f"{name}={clip!r} is not a number in (0.5, 1]. {meaning}")
    if not 0.5 < float(clip) <= 1:
        raise ValueError(f"{name}={clip} is outside (0.5, 1]. {meaning}")


def check_switch(name: str, value: object) -> None:
    if value not in (True, False):
        raise TypeError(f"{name}={value!r} is not a switch. It may be True or False.")
