"""Has moved."""

from paddle_fp4.nn.fused_steps import *  # noqa: F403
