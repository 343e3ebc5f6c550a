"""Every use of a private part of Paddle, in a module for each topic.

Each module checks what it relies on, so that a Paddle that has changed gives an error and not a wrong result.
"""

from __future__ import annotations

import sys


class PaddleChangedError(RuntimeError):
    """A private part of Paddle is not as this package expects."""


def expect(holds: object, what: str) -> None:
    """Raise unless `holds`. `what` ends the sentence "paddle_fp4 expects that ..."."""
    if not holds:
        version = getattr(sys.modules.get("paddle"), "__version__", "")
        raise PaddleChangedError(
            f"paddle_fp4 expects that {what}, which is not so in Paddle {version}. "
            "Upgrade paddle_fp4, or use Paddle 3.3."
        )


def expect_attributes(owner: object, *names: str) -> None:
    """Raise unless a module, class or instance of Paddle's has all of these."""
    for name in names:
        expect(hasattr(owner, name), f"{getattr(owner, '__name__', type(owner).__name__)} has {name}")
