"""Has moved."""

from typing import Any

from paddle_fp4.config.keys import *  # noqa: F403
from paddle_fp4.config.settings import Settings, texts_of
from paddle_fp4.core import flags


def exported(values: Any) -> Any:
    return flags.command_line(flags.defaults() | texts_of(values))


def current() -> Settings:
    return Settings.parse(flags.defaults())


def requested_recipe() -> Any:
    return current().recipe
