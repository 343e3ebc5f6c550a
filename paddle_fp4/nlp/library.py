"""Has moved."""

from paddle_fp4.integrations.trainer.library import *  # noqa: F403
