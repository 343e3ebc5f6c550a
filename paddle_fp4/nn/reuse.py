"""Prepares each weight once for all the micro-batches of a step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from paddle_fp4.config.errors import check_choice
from paddle_fp4.core import passes
from paddle_fp4.core.linear import Plan
from paddle_fp4.paddle_api import writes
from paddle_fp4.paddle_api.recompute import same_under_recompute
from paddle_fp4.paddle_api.tensors import Parameter, allocation, inplace_version, row_view


class _Copy(NamedTuple):
    purpose: tuple[Any, ...]  # what it was prepared for, and the weight's version and address then
    prepared: Any
    pinned: Any  # the weight and its memory, so that nothing new can get their id or address


class _Scope:
    """The `with` blocks that are open in one thread or task. Generators may leave them in any order."""

    def __init__(self) -> None:
        self.keeps: list[str] = []  # of each block
        self.copies: dict[int, _Copy] = {}  # by a weight's id
        self._weights_in: dict[int, list[int]] = {}  # the ids of the weights in each allocation

    def hold(self, weight: Any, purpose: tuple[Any, ...], prepared: Any) -> None:
        self.copies[id(weight)] = _Copy(purpose, prepared, (weight, row_view(weight, 0, 1)))
        self._weights_in.setdefault(allocation(weight), []).append(id(weight))

    def clear(self) -> None:
        self.copies.clear()
        self._weights_in.clear()

    def written(self, start: int) -> None:
        for weight in self._weights_in.pop(start, ()):
            self.copies.pop(weight, None)

    def stepped(self) -> None:
        if self is _scope.get():
            self.clear()


_scope: ContextVar[_Scope | None] = ContextVar("fp4_reuse", default=None)
_ever_entered = False  # until then, no layer needs to look for a recomputation


@contextmanager
def reuse_weights(keep: str = "operands") -> Iterator[None]:
    """Within it a weight is quantized at its first use, and again only once it has changed.

    `keep` is "operands", which is the fastest, or "packed", which takes a quarter of the memory under fp4.
    Leaving frees the copies.
    """
    global _ever_entered
    check_choice("keep", keep, ("operands", "packed"))
    writes.report_writes()
    _ever_entered, scope = True, _open_scope() or _Scope()
    _scope.set(scope)
    scope.keeps.append(keep)
    writes.listeners.add(scope)
    try:
        yield
    finally:
        scope.keeps.remove(keep)
        if not scope.keeps:
            writes.listeners.discard(scope)
            scope.clear()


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
    first, replayed = same_under_recompute(weight, lambda: now)
    if not first[0] or (replayed and first is now):
        return weight
    scope = _open_scope()
    purpose = plan.ops, plan.scheme, plan.dtype, first[0], inplace_version(weight), weight.data_ptr()
    if scope and (held := scope.copies.get(id(weight))) and held.purpose == purpose:
        return held.prepared
    fresh = passes.prepare(plan, weight, first[0])
    if scope:
        scope.hold(weight, purpose, fresh)
    return fresh
