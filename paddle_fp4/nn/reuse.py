"""Caches quantized weights, so that the micro-batches of a step quantize each weight once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from paddle_fp4.config.errors import check_choice
from paddle_fp4.core import passes
from paddle_fp4.core.layer import LayerConfig
from paddle_fp4.core.protocols import Ops
from paddle_fp4.paddle_api import writes
from paddle_fp4.paddle_api.recompute import same_under_recompute
from paddle_fp4.paddle_api.tensors import Parameter, allocation, inplace_version, row_view


class _Cached(NamedTuple):
    key: tuple[Any, ...]  # the ops, scheme, dtype and form, and the weight's version and address
    prepared: Any
    pinned: Any  # the weight and its memory, so that nothing new can get their id or address


class _Scope:
    """The `with` blocks that are open in one thread or task. Generators may leave them in any order."""

    def __init__(self) -> None:
        self.keeps: list[str] = []  # of each block
        self.cached: dict[int, _Cached] = {}  # by a weight's id
        self._weights_in: dict[int, list[int]] = {}  # the ids of the weights in each allocation

    def add(self, weight: Any, key: tuple[Any, ...], prepared: Any) -> None:
        self.cached[id(weight)] = _Cached(key, prepared, (weight, row_view(weight, 0, 1)))
        self._weights_in.setdefault(allocation(weight), []).append(id(weight))

    def clear(self) -> None:
        self.cached.clear()
        self._weights_in.clear()

    def written(self, start: int) -> None:
        """Called when the allocation at this address is written to."""
        for weight in self._weights_in.pop(start, ()):
            self.cached.pop(weight, None)

    def stepped(self) -> None:
        """Called after an optimizer's step."""
        if self is _scope.get():
            self.clear()


_scope: ContextVar[_Scope | None] = ContextVar("fp4_reuse", default=None)
_ever_entered = False  # until then, no layer needs to look for a recomputation


@contextmanager
def reuse_weights(keep: str = "operands") -> Iterator[None]:
    """Quantize each weight at its first use inside the `with` block, and again only after it changes.

    This saves time under gradient accumulation and `recompute`. The results are the same, bit for bit.
    Leaving the block frees the cache.

    Args:
        keep: What to cache. "operands" is the fastest. "packed" takes a quarter of the memory under `fp4`.

    Returns:
        A context manager.

    Example:
        >>> layer = fp4.Linear(64, 64)
        >>> with fp4.reuse_weights():
        ...     for micro_batch in paddle.randn([4, 8, 64]):
        ...         layer(micro_batch).mean().backward()
    """
    global _ever_entered
    check_choice("keep", keep, ("operands", "packed"))
    writes.report_writes()
    _ever_entered = True
    scope = _open_scope() or _Scope()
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


def reused_weight(ops: Ops, config: LayerConfig, weight: Any, dtype: str) -> Any:
    """Return the weight's cached quantized form inside `reuse_weights`, and else the weight itself."""
    # A computed weight is a new tensor at each call, and sharding stage 3 must be able to free its own.
    if not _ever_entered or not isinstance(weight, Parameter) or hasattr(weight, "fw_storage"):
        return weight
    scheme = config.recipe.scheme
    if not scheme.weight and dtype == ops.dtype(weight):
        return weight
    # A recomputation has to save the same tensors as its first run, whether or not that was in a scope. The
    # list's identity tells whether the first run was seen.
    current = [kept_form()]
    in_first_run, is_recomputed = same_under_recompute(weight, lambda: current)
    (keep,) = in_first_run
    if not keep or (is_recomputed and in_first_run is current):
        return weight
    scope = _open_scope()
    key = ops, scheme, dtype, keep, inplace_version(weight), weight.data_ptr()
    if scope and (cached := scope.cached.get(id(weight))) and cached.key == key:
        return cached.prepared
    prepared = passes.prepare(ops, config, weight, dtype, keep)
    if scope:
        scope.add(weight, key, prepared)
    return prepared
