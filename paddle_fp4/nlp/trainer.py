"""Has moved."""

from paddle_fp4.integrations.trainer.prepare import *  # noqa: F403
