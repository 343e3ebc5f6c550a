"""The fused MLP."""

from __future__ import annotations

from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from paddle_fp4.config.errors import check_choice, check_switch
from paddle_fp4.core import mlp as steps
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.nn import layers
from paddle_fp4.nn.fused_steps import run_mlp
from paddle_fp4.ops.checks import check_float
from paddle_fp4.paddle_api.checkpoints import mark_swiglu_entries, register_swiglu


class MLP(Layer):
    """`fc2(activation(fc1(x)))`, with the activation computed inside the neighbouring kernels.

    `activation` is "gelu" (the tanh form) or "swiglu". For SwiGLU `fc1` has twice `hidden_features` outputs,
    and each rank's share is its gate followed by its up projection. `checkpoint_lvl` 1 recomputes the
    activation in backward, and 2 the first GEMM too. With `save_fp8`, the output of `fc1` is saved in FP8.
    """

    save_fp8 = False  # for one that an earlier release pickled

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
        save_fp8: bool = False,
    ) -> None:
        out_features = in_features if out_features is None else out_features
        layers.check_features(
            in_features=in_features, hidden_features=hidden_features, out_features=out_features
        )
        check_choice("activation", activation, steps.ACTIVATIONS)
        steps.check_level(checkpoint_lvl, "checkpoint_lvl")
        check_switch("save_fp8", save_fp8)
        super().__init__()
        self.activation, self.checkpoint_lvl = activation, checkpoint_lvl
        self.return_residual, self.save_fp8 = return_residual, save_fp8
        recipe, width = resolve(recipe), hidden_features * (2 if activation == "swiglu" else 1)
        if mp_group is None and not sequence_parallel:
            self.fc1 = layers.Linear(in_features, width, bias_attr=None if bias1 else False, recipe=recipe)
            self.fc2 = layers.Linear(
                hidden_features, out_features, bias_attr=None if bias2 else False, recipe=recipe
            )
        else:
            column = layers.ColumnSequenceParallelLinear if sequence_parallel else layers.ColumnParallelLinear
            row = layers.RowSequenceParallelLinear if sequence_parallel else layers.RowParallelLinear
            shared = {"mp_group": mp_group, "recipe": recipe, "backend": backend}
            self.fc1 = column(in_features, width, has_bias=bias1, gather_output=False, **shared)
            self.fc2 = row(hidden_features, out_features, has_bias=bias2, input_is_parallel=True, **shared)
        if activation == "swiglu":
            register_swiglu(self)

    def forward(self, x: Tensor) -> Any:
        check_float("x", x)
        linears = {"fc1": self.fc1, "fc2": self.fc2}
        outputs = run_mlp(
            linears, x, self.activation, self.checkpoint_lvl, self.return_residual, self.save_fp8
        )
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
        # An earlier release pickled it straight after a load, with that many ranks' shards side by side.
        if ranks := self.__dict__.pop("_loaded_degree", None):
            for parameter in self.fc1.parameters():
                columns = parameter.numpy().reshape(*parameter.shape[:-1], ranks, 2, -1)
                parameter.set_value(columns.swapaxes(-3, -2).reshape(parameter.shape))

    def extra_repr(self) -> str:
        return f"activation={self.activation}, checkpoint_lvl={self.checkpoint_lvl}"
