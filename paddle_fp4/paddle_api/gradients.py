"""Where a weight's gradient goes: added into `main_grad` by its GEMM, or diverted to an FP8 buffer."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, Protocol

import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer

from paddle_fp4.paddle_api import expect, expect_attributes, wrap
from paddle_fp4.paddle_api.kernels import full
from paddle_fp4.paddle_api.spread import is_spread, spread_of
from paddle_fp4.paddle_api.tensors import Parameter, has_data

expect_attributes(Tensor, "_register_grad_hook", "_remove_grad_hook")
expect_attributes(MixPrecisionLayer, "_update_main_grad_hook")

register_grad_hook = Tensor._register_grad_hook
# The two ways into Paddle's autograd engine.
_GRAD = inspect.unwrap(paddle.grad).__code__
_BACKWARDS = {inspect.unwrap(f).__code__ for f in (paddle.autograd.backward, Tensor.backward)}
_CLIPS = (paddle.nn.utils.clip_grad_norm_, paddle.nn.utils.clip_grad_value_)
_CLIP_IN_FILE = {inspect.unwrap(clip).__code__.co_filename: clip.__name__ for clip in _CLIPS}


def adds_in_place(weight: Any, asked: bool) -> bool:
    """Whether the GEMM may add this weight's gradient straight into `main_grad` or `grad`.

    Gradient hooks then see nothing. So unless fleet's strategy `asked` for it, the only hook must be the one
    with which `MixPrecisionLayer` adds into `main_grad`.
    """
    if not asked and not hasattr(weight, "main_grad"):
        return False
    if spread_of(weight):  # its gradient is averaged over ranks first
        return False
    if asked:
        return getattr(weight, "_fp8_gradient", None) is None
    return _has_main_grad_hook(weight) and _hooks_ever_registered(weight) == 1


@functools.cache
def _main_grad_hook_code() -> CodeType:
    code = inspect.unwrap(MixPrecisionLayer._update_main_grad_hook(None, None)).__code__
    expect(code.co_freevars == ("param",), "MixPrecisionLayer's hook holds its parameter and nothing else")
    return code


def _has_main_grad_hook(weight: Any) -> bool:
    """Whether `MixPrecisionLayer` has hooked this weight.

    Paddle can't list a tensor's hooks, and the model may have been wrapped before this package was imported.
    So the hooks are looked for among all objects, once for all weights.
    """
    if not hasattr(weight, "_fp4_fleet_hook"):
        code = _main_grad_hook_code()
        objects = gc.get_objects()
        hooks = (x for x in objects if type(x) is FunctionType and x.__code__ is code)
        hooked = {id(cell.cell_contents) for hook in hooks for cell in hook.__closure__ or ()}
        parameters = [x for x in objects if type(x) is Parameter and hasattr(x, "main_grad")]
        for parameter in (weight, *parameters):
            parameter._fp4_fleet_hook = id(parameter) in hooked
    return bool(weight._fp4_fleet_hook)


def _hooks_ever_registered(weight: Tensor) -> int:
    """Paddle numbers a tensor's hooks in order, so a probe's number tells how many came before it."""
    number = weight._register_grad_hook(lambda _: None)
    weight._remove_grad_hook(number)
    earlier_probes = getattr(weight, "_fp4_probes", 0)
    weight._fp4_probes = earlier_probes + 1
    expect(number >= earlier_probes, "a tensor's gradient hooks are numbered in order")
    return int(number - earlier_probes)


def _is_inside_backward() -> bool:
    """Whether `backward` started this pass. Under `paddle.grad`, no parameter's gradient may change."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not _GRAD:
        if frame.f_code in _BACKWARDS:
            return True
        frame = frame.f_back
    # An unknown caller gets the gradient returned to it, which is always right.
    return False


