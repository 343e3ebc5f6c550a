"""Has moved."""

from paddle_fp4.config.settings import Settings

current = Settings.default
