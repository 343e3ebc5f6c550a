"""Differentiable linears under any recipe and layout: one, several on one input, or an MLP's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_fp4 import comm
from paddle_fp4.core import passes, settings
from paddle_fp4.core.linear import PLAIN, Layout, Needs
from paddle_fp4.core.nests import Bundle
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.nn.main_grad import accumulated_gradient, adds_in_place
from paddle_fp4.nn.reuse import prepared
from paddle_fp4.nn.site import ScalingState, Site
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.amp import autocast_dtype
from paddle_fp4.ops.autograd import Step, apply_step, needs_gradient, passed_through
from paddle_fp4.ops.checks import check_float, check_matrices, check_sizes
from paddle_fp4.ops.portable.numbers import narrow

_reshape = paddle._C_ops.reshape


class Part(NamedTuple):
    """One linear, as one call finds it."""

    site: Site
    weight: Tensor | Bundle  # a bundle if it is frozen
    shape: list[int]  # of the weight
    bias: Tensor | None
    state: Any = None  # a ScalingState
    training: bool = True
    fused_add: bool = False  # fleet asks for the weight's gradient to be added inside its GEMM


class _BlockStep(Step):
    saves_bundle = True

    def __init__(self, block: passes.Block, parts: Sequence[Part], shape: list[int], residual: bool) -> None:
        self.block, self.shape, self.residual = block, shape, residual
        self.parts = parts
        self.in_place = [
            needs.weight and adds_in_place(part.weight, part.fused_add)
            for part, needs in zip(parts, block.needs, strict=True)
        ]

    def forward(self, x: Tensor, *parameters: Any) -> tuple[Sequence[Tensor], Bundle]:
        block, parts, shape = self.block, self.parts, self.shape
        arguments = list(parameters)
        for i, part in enumerate(parts):
            arguments[2 * i] = prepared(
                block.plan if i + 1 < len(parts) else block.second or block.plan, part.weight
            )
        # Linears that share an input have one history. Each keeps its copy, as it does when run alone.
        readers = (parts[:-1], parts[-1:]) if block.second else (parts, ())
        lent = [_input_history(group) for group in readers]
        self._announce()
        saved, *results = block.forward(_as_rows(x, shape), lent[0][0], lent[1][0], *arguments)
        for group, (_, advances), history in zip(readers, lent, results, strict=False):
            for part in group if advances else ():
                part.state.input.advance(history)
        outputs = results[2:]
        if len(shape) != 2:
            site = parts[0].site
            rows = shape[:-1] if block.second else site.layout.output_rows(shape, site.ranks)
            outputs = [_reshape(y, [*rows, y.shape[1]]) for y in outputs]
        return [*outputs, passed_through(x)] if self.residual else outputs, saved

    def backward(self, saved: Bundle, *grads: Tensor) -> list[Tensor | None]:
        matrices = list(grads) if len(self.shape) == 2 else [_as_rows(grad, grad.shape) for grad in grads]
        addend = matrices.pop() if self.residual else None
        states: list[Tensor | None] = []
        for part, in_place in zip(self.parts, self.in_place, strict=True):
            states += (None, None) if part.state is None else part.state.for_gradient()
            states.append(accumulated_gradient(part.weight) if in_place else None)
        self._announce()
        grad_input, *results = self.block.backward(addend, *matrices, saved, *states)
        if grad_input is not None and len(self.shape) != 2:
            grad_input = _reshape(grad_input, self.shape)
        gradients = [grad_input]
        for i, part in enumerate(self.parts):
            weight, bias, history = results[3 * i : 3 * i + 3]
            if history is not None and part.training:
                part.state.gradient.advance(history)
            gradients += weight, None if bias is None else narrow(bias, self.block.plan.ops.dtype(part.bias))
        self.parts = ()  # a computed weight is an activation
        return gradients

    def _announce(self) -> None:
        for plan in (self.block.plan, self.block.second):
            if plan and plan.comm:
                plan.comm.terms.tokens = self.shape[:-1]


def _input_history(parts: Sequence[Part]) -> tuple[Tensor | None, bool]:
    """Return the history for the linears' one input, and whether this call advances it."""
    state = parts[0].state if parts else None
    if state is None or state.input is None:
        return None, False
    history, replayed = state.input.for_forward()
    return history, parts[0].training and not replayed


def _as_rows(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if len(shape) == 2 else _reshape(x, [math.prod(shape[:-1]), shape[-1]])


def apply_block(
    parts: Sequence[Part],
    x: Tensor,
    *,
    activation: str = "",
    checkpoint_lvl: int = 0,
    save_fp8: bool = False,
    return_residual: bool = False,
    name: str = "weight",
) -> Sequence[Tensor]:
    """Return each part's output for `x`, or with an `activation` that of the MLP that they make.

    With `return_residual` the last result is `x`, whose gradient is added inside a GEMM.
    """
    check_float("x", x)
    shape, site = list(x.shape), parts[0].site
    check_sizes(shape, parts[0].shape, ("x", name))
    if site.group is not None:
        site.layout.output_rows(shape, site.ranks)
    ops, wants_input = ops_for(x), needs_gradient(x)
    dtype = autocast_dtype() or ops.dtype(x)
    parameters: list[Any] = []
    needs = []
    for part in parts:
        parameters += part.weight, part.bias
        needs.append(Needs(wants_input, needs_gradient(part.weight), needs_gradient(part.bias)))
    second = None
    if activation:
        second = parts[-1].site.plan(ops, dtype)
        needs[-1] = needs[-1]._replace(input=any(map(any, needs[:-1])))
    block = passes.block(site.plan(ops, dtype), tuple(needs), second, activation, checkpoint_lvl, save_fp8)
    outputs = apply_step(_BlockStep(block, parts, shape, return_residual and wants_input), x, *parameters)
    return (*outputs, x) if return_residual and not wants_input else outputs


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    recipe: Recipe | str | None = None,
    layout: Layout = PLAIN,
    group: Any = None,
    backend: str | None = None,
) -> Tensor:
    """For callers with no layer. With nowhere to keep a history, FP8 scales come from the current amax."""
    check_float("weight", weight)
    check_matrices(x, weight, bias, names=("x", "weight"))
    recipe, group = resolve(recipe), None if layout == PLAIN else comm.backends.resolve_group(group)
    site = Site.of(recipe, layout, group, comm.resolve_backend(backend), settings.current())
    return apply_block([Part(site, weight, list(weight.shape), bias, ScalingState(recipe))], x)[0]
