"""Runs several layers in one call of `apply_linears` where their hooks allow it, and else one by one."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from paddle import Tensor

from paddle_fp4.comm.rows import read_counts
from paddle_fp4.core import mlp
from paddle_fp4.core.tensor import Matrix, as_matrix
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.function import apply_linears, as_mlp
from paddle_fp4.nn.layers import Linear
from paddle_fp4.nn.stacked import StackedLinears
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.autograd import AutogradCall, apply_call, needs_gradient
from paddle_fp4.paddle_api.layers import (
    hook_tables_of,
    post_hooks_of,
    reads_input,
    run_post_hooks,
    run_pre_hooks,
)

_HOOKS_NEED_HIDDEN = "hooks on its linears (sharding stage 3's, say) need the values between them"


def why_not_plain(layers: Mapping[str, Any]) -> str:
    """Return why a layer is more than the product that a fused call would compute, or "" if none is."""
    plain_forwards = QuantizedLinear.forward, Linear.forward, StackedLinears.forward
    for name, layer in layers.items():
        if not isinstance(layer, QuantizedLinear):
            return f"{name} is not converted"
        own = vars(layer)
        if "forward" in own or not (layer.returns_bias or type(layer).forward in plain_forwards):
            return f"{name} has a forward of its own, as under LoRA or refined_recompute"
        gathers_or_splits = own.get("gather_output") or not own.get("input_is_parallel", True)
        if (own.get("is_mp") and gathers_or_splits) or own.get("return_residual"):
            return f"{name} gathers, splits or returns more than its product"
    return ""


def run_on_one_input(
    layers: Sequence[QuantizedLinear], x: Tensor, inputs: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Return `layer(x)` for layers of one config. `inputs` come from their pre-hooks, if those ran."""
    inputs = inputs or [run_pre_hooks(layer, x) for layer in layers]
    if all(hooked is x for hooked in inputs):
        outputs = apply_linears([linear for layer in layers for linear in layer.linear_params()], x)
    else:
        outputs = [layer.project(hooked) for layer, hooked in zip(layers, inputs, strict=True)]
    return list(map(run_post_hooks, layers, inputs, outputs))


def run_mlp(
    layers: Mapping[str, Any],
    x: Matrix,
    *tokens_per_expert: Any,
    activation: str,
    checkpoint_lvl: int,
    save_fp8: bool,
    return_residual: bool = False,
) -> Sequence[Tensor]:
    """Return `last(activation(first(x)))`, and `x` if asked. `first` is one layer, or a gate and an up.

    Layers of experts take one more argument, `tokens_per_expert`.
    """
    *firsts, last = layers.values()
    reason, hooked_inputs = why_not_plain(layers), None
    has_hooks = not reason and any(map(any, map(hook_tables_of, layers.values())))
    if has_hooks and tokens_per_expert and any(map(reads_input, layers.values())):
        reason = _HOOKS_NEED_HIDDEN  # a hook on experts expects both their arguments, which only a call gives
    elif has_hooks:
        hooked_inputs = _run_pre_hooks(firsts, last, x)
        reason = _HOOKS_NEED_HIDDEN if hooked_inputs else ""

    if not reason:
        linears = []
        for layer in layers.values():
            linears += layer.linear_params()
        level = checkpoint_lvl if last.training else mlp.RECOMPUTE_ALL
        linears = as_mlp(linears, activation, level, save_fp8)
        name = f"{next(iter(layers))}.weight"
        return apply_linears(linears, x, *tokens_per_expert, return_residual=return_residual, name=name)

    _report_unfused(reason)
    # Counts on a device are fetched once, for all the layers.
    counts = [read_counts("tokens_per_expert", given).tolist() for given in tokens_per_expert]
    if hooked_inputs:
        hidden = run_on_one_input(firsts, x, hooked_inputs)
    else:
        hidden = [layer(x, *counts) for layer in firsts]
    y = last(activate(activation, hidden), *counts)
    return (y, x) if return_residual else (y,)


def _run_pre_hooks(firsts: Sequence[Any], last: Any, x: Tensor) -> list[Tensor] | None:
    """Run an MLP's pre-hooks. If its hooks keep it from being fused, return the first linears' inputs."""
    inputs = [run_pre_hooks(layer, x) for layer in firsts]
    if any(hooked is not x for hooked in inputs) or any(map(post_hooks_of, firsts)) or reads_input(last):
        return inputs
    run_pre_hooks(last, x)
    return None


@cache
def _report_unfused(reason: str) -> None:
    logging.getLogger("paddle_fp4").warning(
        "paddle_fp4: an MLP runs unfused, with no checkpointing: %s.", reason
    )


def activate(name: str, hidden: Sequence[Tensor]) -> Tensor:
    (y,) = apply_call(_Activation(name, list(map(needs_gradient, hidden))), *hidden)
    return y


class _Activation(AutogradCall):
    """The kernels' own activation, which unlike Paddle's takes 16-bit values on a CPU."""

    def __init__(self, name: str, needs_grads: list[bool]) -> None:
        self.name, self.needs_grads = name, needs_grads

    def forward(self, *hidden: Tensor) -> tuple[list[Tensor], Any]:
        y, _ = mlp.activated(self.name, list(map(as_matrix, hidden))).evaluate(ops_for(hidden[0]))
        return [y.reshape([*hidden[0].shape[:-1], y.shape[1]])], hidden

    def backward(self, hidden: Sequence[Tensor], grad: Tensor) -> list[Tensor | None]:
        sources = mlp.through_activation(self.name, list(map(as_matrix, hidden)), as_matrix(grad))
        grads = []
        for source, x, needs_grad in zip(sources, hidden, self.needs_grads, strict=True):
            values, _ = source.evaluate(ops_for(grad)) if needs_grad else (None, None)
            grads.append(None if values is None else values.reshape(x.shape))
        return grads
