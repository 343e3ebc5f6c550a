"""Prepares each weight once for all the micro-batches of a step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from paddle_fp4.core import passes
from paddle_fp4.core.formats import check_choice
from paddle_fp4.core.linear import Plan
from paddle_fp4.paddle_api.recompute import remembered
from paddle_fp4.paddle_api.tensors import Parameter


@dataclass
class _Scope:
    """The `with` blocks that are open in one thread or task. Generators may leave them in any order."""

    keeps: list[str] = field(default_factory=list)  # of each block
    # By a weight's id: the weight, what it was prepared for, and the result.
    held: dict[int, tuple[Any, ...]] = field(default_factory=dict)


_scope: ContextVar[_Scope | None] = ContextVar("fp4_reuse", default=None)
_ever_entered = False  # until then, no layer needs to look for a recomputation


@contextmanager
def reuse_weights(keep: str = "operands") -> Iterator[None]:
    """Within it a weight is quantized at its first use only, so it must not change. Leaving frees the copies.

    `keep` is "operands", which is the fastest, or "packed", which takes a quarter of the memory under fp4.
    Paddle does not tell when an optimizer or a load has changed a weight, so step outside the scope.
    """
    global _ever_entered
    check_choice("keep", keep, ("operands", "packed"))
    _ever_entered, scope = True, _open_scope() or _Scope()
    _scope.set(scope)
    scope.keeps.append(keep)
    try:
        yield
    finally:
        scope.keeps.remove(keep)
        if not scope.keeps:
            scope.held.clear()


def _open_scope() -> _Scope | None:
    scope = _scope.get()
    return scope if scope and scope.keeps else None


def kept_form() -> str | None:
    """Return the `keep` of the innermost open scope, or None outside one."""
    scope = _open_scope()
    return scope.keeps[-1] if scope else None


def prepared(plan: Plan, weight: Any) -> Any:
    """Return what a pass should take for the weight: itself, or its quantized form from an earlier use."""
    # A computed weight is a new tensor at each call, and sharding stage 3 must be able to free its own.
    if not _ever_entered or not isinstance(weight, Parameter) or hasattr(weight, "fw_storage"):
        return weight
    if not plan.scheme.weight and plan.dtype == plan.ops.dtype(weight):
        return weight
    # A recomputation has to save the same tensors as its first run, on whichever side of a scope that was.
    now = [kept_form()]
    first, replayed = remembered(weight, lambda: now)
    if not first[0] or (replayed and first is now):
        return weight
    held = (_open_scope() or _Scope()).held
    purpose = plan.ops, plan.scheme, plan.dtype, first[0], weight.inplace_version
    if id(weight) not in held or held[id(weight)][1] != purpose:
        held[id(weight)] = weight, purpose, passes.prepare(plan, weight, first[0])
    return held[id(weight)][2]
