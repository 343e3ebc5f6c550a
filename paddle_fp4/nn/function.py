"""Differentiable linears under any recipe and layout: one, several on one input, or an MLP's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from paddle import Tensor

from paddle_fp4 import comm
from paddle_fp4.core import passes
from paddle_fp4.core.linear import NOTHING, PLAIN, Layout, Needs, Plan
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.settings import Settings
from paddle_fp4.core.tracing.pytree import Bundle
from paddle_fp4.nn.reuse import prepared
from paddle_fp4.nn.site import ScalingState, Site
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.autograd import Step, apply_step, passed_through, run_step
from paddle_fp4.ops.checks import check_float, check_matrices, check_sizes
from paddle_fp4.ops.portable.numbers import narrow
from paddle_fp4.paddle_api.amp import has_grad, linear_dtypes
from paddle_fp4.paddle_api.gradients import accumulated_gradient, adds_in_place
from paddle_fp4.paddle_api.kernels import reshape
from paddle_fp4.paddle_api.tensors import copy_to_place, on_one_device


class Part(NamedTuple):
    """One linear, as one call finds it."""

    site: Site
    weight: Tensor | Bundle  # a bundle if it is frozen
    shape: list[int]  # of the weight
    bias: Tensor | None
    state: Any = None  # a ScalingState
    training: bool = True
    fused_add: bool = False  # fleet asks for the weight's gradient to be added inside its GEMM


class BlockStep(Step):
    saves_bundle = True
    counts: passes.Counts = None  # of tokens, if the weights are stacks of experts

    def __init__(self, block: passes.Block, parts: Sequence[Part], shape: list[int], residual: bool) -> None:
        self.block, self.parts, self.shape, self.residual = block, parts, shape, residual

    def forward(self, x: Tensor, *parameters: Any) -> tuple[Sequence[Tensor], Bundle]:
        block, parts, shape = self.block, self.parts, self.shape
        arguments, self.in_place = list(parameters), []
        for i, part in enumerate(parts):
            plan = block.plan if i + 1 < len(parts) else block.second or block.plan
            arguments[2 * i] = prepared(plan, part.weight)
            self.in_place.append(block.needs[i].weight and adds_in_place(part.weight, part.fused_add))
        if block.communicates:
            self._announce()
        rows = x if len(shape) == 2 else _as_rows(x, shape)
        if block.has_input_history:
            saved, outputs = self._forward_with_histories(rows, arguments)
        else:
            saved, _, _, *outputs = block.forward(rows, None, None, *arguments, counts=self.counts)
        if len(shape) != 2:
            site = parts[0].site
            leading = shape[:-1] if block.second else site.layout.output_rows(shape, site.ranks)
            outputs = [reshape(y, [*leading, y.shape[1]]) for y in outputs]
        return [*outputs, passed_through(x)] if self.residual else outputs, saved

    def _forward_with_histories(self, x: Tensor, arguments: list[Any]) -> tuple[Bundle, list[Tensor]]:
        # Linears that share an input have one history. Each keeps its copy, as it does when run alone.
        readers = (self.parts[:-1], self.parts[-1:]) if self.block.second else (self.parts, ())
        lent = [_input_history(group) for group in readers]
        saved, *results = self.block.forward(x, lent[0][0], lent[1][0], *arguments, counts=self.counts)
        for group, (_, advances), history in zip(readers, lent, results, strict=False):
            for part in group if advances else ():
                part.state.input.advance(history)
        return saved, results[2:]

    def backward(self, saved: Bundle, *grads: Tensor) -> list[Tensor | None]:
        block, flat = self.block, len(self.shape) == 2
        matrices = list(grads) if flat else [_as_rows(grad, grad.shape) for grad in grads]
        addend = matrices.pop() if self.residual else None
        states: list[Tensor | None] = []
        for i, part in enumerate(self.parts):
            states += (None, None) if part.state is None else part.state.for_gradient()
            states.append(accumulated_gradient(part.weight) if self.in_place[i] else None)
        if block.communicates:
            self._announce()
        results = block.backward(addend, *matrices, saved, *states, counts=self.counts)
        gradients = [results[0] if flat or results[0] is None else reshape(results[0], self.shape)]
        for i, part in enumerate(self.parts):
            weight, bias, history = results[3 * i + 1 : 3 * i + 4]
            if history is not None and part.training:
                part.state.gradient.advance(history)
            gradients += weight, None if bias is None else narrow(bias, part.bias.dtype)  # type: ignore[union-attr]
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
    return reshape(x, [math.prod(shape[:-1]), shape[-1]])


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
    first, last = parts[0], parts[-1]
    dtype, shape, site = check_float("x", x), list(x.shape), first.site
    check_sizes(shape, first.shape, ("x", name))
    if site.group is not None:
        site.layout.output_rows(shape, site.ranks)
    given, weight = x, first.weight[1][0] if isinstance(first.weight, tuple) else first.weight
    if not on_one_device(x, weight):
        x = follow_weight(x, weight, name)
    cast = linear_dtypes(last.bias, last.site.layout.forward.startswith("matmul_"))
    parameters: list[Any] = [x]
    for part in parts:
        parameters += part.weight, part.bias
    wanted = tuple([isinstance(t, Tensor) and not t.stop_gradient for t in parameters] if has_grad() else ())
    ops, dtype = ops_for(x), cast[0] if cast else dtype
    mlp = (last.site.plan(ops, dtype), activation, checkpoint_lvl, save_fp8) if activation else ()
    block = block_for(site.plan(ops, dtype), len(parts), wanted, mlp)
    residual = return_residual and block.needs[0].input
    outputs = run_step(BlockStep(block, parts, shape, residual), parameters, True in wanted)
    if cast and cast[1] != dtype:
        count = len(outputs) - residual
        outputs = [*(y.astype(cast[1]) for y in outputs[:count]), *outputs[count:]]
    return (*outputs, given) if return_residual and not residual else outputs


@lru_cache(maxsize=passes.MAX_PROGRAMS)
def block_for(
    plan: Plan,
    count: int,
    wanted: tuple[bool, ...],
    mlp: tuple[Any, ...],
    packed_input: passes.Records | None = None,
) -> passes.Block:
    """`wanted` has the input's gradient, then each weight's and bias's. Under `no_grad` it is empty."""
    needs = [Needs(wanted[0], *wanted[2 * i + 1 : 2 * i + 3]) if wanted else NOTHING for i in range(count)]
    if mlp:
        needs[-1] = needs[-1]._replace(input=any(map(any, needs[:-1])))
    return passes.block(plan, tuple(needs), *mlp, packed_input=packed_input)


class _Move(Step):
    """As in Paddle's own layers, the gradient stays on the device."""

    def forward(self, x: Tensor, place: Any) -> tuple[list[Tensor], None]:
        return [copy_to_place(x, place)], None

    def backward(self, _: None, grad: Tensor) -> list[Tensor]:
        return [grad]


def follow_weight(x: Tensor, weight: Tensor, name: str) -> Tensor:
    if not (x.place.is_cpu_place() or x.place.is_cuda_pinned_place()):
        raise ValueError(f"x is on {x.place} and {name} on {weight.place}. Move one to the other's device.")
    return apply_step(_Move(), x, weight.place)[0]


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
    site = Site.of(recipe, layout, group, comm.resolve_backend(backend), Settings.from_env())
    return apply_block([Part(site, weight, list(weight.shape), bias, ScalingState(recipe))], x)[0]
