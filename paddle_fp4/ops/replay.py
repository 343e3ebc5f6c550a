"""Lets a forward that `recompute` runs again see the state that it saw the first time.

Paddle gives a layer no sign that it is being recomputed, so this looks for recompute's frames on the stack
and keeps the first run's values on an object that lives as long as that one recomputation.
"""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_MODULES = (
    "paddle.distributed.fleet.recompute.recompute",
    "paddle.distributed.fleet.recompute.recompute_hybrid",
    "paddlenlp.transformers.refined_recompute",
)
# For each of their functions: the local that both runs share, and whether this is the second run.
_FUNCTIONS = {
    "forward": ("ctx", False),
    "backward": ("ctx", True),
    "_recompute_without_reentrant": ("storage", False),
    "unpack": ("storage", True),
}


def remembered(owner: object, current: Callable[[], T]) -> tuple[T, bool]:
    """Return `current()`, or in a recomputation what this call returned at first; and whether it is one."""
    recording, replaying = [], None
    frame = inspect.currentframe()
    while frame is not None and replaying is None:
        if frame.f_code.co_name in _FUNCTIONS and frame.f_globals.get("__name__") in _MODULES:
            local, is_replay = _FUNCTIONS[frame.f_code.co_name]
            values = _values_of(frame.f_locals[local], owner)
            if is_replay:
                replaying = values
            else:
                recording.append(values)
        frame = frame.f_back
    if replaying:
        value = replaying[0]
        replaying.rotate(-1)
    else:
        value = current()
    # Recomputations nest: an inner one records again while an outer one replays.
    for values in recording:
        values.append(value)
    return value, replaying is not None


def _values_of(scope: Any, owner: object) -> deque[Any]:
    if not hasattr(scope, "fp4_remembered"):
        scope.fp4_remembered = {}
    return scope.fp4_remembered.setdefault(id(owner), deque())
