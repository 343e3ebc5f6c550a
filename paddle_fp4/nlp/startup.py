"""What the installed start-up file imports. That file outlives an upgrade, so this path must stay."""

from paddle_fp4.integrations.script import hook as watch

__all__ = ["watch"]
