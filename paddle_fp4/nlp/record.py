"""Has moved."""

from paddle_fp4.integrations.trainer.record import *  # noqa: F403
