"""A differentiable linear, under any recipe and layout."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from paddle_fp4 import comm
from paddle_fp4.core import flags
from paddle_fp4.core import linear as steps
from paddle_fp4.core.linear import PLAIN, Layout, Needs
from paddle_fp4.core.meter import meter
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.source import Source
from paddle_fp4.core.tensor import Matrix, as_matrix
from paddle_fp4.nn.site import ScalingState, Site
from paddle_fp4.ops.autograd import Step, apply_step, needs_gradient, parameter_gradients, passed_through
from paddle_fp4.ops.checks import check_float, check_matrices


class _LinearStep(Step):
    def __init__(self, site: Site, x: Tensor, weight: Matrix, bias: Tensor | None, residual: bool) -> None:
        self.site, self.residual, self.bias_dtype = site, residual, None if bias is None else bias.dtype
        self.input_shape, self.output_shape = list(x.shape), site.output_shape(x.shape, weight.shape[1])
        self.needs = Needs(*map(needs_gradient, (x, weight, bias)))
        self.plan = site.plan(x)

    def forward(
        self, x: Tensor, weight: Matrix, bias: Tensor | None
    ) -> tuple[tuple[Tensor, ...], steps.Saved]:
        with self.site.input_history() as history:
            y, saved = steps.forward(self.plan, Source(as_matrix(x)), weight, bias, self.needs, history)
        meter.count_saved(self.plan.ops, saved.input)
        y = y.reshape(self.output_shape)
        return ((y, passed_through(x)) if self.residual else (y,)), saved

    def backward(
        self, saved: steps.Saved, grad: Tensor, residual: Tensor | None = None
    ) -> list[Tensor | None]:
        addend = None if residual is None else as_matrix(residual)
        with self.site.gradient_state() as (history, noise):
            grads = steps.backward(
                self.plan, saved, Source(as_matrix(grad)), self.needs, history, noise, addend
            )
        grad_input = None if grads.input is None else grads.input.reshape(self.input_shape)
        return [grad_input, *parameter_gradients(grads, self.bias_dtype)]


def apply_linear(
    site: Site, x: Tensor, weight: Matrix, bias: Tensor | None, return_residual: bool = False
) -> Any:
    check_float("x", x)
    check_matrices(x, weight, bias, names=("x", "weight"))
    fused = return_residual and needs_gradient(x)
    y, *residual = apply_step(_LinearStep(site, x, weight, bias, fused), x, weight, bias)
    return (y, residual[0] if fused else x) if return_residual else y


def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    recipe: Recipe | str | None = None,
    layout: Layout = PLAIN,
    group: Any = None,
    backend: str | None = None,
) -> Tensor:
    """For callers with no layer. With nowhere to keep a history, FP8 scales come from the current amax."""
    recipe, group = resolve(recipe), None if layout == PLAIN else comm.backends.resolve_group(group)
    regather = bool(flags.read("FLAGS_NPU_MC2_Recompute"))
    site = Site(recipe, PLAIN if group is None else layout, group, backend, regather, ScalingState(recipe))
    return apply_linear(site, x, weight, bias)
