"""The fused MLP."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_fp4.config import parsers
from paddle_fp4.config.errors import check_choice, check_switch
from paddle_fp4.core import mlp as steps
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.tensor import Matrix
from paddle_fp4.nn import layers
from paddle_fp4.nn.fused_steps import run_mlp
from paddle_fp4.ops.checks import refuse_static_graph
from paddle_fp4.paddle_api.checkpoints import mark_swiglu_entries, register_swiglu
from paddle_fp4.paddle_api.layers import sublayers_of


class FusedMlp(Layer):
    """The base of `MLP` and `GroupedMLP`, which add the linears `fc1` and `fc2`."""

    save_fp8 = False  # pickles of earlier releases lack it

    def __init__(self, activation: str, checkpoint_lvl: int, save_fp8: bool) -> None:
        check_choice("activation", activation, steps.ACTIVATIONS)
        steps.check_level(checkpoint_lvl, "checkpoint_lvl")
        check_switch("save_fp8", save_fp8)
        super().__init__()
        self.activation = activation
        self.checkpoint_lvl = checkpoint_lvl
        self.save_fp8 = save_fp8

    def _fc1_features(self, hidden_features: int) -> int:
        return 2 * hidden_features if self.activation == "swiglu" else hidden_features

    def _run(self, x: Matrix, *tokens_per_expert: Any, return_residual: bool = False) -> Sequence[Tensor]:
        if not paddle.in_dynamic_mode():  # at once, before Paddle fails to convert the code below
            refuse_static_graph()
        sublayers = sublayers_of(self)
        return run_mlp(
            {"fc1": sublayers["fc1"], "fc2": sublayers["fc2"]},
            x,
            *tokens_per_expert,
            activation=self.activation,
            checkpoint_lvl=self.checkpoint_lvl,
            save_fp8=self.save_fp8,
            return_residual=return_residual,
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation}, checkpoint_lvl={self.checkpoint_lvl}"


class MLP(FusedMlp):
    """`fc2(activation(fc1(x)))`, with the activation computed inside the neighbouring kernels.

    Args:
        in_features: The input's last size.
        hidden_features: The activation's last size.
        out_features: The output's last size. None means `in_features`.
        activation: "gelu" (the tanh form) or "swiglu". For SwiGLU, `fc1` has twice `hidden_features`
            outputs: each rank holds its gate columns, then its up columns.
        bias1: Whether `fc1` has a bias.
        bias2: Whether `fc2` has a bias.
        checkpoint_lvl: 1 recomputes the activation in backward, and 2 the first GEMM too.
        return_residual: Return `(y, x)`. That `x`'s gradient is added inside a GEMM.
        mp_group: The tensor-parallel group that splits `hidden_features`.
        sequence_parallel: Each rank holds its own tokens of the input and the output. It uses `mp_group`, or
            else fleet's group.
        recipe: A `Recipe`, or its text. None takes it from the environment, whose default is "fp4".
        backend: The communication backend. None takes it from the environment, whose default is "auto".
        wire: The bits in which sums and gradients travel: 8, 16 or "auto". None takes it likewise.
        save_fp8: Save `fc1`'s output for backward in FP8, which halves it and rounds the gradients.

    Example:
        >>> mlp = fp4.MLP(64, 128, activation="swiglu", checkpoint_lvl=1)
        >>> list(mlp(paddle.randn([2, 8, 64])).shape)
        [2, 8, 64]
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
        wire: int | str | None = None,
        save_fp8: bool = False,
    ) -> None:
        out_features = in_features if out_features is None else out_features
        layers.check_features(
            in_features=in_features, hidden_features=hidden_features, out_features=out_features
        )
        super().__init__(activation, checkpoint_lvl, save_fp8)
        if wire is not None:
            parsers.wire("wire", wire)
        self.return_residual = return_residual
        recipe, width = resolve(recipe), self._fc1_features(hidden_features)
        if mp_group is None and not sequence_parallel:
            self.fc1 = layers.Linear(in_features, width, bias_attr=None if bias1 else False, recipe=recipe)
            self.fc2 = layers.Linear(
                hidden_features, out_features, bias_attr=None if bias2 else False, recipe=recipe
            )
        else:
            column = layers.ColumnSequenceParallelLinear if sequence_parallel else layers.ColumnParallelLinear
            row = layers.RowSequenceParallelLinear if sequence_parallel else layers.RowParallelLinear
            shared = {"mp_group": mp_group, "recipe": recipe, "backend": backend, "wire": wire}
            self.fc1 = column(in_features, width, has_bias=bias1, gather_output=False, **shared)
            self.fc2 = row(hidden_features, out_features, has_bias=bias2, input_is_parallel=True, **shared)
        if activation == "swiglu":
            register_swiglu(self)

    def forward(self, x: Tensor) -> Any:
        outputs = self._run(x, return_residual=self.return_residual)
        return tuple(outputs) if self.return_residual else outputs[0]

    def sharded_state_dict(self, structured_name_prefix: str = "") -> Any:
        state = super().sharded_state_dict(structured_name_prefix)
        if self.activation == "swiglu":
            mark_swiglu_entries(state, f"{structured_name_prefix}fc1.")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.activation == "swiglu":
            register_swiglu(self)
        # An earlier release could pickle it right after a load, with that many ranks' shards side by side.
        if ranks := self.__dict__.pop("_loaded_degree", None):
            for parameter in self.fc1.parameters():
                columns = parameter.numpy().reshape(*parameter.shape[:-1], ranks, 2, -1)
                parameter.set_value(columns.swapaxes(-3, -2).reshape(parameter.shape))
