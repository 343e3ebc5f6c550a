"""Has moved."""

from paddle_fp4.paddle_api.recompute import *  # noqa: F403
