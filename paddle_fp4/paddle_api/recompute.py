"""Lets a forward that `recompute` runs again see the scaling state and the packed inputs of its first run.

Paddle gives a layer no sign that it is being recomputed. So this looks for recompute's frames on the stack,
and keeps the first run's values on a local variable of theirs that lives as long as that one recomputation.
"""

from __future__ import annotations

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from types import CodeType
from typing import Any, NamedTuple, TypeVar

from paddle.distributed.fleet import recompute

from paddle_fp4.core.tensor import QuantizedTensor
from paddle_fp4.paddle_api import expect, expect_attributes, wrap
from paddle_fp4.paddle_api.amp import has_grad

T = TypeVar("T")


class _Frame(NamedTuple):
    """What to read in the frame of a function that recomputes."""

    is_second_run: bool
    variable: str  # the local variable that both runs share
    attribute: str = ""  # or this attribute of it


# The three ways to recompute, each with its functions by name.
_REENTRANT = {"forward": _Frame(False, "ctx"), "backward": _Frame(True, "ctx")}
_NON_REENTRANT = {"_recompute_without_reentrant": _Frame(False, "storage"), "unpack": _Frame(True, "storage")}
_WITHOUT_OUTPUT = {"forward": _Frame(False, "ctx"), "_recompute": _Frame(True, "self", "ctx")}
_FRAMES_BY_MODULE = {
    "paddle.distributed.fleet.recompute.recompute": _REENTRANT | _NON_REENTRANT,
    "paddle.distributed.fleet.recompute.recompute_hybrid": _REENTRANT,
    # The libraries' copies of Paddle's code.
    "paddlenlp.transformers.refined_recompute": _NON_REENTRANT,
    "paddleformers.transformers.refined_recompute": _NON_REENTRANT,
    "paddlefleet.transformers.refined_recompute": _NON_REENTRANT,
    "paddlefleet.tensor_parallel.random": _WITHOUT_OUTPUT,
}


def same_under_recompute(owner: object, current: Callable[[], T]) -> tuple[T, bool]:
    """Return a value, and whether this call is in the second run of a recomputation.

    The value is `current()`, or in a second run, what the same call of `owner`'s got in the first.
    """
    _check_entry_points()
    recording = []
    replaying = None
    frame = inspect.currentframe()
    while frame is not None and replaying is None:
        module = frame.f_globals.get("__name__")
        if module in _FRAMES_BY_MODULE and (known := _checked_frames(module).get(frame.f_code.co_name)):
            shared = frame.f_locals[known.variable]
            if known.attribute:
                shared = getattr(shared, known.attribute)
            if known.is_second_run:
                replaying = _recorded_values(shared, owner)
            else:
                recording.append(_recorded_values(shared, owner))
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
    """Whether this is the first run of a re-entrant `recompute`, which tracks only tensor arguments."""
    frame = inspect.currentframe()
    while frame is not None:
        functions = _FRAMES_BY_MODULE.get(frame.f_globals.get("__name__", ""), ())
        if frame.f_code.co_name == "forward" and "forward" in functions:
            return True
        frame = frame.f_back
    return False


@cache
def pass_packed_arguments() -> None:
    """Let the re-entrant `recompute`, which sees only tensors, pass a gradient to a QuantizedTensor."""
    module = sys.modules["paddle.distributed.fleet.recompute.recompute"]
    expect_attributes(module, "RecomputeFunction")
    # Recompute's own settings stand between the function and the function's arguments.
    _ctx, _function, *setting_names = inspect.getfullargspec(module.RecomputeFunction.forward).args
    setting_count = len(setting_names)

    def apply(stock: Callable[..., Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        settings, arguments = args[:setting_count], list(args[setting_count:])
        packed = {
            i: x for i, x in enumerate(arguments) if isinstance(x, QuantizedTensor) and x.link is not None
        }
        if not packed:
            return stock(function, *args, **kwargs)

        def with_packed(*inputs: Any, **options: Any) -> Any:
            rebuilt = list(inputs)
            for i, quantized in packed.items():
                rebuilt[i] = replace(quantized, link=inputs[i] if has_grad() else None)
            return function(*rebuilt, **options)

        for i, quantized in packed.items():
            arguments[i] = quantized.link
        return stock(with_packed, *settings, *arguments, **kwargs)

    wrap(module.RecomputeFunction, "apply", apply)


@cache
def _check_entry_points() -> None:
    known = ", ".join(_FRAMES_BY_MODULE)
    for function in (recompute.recompute_sequential, recompute.recompute_hybrid):
        expect(function.__module__ in _FRAMES_BY_MODULE, f"{function.__name__} is in one of {known}")


@cache
def _checked_frames(module: str) -> dict[str, _Frame]:
    """Return a module's entry in the table, once its functions and variables are known to be there.

    If one were renamed, a second run would pass for a first, and advance the amax histories again.
    """
    members = [x for x in vars(sys.modules[module]).values() if getattr(x, "__module__", None) == module]
    members += [member for cls in filter(inspect.isclass, members) for member in vars(cls).values()]
    functions = (inspect.unwrap(getattr(x, "__func__", x)) for x in members)
    codes = list(_with_nested_code(getattr(function, "__code__", None) for function in functions))
    for name, frame in _FRAMES_BY_MODULE[module].items():
        needed = {frame.variable, frame.attribute} - {""}
        found = any(code.co_name == name and needed <= _names_in(code) for code in codes)
        expect(found, f"{module} has a {name} that uses {' and '.join(sorted(needed))}")
    return _FRAMES_BY_MODULE[module]


def _names_in(code: CodeType) -> set[str]:
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names}


def _with_nested_code(constants: Iterable[object]) -> Iterator[CodeType]:
    for code in constants:
        if isinstance(code, CodeType):
            yield code
            yield from _with_nested_code(code.co_consts)


def _recorded_values(shared: Any, owner: object) -> deque[Any]:
    if not hasattr(shared, "fp4_recorded"):
        shared.fp4_recorded = {}
    return shared.fp4_recorded.setdefault(id(owner), deque())
