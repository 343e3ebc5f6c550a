"""The error for input that the user can correct."""

import contextlib
from collections.abc import Iterator


class ConfigError(ValueError):
    """A config, argument or file that cannot be used. Commands show it as one line, with no traceback."""


@contextlib.contextmanager
def as_config_error() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ConfigError(str(error)) from None
