"""Prepares each weight once for all the micro-batches of a step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paddle.base.framework import EagerParamBase

from paddle_fp4.core import passes
from paddle_fp4.core.linear import Plan
from paddle_fp4.ops.replay import remembered

# While a scope is open, by a weight's id: the weight, what it was prepared for, and the result.
_held: dict[int, tuple[Any, ...]] | None = None
_ever_entered = False


@contextmanager
def reuse_weights() -> Iterator[None]:
    """Within it a weight is quantized at its first use only, so it must not change. Leaving frees the copies.

    Paddle does not tell when an optimizer or a load has changed a weight, so step outside the scope.
    """
    global _held, _ever_entered
    outer, _ever_entered = _held, True
    _held = {} if outer is None else outer
    try:
        yield
    finally:
        _held = outer


def prepared(plan: Plan, weight: Any) -> Any:
    """Return what a pass should take for the weight: itself, or its operands from an earlier use."""
    # A computed weight is a new tensor at each call, and sharding stage 3 must be able to free its own.
    if not _ever_entered or not isinstance(weight, EagerParamBase) or hasattr(weight, "fw_storage"):
        return weight
    if not plan.scheme.weight and plan.dtype == plan.ops.dtype(weight):
        return weight
    # A recomputation has to save the same tensors as its first run, on whichever side of a scope that was.
    now = [_held is not None]
    first, replayed = remembered(weight, lambda: now)
    if not first[0] or (replayed and first is now):
        return weight
    held = {} if _held is None else _held
    purpose = plan.ops, plan.scheme, plan.dtype, weight.inplace_version
    if id(weight) not in held or held[id(weight)][1] != purpose:
        held[id(weight)] = weight, purpose, passes.prepare(plan, weight)
    return held[id(weight)][2]
