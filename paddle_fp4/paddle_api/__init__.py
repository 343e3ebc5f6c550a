"""Every use of a private part of Paddle, in a module for each topic.

Each module checks what it relies on, so that a Paddle that has changed gives an error and not a wrong result.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any


class PaddleChangedError(RuntimeError):
    """A private part of Paddle is not as this package expects."""


def expect(condition: object, what: str) -> None:
    """Raise if `condition` is false. `what` ends the sentence "paddle_fp4 expects that ..."."""
    if not condition:
        version = getattr(sys.modules.get("paddle"), "__version__", "")
        raise PaddleChangedError(
            f"paddle_fp4 expects that {what}, which is not so in Paddle {version}. "
            "Upgrade paddle_fp4, or use Paddle 3.3."
        )


def expect_attributes(owner: object, *names: str) -> None:
    """Raise unless a module, class or instance of Paddle's has all of these attributes."""
    for name in names:
        expect(hasattr(owner, name), f"{getattr(owner, '__name__', type(owner).__name__)} has {name}")


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace the function or method `owner.name`, so that a call runs `around(stock, *args, **kwargs)`.

    `stock` is the function that was there before.
    """
    expect_attributes(owner, name)
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    setattr(owner, name, wrapped)


def arguments_by_name(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the value of each of a function's parameters in one call, defaults included."""
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments
