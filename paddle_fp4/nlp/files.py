"""Has moved."""

from paddle_fp4.config.files import *  # noqa: F403
