"""AdamW with 8- and 16-bit state, and FP8 weight gradients."""

from paddle_fp4.optim.adamw import AdamW

__all__ = ["AdamW"]
