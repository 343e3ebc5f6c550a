"""Paddle's auto_cast state. `paddle.amp.auto_cast(False)` would cost more than a small kernel."""

from __future__ import annotations

from paddle.base import core

_OFF = core.AmpLevel.O0


def autocast_dtype() -> str | None:
    """Return the dtype that auto_cast gives a matmul, or None outside auto_cast."""
    state = core._get_amp_attrs()
    return None if state._amp_level == _OFF else str(state._amp_dtype)


class exact_ops:
    """Within it Paddle's ops run in the dtypes that they are given, and record no gradient."""

    def __enter__(self) -> None:
        self._state = core._get_amp_attrs()
        self._level, self._has_grad = self._state._amp_level, core._has_grad()
        self._state._amp_level = _OFF
        core._set_has_grad(False)

    def __exit__(self, *_: object) -> None:
        self._state._amp_level = self._level
        core._set_has_grad(self._has_grad)
