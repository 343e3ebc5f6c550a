"""Runs several layers as one step, with each one's hooks."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from paddle import Tensor

from paddle_fp4.core import mlp
from paddle_fp4.core.tensor import as_matrix
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.function import apply_block
from paddle_fp4.nn.layers import Linear
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.autograd import Step, apply_step, needs_gradient
from paddle_fp4.paddle_api.layers import post_hooks_of, reads_input, run_post_hooks, run_pre_hooks


def why_not_plain(linears: Mapping[str, Any]) -> str:
    """Say why one of these is more than a product that a fused step could compute, if it is."""
    for name, layer in linears.items():
        if not isinstance(layer, QuantizedLinear):
            return f"{name} is not converted"
        own = vars(layer)
        is_product = layer.returns_bias or type(layer).forward in (QuantizedLinear.forward, Linear.forward)
        if not is_product or "forward" in own:
            return f"{name} has a forward of its own, as under LoRA or refined_recompute"
        moves = own.get("is_mp") and (own.get("gather_output") or not own.get("input_is_parallel", True))
        if moves or own.get("return_residual"):
            return f"{name} gathers, splits or returns more than its product"
    return ""


def run_on_one_input(
    layers: Sequence[QuantizedLinear], x: Tensor, inputs: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Return `layer(x)` for layers of one site. `inputs` are what their pre-hooks gave, if those have run."""
    inputs = inputs or [run_pre_hooks(layer, x) for layer in layers]
    if all(given is x for given in inputs):
        outputs = apply_block([layer.part() for layer in layers], x)
    else:
        outputs = [layer.project(given) for layer, given in zip(layers, inputs, strict=True)]
    return list(map(run_post_hooks, layers, inputs, outputs))


def run_mlp(
    linears: Mapping[str, Any],
    x: Tensor,
    activation: str,
    checkpoint_lvl: int,
    return_residual: bool = False,
    save_fp8: bool = False,
) -> Sequence[Tensor]:
    """Return `second(activation(first(x)))`, and `x` if asked. `first` is one layer, or a gate and an up."""
    *first, second = linears.values()
    if reason := why_not_plain(linears):
        report_unfused(reason)
        y = second(activate(activation, [layer(x) for layer in first]))
        return (y, x) if return_residual else (y,)
    inputs = [run_pre_hooks(layer, x) for layer in first]
    if any(map(post_hooks_of, first)) or reads_input(second) or any(given is not x for given in inputs):
        report_unfused("hooks on its linears (sharding stage 3's, say) need the values between them")
        y = second(activate(activation, run_on_one_input(first, x, inputs)))
        return (y, x) if return_residual else (y,)
    run_pre_hooks(second, x)
    return apply_block(
        [layer.part() for layer in (*first, second)],
        x,
        activation=activation,
        checkpoint_lvl=checkpoint_lvl if second.training else mlp.KEEP_NOTHING,
        return_residual=return_residual,
        save_fp8=save_fp8,
        name=f"{next(iter(linears))}.weight",
    )


@cache
def report_unfused(reason: str) -> None:
    logging.getLogger("paddle_fp4").warning(
        "paddle_fp4: an MLP runs unfused, with no checkpointing: %s.", reason
    )


def activate(name: str, hidden: Sequence[Tensor]) -> Tensor:
    return apply_step(_Activation(name, list(map(needs_gradient, hidden))), *hidden)[0]


class _Activation(Step):
    """The kernels' own activation, which unlike Paddle's takes 16-bit values on a CPU."""

    def __init__(self, name: str, wanted: list[bool]) -> None:
        self.name, self.wanted = name, wanted

    def forward(self, *hidden: Tensor) -> tuple[list[Tensor], Any]:
        y, _ = mlp.activated(self.name, list(map(as_matrix, hidden))).evaluate(ops_for(hidden[0]))
        return [y.reshape([*hidden[0].shape[:-1], y.shape[1]])], hidden

    def backward(self, hidden: Sequence[Tensor], grad: Tensor) -> list[Tensor | None]:
        sources = mlp.through_activation(self.name, list(map(as_matrix, hidden)), as_matrix(grad))
        return [
            source.evaluate(ops_for(grad))[0].reshape(x.shape) if wanted else None
            for source, x, wanted in zip(sources, hidden, self.wanted, strict=True)
        ]
