"""Has moved."""

from paddle_fp4.integrations.trainer.callback import *  # noqa: F403
