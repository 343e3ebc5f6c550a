"""The one PyLayer behind every layer. It handles Paddle's rules, and an AutogradCall does the arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress, repeat
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.core.tensor import QuantizedTensor
from paddle_fp4.core.tracing.pytree import FlatTree, flatten
from paddle_fp4.paddle_api.amp import exact_ops, has_grad
from paddle_fp4.paddle_api.gradients import register_grad_hook
from paddle_fp4.paddle_api.recompute import in_reentrant_recompute
from paddle_fp4.paddle_api.tensors import has_data, inplace_version


class AutogradCall:
    """One differentiable call's forward and backward. It outlives backward, so it may hold no activation."""

    # Subclasses name their own arguments.
    forward: Callable[..., tuple[Sequence[Tensor], Any]]
    """Return the outputs and what to save for backward, which is any pytree."""

    backward: Callable[..., Sequence[Tensor | None]]
    """Take what was saved and the outputs' gradients. Return a gradient or None for each argument."""

    saves_flat_tree = False  # `forward` saves a FlatTree, and `backward` takes one
    _backward_began = False

    def refuse_second_backward(self, _: Tensor) -> None:
        # Paddle frees a PyLayer's context after one backward, and a second one crashes the process.
        if self._backward_began:
            raise RuntimeError(
                "backward reached a paddle_fp4 layer for the second time, which Paddle's PyLayer does not "
                "support, even with retain_graph=True. Add the losses and call backward once."
            )
        self._backward_began = True


def needs_gradient(x: object) -> bool:
    return isinstance(x, Tensor) and not x.stop_gradient and has_grad()


def link_of(packed: QuantizedTensor) -> Tensor | None:
    """Return the tensor through which a QuantizedTensor's gradient reaches the tensor that was quantized."""
    if packed.link is not None and not has_grad() and in_reentrant_recompute():
        raise ValueError(
            "recompute can't see these packed rows, so they would get no gradient. Pass them as an argument "
            "of their own to paddle.distributed.fleet.utils.recompute, or quantize them inside the "
            "recomputed function."
        )
    return packed.link


def passed_through(x: Tensor) -> Tensor:
    """Return an input as an output. Paddle would take the same tensor, even detached, for an in-place op."""
    return x.unsqueeze(0).squeeze(0)


class _Function(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, call: AutogradCall, *arguments: Any) -> tuple[Tensor, ...]:
        with exact_ops():
            outputs, saved = call.forward(*arguments)
        treedef, tensors = saved if call.saves_flat_tree else flatten(saved)
        # `recompute` would hand a strided tensor back without its strides.
        if not all(map(Tensor.is_contiguous, tensors)):
            tensors = tuple(tensor.contiguous() for tensor in tensors)
        # `recompute` fails on a tensor with no memory, such as one of an expert with no tokens.
        empty: dict[int, Tensor] = {}
        if not all(map(has_data, tensors)):
            empty = {i: tensor for i, tensor in enumerate(tensors) if not has_data(tensor)}
            tensors = tuple(filter(has_data, tensors))
        is_tensor = list(map(isinstance, arguments, repeat(Tensor)))
        ctx.info = call, treedef, is_tensor, list(map(inplace_version, tensors)), empty
        # Only tensors that are saved this way are freed after backward, and seen by recompute.
        ctx.save_for_backward(*tensors)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call, treedef, is_tensor, versions, empty = ctx.info
        tensors = ctx.saved_tensor()
        if list(map(inplace_version, tensors)) != versions:
            _refuse_changed(tensors, versions)
        if empty:
            tensors = list(tensors)
            for index, tensor in empty.items():
                tensors.insert(index, tensor)
        saved = FlatTree(treedef, tuple(tensors))
        with exact_ops():
            results = call.backward(saved if call.saves_flat_tree else saved.unflatten(), *grads)
        if has_grad():  # create_graph=True
            results = [None if result is None else _NoSecondDerivative.of(result) for result in results]
        # Paddle wants a gradient for each argument that is a tensor, and for no other.
        return tuple(compress(results, is_tensor))


def _refuse_changed(tensors: Sequence[Tensor], versions: Sequence[int]) -> None:
    # A recomputed tensor may have a lower version.
    for tensor, version in zip(tensors, versions, strict=True):
        if inplace_version(tensor) > version:
            raise RuntimeError(
                f"A tensor of shape {list(tensor.shape)} that a paddle_fp4 layer needs for backward "
                "(an input, a weight or a returned residual) was changed by an in-place operation after "
                "the forward. Use the out-of-place form, such as `x = x + y` for `x.add_(y)`."
            )


class _NoSecondDerivative(paddle.autograd.PyLayer):
    """Makes a second derivative raise. Otherwise the gradient would silently count as a constant."""

    @classmethod
    def of(cls, gradient: Tensor) -> Tensor:
        leaf = gradient.detach()
        leaf.stop_gradient = False
        return cls.apply(leaf)

    @staticmethod
    def forward(ctx: Any, gradient: Tensor) -> Tensor:
        return passed_through(gradient)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        raise RuntimeError(
            "paddle_fp4 has no second derivatives, so a gradient taken with create_graph=True can't be "
            "differentiated again. Keep the layers that it passes through unconverted, with `skip`."
        )


def apply_call(call: AutogradCall, *arguments: Any) -> Sequence[Tensor]:
    """Run the call's forward, and add its backward to the graph if any argument needs a gradient."""
    return run_call(call, arguments, any(map(needs_gradient, arguments)))


def run_call(call: AutogradCall, arguments: Sequence[Any], differentiable: bool) -> Sequence[Tensor]:
    if not differentiable:
        with exact_ops():
            return call.forward(*arguments)[0]
    outputs = _Function.apply(call, *arguments)
    outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
    register_grad_hook(outputs[0], call.refuse_second_backward)
    return outputs
