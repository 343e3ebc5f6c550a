"""Moved to `paddle_api.amp`."""

from paddle_fp4.paddle_api.amp import exact_ops

__all__ = ["exact_ops"]