def accumulated_gradient(weight: Tensor) -> Tensor | None:
    """Return the tensor to add into, or None where the gradient has to be returned."""
    if not _is_inside_backward():
        return None
    if not hasattr(weight, "main_grad"):
        return weight.grad if weight.is_leaf else None
    if weight.main_grad is None or not has_data(weight.main_grad):
        weight.main_grad = full(weight.shape, 0.0, paddle.float32, weight.place)
        weight.main_grad.name = f"main_grad@{weight.name}"
    return weight.main_grad


class GradientSink(Protocol):
    """Accumulates a weight's gradients in place of its `grad`."""

    def add(self, gradient: Tensor) -> None: ...

    def clear(self, set_to_zero: bool) -> None: ...


class HiddenGradientError(RuntimeError):
    """A clip would have missed a gradient that is in FP8, or partly on other ranks."""


def sink_of(parameter: Tensor) -> Any:
    return getattr(parameter, "_fp8_gradient", None)


def divert_gradients(weight: Tensor, sink: GradientSink) -> None:
    """Send a weight's gradients to `sink` through a hook. As under `main_grad`, `grad` stays empty."""
    expect_attributes(weight, "_register_grad_hook", "_clear_data")
    # Python never collects a cycle that runs through a tensor.
    owner = weakref.ref(weight)

    def hook(gradient: Tensor | None) -> None:
        if gradient is not None and has_data(gradient):
            sink.add(gradient)
            gradient._clear_data()

    def clear_gradient(set_to_zero: bool = True) -> None:
        # Paddle's method leaves a `main_grad` alone, and the sink takes the place of that.
        if not hasattr(owner(), "main_grad"):
            sink.clear(set_to_zero)
        Tensor.clear_gradient(owner(), set_to_zero)

    weight._fp8_gradient = sink
    weight.clear_gradient = clear_gradient
    weight._register_grad_hook(hook)
    _clear_sinks_with_main_grad()
    guard_clip_functions()


@functools.cache
def _clear_sinks_with_main_grad() -> None:
    """`MixPrecisionOptimizer.clear_grad` skips the inner optimizer, and weights whose `main_grad` is None."""

    def clear_grad(stock: Callable[..., None], optimizer: Any, set_to_zero: bool = True) -> None:
        stock(optimizer, set_to_zero)
        for parameter in optimizer._parameter_list:
            if (sink := sink_of(parameter)) and not parameter.stop_gradient:
                sink.clear(set_to_zero)

    wrap(MixPrecisionOptimizer, "clear_grad", clear_grad)


@functools.cache
def guard_clip_functions() -> None:
    """Make `clip_grad_norm_` and `clip_grad_value_` refuse a gradient that they can't see whole.

    The guard is on the attributes that they read, since a script may have imported them by name.
    """
    for name in ("grad", "grad_"):
        setattr(Parameter, name, _guarded_attribute(inspect.getattr_static(Parameter, name)))
    probe = Parameter([1], "float32", name="probe")
    probe._fp8_gradient = object()
    for clip in _CLIPS:
        try:
            clip([probe], 1.0)
        except HiddenGradientError:
            continue
        expect(False, f"{clip.__name__} reads each parameter's grad or grad_")


def _guarded_attribute(attribute: Any) -> property:
    def read(parameter: Tensor) -> Any:
        clip = _CLIP_IN_FILE.get(sys._getframe(1).f_code.co_filename)
        if clip and sink_of(parameter):
            raise HiddenGradientError(
                f"{clip} can't see the FP8 gradient of {parameter.name}. "
                "Give the optimizer grad_clip=paddle.nn.ClipGradByGlobalNorm(...) instead."
            )
        if clip == "clip_grad_norm_" and is_spread(parameter):
            raise HiddenGradientError(
                f"{clip} can't see the other ranks' experts in {parameter.name}. "
                "Give the optimizer grad_clip=paddle_fp4.ClipGradByGlobalNorm(...) instead."
            )
        return attribute.__get__(parameter)

    return property(read, attribute.__set__)
