"""What the installed start-up file imports. That file outlives an upgrade, so this path must stay."""

from paddle_fp4.integrations.script import hook as watch
from paddle_fp4.integrations.startup import path, state  # noqa: F401

__all__ = ["watch"]
