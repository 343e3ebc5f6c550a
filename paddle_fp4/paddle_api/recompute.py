"""Lets a forward that `recompute` runs again see the state that it saw the first time, and its packed inputs.

Paddle gives a layer no sign that it is being recomputed, so this looks for recompute's frames on the stack
and keeps the first run's values on an object that lives as long as that one recomputation.
"""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from types import CodeType
from typing import Any, TypeVar

from paddle.distributed.fleet import recompute

from paddle_fp4.core.tensor import QuantizedTensor
from paddle_fp4.integrations.libraries import LIBRARIES
from paddle_fp4.paddle_api import expect, expect_attributes
from paddle_fp4.paddle_api.amp import has_grad

T = TypeVar("T")

_PYLAYER, _HOOKS = ("forward", "backward"), ("_recompute_without_reentrant", "unpack")
# The modules that recompute, and their functions that do.
_MODULES = {
    "paddle.distributed.fleet.recompute.recompute": _PYLAYER + _HOOKS,
    "paddle.distributed.fleet.recompute.recompute_hybrid": _PYLAYER,
    **{module: _HOOKS for library in LIBRARIES for module in library.recompute},
    **{module: ("forward", "_recompute") for library in LIBRARIES for module in library.recompute_on_hook},
}
# For each of those functions: the local that both runs share, and whether this is the second run.
_FUNCTIONS = {
    "forward": ("ctx", False),
    "backward": ("ctx", True),
    "_recompute_without_reentrant": ("storage", False),
    "unpack": ("storage", True),
    "_recompute": ("self.ctx", True),
}


def same_under_recompute(owner: object, current: Callable[[], T]) -> tuple[T, bool]:
    """Return `current()`, or in a recomputation what this call returned at first; and whether it is one."""
    _check_entries()
    recording, replaying = [], None
    frame = inspect.currentframe()
    while frame is not None and replaying is None:
        module = frame.f_globals.get("__name__")
        if module in _MODULES and frame.f_code.co_name in _checked_functions(module):
            local, is_replay = _FUNCTIONS[frame.f_code.co_name]
            local, _, attribute = local.partition(".")
            scope = frame.f_locals[local]
            values = _values_of(getattr(scope, attribute) if attribute else scope, owner)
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


def in_reentrant_recompute() -> bool:
    """Whether this is the first run of a recomputation whose graph has only its tensor arguments."""
    frame = inspect.currentframe()
    while frame is not None:
        functions = _MODULES.get(frame.f_globals.get("__name__", ""), ())
        if frame.f_code.co_name == "forward" and "forward" in functions:
            return True
        frame = frame.f_back
    return False


@cache
def pass_packed_arguments() -> None:
    """Let the re-entrant `recompute`, which sees only tensors, pass a gradient to a QuantizedTensor."""
    module = sys.modules["paddle.distributed.fleet.recompute.recompute"]
    expect_attributes(module, "RecomputeFunction")
    stock = module.RecomputeFunction.apply
    # After `ctx` and the function come recompute's own settings, and then the function's arguments.
    start = module.RecomputeFunction.forward.__code__.co_argcount - 2

    def apply(function: Callable[..., Any], *given: Any, **named: Any) -> Any:
        settings, arguments = given[:start], list(given[start:])
        packed = {
            i: x for i, x in enumerate(arguments) if isinstance(x, QuantizedTensor) and x.link is not None
        }
        if not packed:
            return stock(function, *given, **named)

        def with_packed(*inputs: Any, **options: Any) -> Any:
            rebuilt = list(inputs)
            for i, rows in packed.items():
                rebuilt[i] = replace(rows, link=inputs[i] if has_grad() else None)
            return function(*rebuilt, **options)

        for i, rows in packed.items():
            arguments[i] = rows.link
        return stock(with_packed, *settings, *arguments, **named)

    module.RecomputeFunction.apply = staticmethod(apply)


@cache
def _check_entries() -> None:
    for entry in (recompute.recompute_sequential, recompute.recompute_hybrid):
        expect(entry.__module__ in _MODULES, f"{entry.__name__} is in one of {', '.join(_MODULES)}")


@cache
def _checked_functions(module: str) -> tuple[str, ...]:
    """Under another name a recomputation would pass for a first run, and advance the histories again."""
    own = [x for x in vars(sys.modules[module]).values() if getattr(x, "__module__", None) == module]
    own += [member for cls in filter(inspect.isclass, own) for member in vars(cls).values()]
    functions = (inspect.unwrap(getattr(x, "__func__", x)) for x in own)
    codes = list(_with_nested(getattr(function, "__code__", None) for function in functions))
    for name in _MODULES[module]:
        local = _FUNCTIONS[name][0]
        names = (
            c.co_varnames + c.co_cellvars + c.co_freevars + c.co_names for c in codes if c.co_name == name
        )
        found = any({*local.split(".")} <= {*used} for used in names)
        expect(found, f"{module} has a {name} with the local {local}")
    return _MODULES[module]


def _with_nested(constants: Iterable[object]) -> Iterator[CodeType]:
    for code in constants:
        if isinstance(code, CodeType):
            yield code
            yield from _with_nested(code.co_consts)


def _values_of(scope: Any, owner: object) -> deque[Any]:
    if not hasattr(scope, "fp4_remembered"):
        scope.fp4_remembered = {}
    return scope.fp4_remembered.setdefault(id(owner), deque())
