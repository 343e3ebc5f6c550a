"""Has moved."""

from paddle_fp4.integrations.patches import *  # noqa: F403
