"""Has moved."""

from paddle_fp4.config.errors import *  # noqa: F403
