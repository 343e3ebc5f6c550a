"""Has moved."""

from paddle_fp4.nn.quality import *  # noqa: F403
