"""Runs several layers as one step, with each one's hooks."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

from paddle import Tensor

from paddle_fp4.core import mlp
from paddle_fp4.core.tensor import as_matrix
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.function import apply_block
from paddle_fp4.nn.hooks import reads_input, run_post_hooks, run_pre_hooks
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.autograd import Step, apply_step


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
    first: Sequence[QuantizedLinear],
    second: QuantizedLinear,
    x: Tensor,
    activation: str,
    checkpoint_lvl: int,
    return_residual: bool = False,
) -> Sequence[Tensor]:
    """Return `second(activation(first(x)))`, and `x` if asked. `first` is one layer, or a gate and an up."""
    inputs = [run_pre_hooks(layer, x) for layer in first]
    if (
        any(layer._forward_post_hooks for layer in first)
        or reads_input(second)
        or any(given is not x for given in inputs)
    ):
        _report_hooks()
        y = second(apply_step(_Activation(activation), *run_on_one_input(first, x, inputs))[0])
        return (y, x) if return_residual else (y,)
    run_pre_hooks(second, x)
    return apply_block(
        [layer.part() for layer in (*first, second)],
        x,
        activation=activation,
        checkpoint_lvl=checkpoint_lvl if second.training else mlp.KEEP_NOTHING,
        return_residual=return_residual,
        name="fc1.weight",
    )


@cache
def _report_hooks() -> None:
    logging.getLogger("paddle_fp4").warning(
        "paddle_fp4: an MLP runs unfused, with no checkpointing, while hooks on its linears "
        "(sharding stage 3's, say) need the values between them."
    )


class _Activation(Step):
    """The kernels' own activation, which unlike Paddle's takes 16-bit values on a CPU."""

    def __init__(self, name: str) -> None:
        self.name = name

    def forward(self, *hidden: Tensor) -> tuple[list[Tensor], Any]:
        y, _ = mlp.activated(self.name, list(map(as_matrix, hidden))).evaluate(ops_for(hidden[0]))
        return [y.reshape([*hidden[0].shape[:-1], y.shape[1]])], hidden

    def backward(self, hidden: Sequence[Tensor], grad: Tensor) -> list[Tensor | None]:
        sources = mlp.through_activation(self.name, list(map(as_matrix, hidden)), as_matrix(grad))
        return [
            None if x.stop_gradient else source.evaluate(ops_for(grad))[0].reshape(x.shape)
            for source, x in zip(sources, hidden, strict=True)
        ]
