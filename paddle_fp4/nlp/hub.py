"""Has moved."""

from paddle_fp4.integrations.hub import *  # noqa: F403
