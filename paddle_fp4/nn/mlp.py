"""The fused MLP."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from paddle_fp4.core import mlp as steps
from paddle_fp4.core.formats import check_choice, check_switch
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.nn import layers
from paddle_fp4.nn.fused_steps import run_mlp
from paddle_fp4.ops.checks import check_float
from paddle_fp4.paddle_api.stateful_layers import SettlingLayer


class MLP(SettlingLayer):
    """`fc2(activation(fc1(x)))`, with the activation computed inside the neighbouring kernels.

    `activation` is "gelu" (the tanh form) or "swiglu". For SwiGLU `fc1` has twice `hidden_features` outputs,
    and each rank's share is its gate followed by its up projection. `checkpoint_lvl` 1 recomputes the
    activation in backward, and 2 the first GEMM too. With `save_fp8`, the output of `fc1` is saved in FP8.
    """

    _loaded_degree: int | None = None  # of a sharded checkpoint whose columns are not in order yet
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
            return
        column = layers.ColumnSequenceParallelLinear if sequence_parallel else layers.ColumnParallelLinear
        row = layers.RowSequenceParallelLinear if sequence_parallel else layers.RowParallelLinear
        shared = {"mp_group": mp_group, "recipe": recipe, "backend": backend}
        self.fc1 = column(in_features, width, has_bias=bias1, gather_output=False, **shared)
        self.fc2 = row(hidden_features, out_features, has_bias=bias2, input_is_parallel=True, **shared)

    def forward(self, x: Tensor) -> Any:
        check_float("x", x)
        self.settle()
        linears = {"fc1": self.fc1, "fc2": self.fc2}
        outputs = run_mlp(
            linears, x, self.activation, self.checkpoint_lvl, self.return_residual, self.save_fp8
        )
        return tuple(outputs) if self.return_residual else outputs[0]

    def sharded_state_dict(self, structured_name_prefix: str = "") -> Any:
        # Paddle's first 3.x releases have no sharded state dicts.
        from paddle_fp4.paddle_api.sharded_load import NotingEntry

        self.settle()
        state, key = super().sharded_state_dict(structured_name_prefix), f"{structured_name_prefix}fc1.weight"
        if self.activation == "swiglu" and key in state:
            state[key] = NotingEntry(state[key], self)
        return state

    def settle(self) -> None:
        """Finish a load under another tensor-parallel degree; see `gate_layout`."""
        if (degree := self._loaded_degree) is not None:
            from paddle_fp4.nn.gate_layout import reorder

            reorder(self.fc1, degree)
            self._loaded_degree = None

    def extra_repr(self) -> str:
        return f"activation={self.activation}, checkpoint_lvl={self.checkpoint_lvl}"
