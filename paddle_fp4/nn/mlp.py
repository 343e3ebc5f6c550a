"""The fused MLP."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.core import mlp as steps
from paddle_fp4.core.formats import check_choice
from paddle_fp4.core.linear import Needs
from paddle_fp4.core.meter import meter
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.tensor import Matrix, as_matrix
from paddle_fp4.nn import layers
from paddle_fp4.ops.autograd import Step, apply_step, needs_gradient, parameter_gradients, passed_through
from paddle_fp4.ops.checks import check_float, check_matrices


class _MlpStep(Step):
    def __init__(self, mlp: MLP, x: Tensor, parameters: tuple[Any, ...], residual: bool) -> None:
        first, second = self.sites = mlp.fc1.site, mlp.fc2.site
        self.input_shape, self.output_shape = list(x.shape), [*x.shape[:-1], parameters[2].shape[1]]
        first.output_shape(x.shape, 1)
        self.bias_dtypes = [None if bias is None else bias.dtype for bias in parameters[1::2]]
        wanted = [needs_gradient(tensor) for tensor in (x, *parameters)]
        self.needs = Needs(*wanted[:3]), Needs(any(wanted[:3]), *wanted[3:])
        self.plan = steps.MlpPlan(first.plan(x), second.plan(x), mlp.activation, mlp.checkpoint_lvl)
        self.training, self.residual = mlp.training, residual

    def forward(
        self, x: Tensor, weight1: Matrix, bias1: Tensor | None, weight2: Matrix, bias2: Tensor | None
    ) -> tuple[tuple[Tensor, ...], Any]:
        arguments = as_matrix(x), (weight1, weight2), (bias1, bias2)
        nothing = Needs(False, False, False)
        with self.sites[0].input_history() as first, self.sites[1].input_history() as second:
            before = (first and replace(first), second and replace(second))
            needs = self.needs if self.training else (nothing, nothing)
            y, saved = steps.forward(self.plan, *arguments, needs, (first, second))
        meter.count_saved(self.plan.first.ops, saved.first.input, saved.hidden, saved.second.input)
        y = y.reshape(self.output_shape)
        # In eval mode only the caller's own tensors are held, and a backward starts again from them.
        return ((y, passed_through(x)) if self.residual else (y,)), saved if self.training else (
            arguments,
            before,
        )

    def backward(self, saved: Any, grad: Tensor, residual: Tensor | None = None) -> list[Tensor | None]:
        if not self.training:
            (x, weights, biases), histories = saved
            _, saved = steps.forward(self.plan, x, weights, biases, self.needs, histories)
        addend = None if residual is None else as_matrix(residual)
        with self.sites[0].gradient_state() as one, self.sites[1].gradient_state() as two:
            histories, noises = (one[0], two[0]), (one[1], two[1])
            first, second = steps.backward(
                self.plan, saved, as_matrix(grad), self.needs, histories, noises, addend
            )
        return [
            None if first.input is None else first.input.reshape(self.input_shape),
            *parameter_gradients(first, self.bias_dtypes[0]),
            *parameter_gradients(second, self.bias_dtypes[1]),
        ]


class MLP(paddle.nn.Layer):
    """`fc2(activation(fc1(x)))`, with the activation computed inside the neighbouring kernels.

    `activation` is "gelu" (the tanh form) or "swiglu". For SwiGLU `fc1` has twice `hidden_features` outputs,
    and each rank's share is its gate followed by its up projection. `checkpoint_lvl` 1 recomputes the
    activation in backward, and 2 the first GEMM too.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        activation: str = "gelu",
        bias1: bool = True,
        bias2: bool = True,
        checkpoint_lvl: int = 0,
        return_residual: bool = False,
        mp_group: Any = None,
        sequence_parallel: bool = False,
        recipe: Recipe | str | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        out_features = in_features if out_features is None else out_features
        layers.check_features(
            in_features=in_features, hidden_features=hidden_features, out_features=out_features
        )
        check_choice("activation", activation, steps.ACTIVATIONS)
        if checkpoint_lvl not in (0, 1, 2):
            raise ValueError(f"checkpoint_lvl={checkpoint_lvl!r} is not known. It may be: 0, 1, 2.")
        super().__init__()
        self.activation, self.checkpoint_lvl, self.return_residual = (
            activation,
            checkpoint_lvl,
            return_residual,
        )
        recipe, width = resolve(recipe), hidden_features * (2 if activation == "swiglu" else 1)
        if mp_group is None and not sequence_parallel:
            self.fc1 = layers.Linear(in_features, width, bias_attr=None if bias1 else False, recipe=recipe)
            self.fc2 = layers.Linear(
                hidden_features, out_features, bias_attr=None if bias2 else False, recipe=recipe
            )
            return
        column = layers.ColumnSequenceParallelLinear if sequence_parallel else layers.ColumnParallelLinear
        row = layers.RowSequenceParallelLinear if sequence_parallel else layers.RowParallelLinear
        shared = {"mp_group": mp_group, "recipe": recipe, "backend": backend}
        self.fc1 = column(in_features, width, has_bias=bias1, gather_output=False, **shared)
        self.fc2 = row(hidden_features, out_features, has_bias=bias2, input_is_parallel=True, **shared)

    def forward(self, x: Tensor) -> Any:
        parameters = self.fc1.matrix, self.fc1.bias, self.fc2.matrix, self.fc2.bias
        check_float("x", x)
        check_matrices(x, parameters[0], parameters[1], names=("x", "fc1.weight"))
        fused = self.return_residual and needs_gradient(x)
        y, *residual = apply_step(_MlpStep(self, x, parameters, fused), x, *parameters)
        return (y, residual[0] if fused else x) if self.return_residual else y

    def extra_repr(self) -> str:
        return f"activation={self.activation}, checkpoint_lvl={self.checkpoint_lvl}"
