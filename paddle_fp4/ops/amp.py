"""Paddle's auto_cast state. `paddle.amp.auto_cast(False)` would cost more than a small kernel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import paddle
from paddle.base import core


def autocast_dtype() -> str | None:
    """Return the dtype that auto_cast gives a matmul, or None outside auto_cast."""
    state = core._get_amp_attrs()
    return None if state._amp_level == core.AmpLevel.O0 else str(state._amp_dtype)


@contextmanager
def exact_ops() -> Iterator[None]:
    """Run Paddle's ops in the dtypes that they are given, and record no gradient."""
    state = core._get_amp_attrs()
    level, state._amp_level = state._amp_level, core.AmpLevel.O0
    try:
        with paddle.no_grad():
            yield
    finally:
        state._amp_level = level
