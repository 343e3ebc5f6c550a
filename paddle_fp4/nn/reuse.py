"""Prepares each weight once for all the micro-batches of a step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paddle.base.framework import EagerParamBase

from paddle_fp4.core import passes
from paddle_fp4.core.linear import Plan

# For each open scope, by a weight's id: the weight, what it was prepared for, and the result.
_scopes: list[dict[int, tuple[Any, ...]]] = []


@contextmanager
def reuse_weights() -> Iterator[None]:
    """Within it a weight is quantized at its first use only, so it must not change. Leaving frees the copies.

    Paddle does not tell when an optimizer or a load has changed a weight, so step outside the scope.
    """
    _scopes.append(_scopes[-1] if _scopes else {})
    try:
        yield
    finally:
        _scopes.pop()


def prepared(plan: Plan, weight: Any) -> Any:
    """Return what a pass should take for the weight: itself, or its operands from an earlier use."""
    # A computed weight is a new tensor at each call, and sharding stage 3 must be able to free its own.
    if not _scopes or not isinstance(weight, EagerParamBase) or hasattr(weight, "fw_storage"):
        return weight
    if not plan.scheme.weight and plan.dtype == plan.ops.dtype(weight):
        return weight
    purpose = plan.ops, plan.scheme, plan.dtype, weight.inplace_version
    held = _scopes[-1].get(id(weight))
    if held is None or held[1] != purpose:
        held = _scopes[-1][id(weight)] = weight, purpose, passes.prepare(plan, weight)
    return held[2]
