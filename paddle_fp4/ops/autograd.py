"""The one PyLayer behind every layer. It handles Paddle's rules, and a Step does the arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.core.linear import Grads
from paddle_fp4.ops.amp import exact_ops


class Step:
    """One call's forward and backward. It must hold no activation itself: it outlives backward."""

    # Subclasses name their own arguments.
    forward: Callable[..., tuple[tuple[Tensor, ...], Any]]
    """Return the outputs and what to save, which is any nest of tuples, dicts and dataclasses."""

    backward: Callable[..., Sequence[Tensor | None]]
    """Take what was saved and the outputs' gradients. Return a gradient or None for each argument."""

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
    return isinstance(x, Tensor) and not x.stop_gradient and paddle.is_grad_enabled()


def parameter_gradients(grads: Grads, bias_dtype: Any) -> list[Tensor | None]:
    return [grads.weight, None if grads.bias is None else grads.bias.astype(bias_dtype)]


def passed_through(x: Tensor) -> Tensor:
    """Return an input as an output. Paddle takes the tensor itself, even detached, for an in-place op."""
    return x.unsqueeze(0).squeeze(0)


class _Slot:
    """Stands for a tensor that Paddle keeps, so that it is freed after backward and seen by recompute."""


def _swap(nest: Any, kind: type, swap_one: Callable[[Any], Any]) -> Any:
    """Copy a nest with each `kind` in it swapped."""
    if isinstance(nest, kind):
        return swap_one(nest)
    cls = type(nest)
    if cls is dict:
        return {name: None if x is None else _swap(x, kind, swap_one) for name, x in nest.items()}
    if cls is tuple:
        return tuple([_swap(x, kind, swap_one) for x in nest])
    if "__dataclass_fields__" in cls.__dict__:
        return cls(**_swap(nest.__dict__, kind, swap_one))
    return nest


class _Function(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, step: Step, *arguments: Any) -> tuple[Tensor, ...]:
        # Paddle wants a gradient for each argument that is a tensor, and for no other.
        ctx.step, ctx.positions = step, [i for i, x in enumerate(arguments) if isinstance(x, Tensor)]
        with exact_ops():
            outputs, saved = step.forward(*arguments)
        tensors = []

        def stash(tensor: Tensor) -> _Slot:
            tensors.append(tensor)
            return _Slot()

        ctx.skeleton = _swap(saved, Tensor, stash)
        ctx.save_for_backward(*tensors)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = iter(ctx.saved_tensor())
        with exact_ops():
            results = ctx.step.backward(_swap(ctx.skeleton, _Slot, lambda _: next(tensors)), *grads)
        return tuple(results[position] for position in ctx.positions)


def apply_step(step: Step, *arguments: Any) -> Sequence[Tensor]:
    if not any(map(needs_gradient, arguments)):
        with exact_ops():
            return step.forward(*arguments)[0]
    outputs = _Function.apply(step, *arguments)
    outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
    outputs[0].register_hook(step.refuse_second_backward)
    return outputs
