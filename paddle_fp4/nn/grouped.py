"""The layers of a mixture's experts: all of them in one call."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.comm.backends import resolve_group
from paddle_fp4.config.errors import check_choice, check_switch
from paddle_fp4.core import mlp as steps
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.tensor import Matrix
from paddle_fp4.nn.fused_steps import activate, report_unfused
from paddle_fp4.nn.grouped_function import apply_grouped, check_rows
from paddle_fp4.nn.layers import check_features
from paddle_fp4.nn.spread import SpreadLinears, share_generator
from paddle_fp4.paddle_api.layers import reads_input, run_pre_hooks
from paddle_fp4.paddle_api.spread import Spread


class GroupedLinear(SpreadLinears):
    """A linear for each expert, with no bias. `x` is [tokens, in_features], with its rows sorted by expert.

    With an `expert_group`, each of its ranks holds an equal share of the experts. `replica_group` has the
    ranks that hold the same ones as this.
    """

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        recipe: Recipe | str | None = None,
        *,
        weight_attr: Any = None,
        expert_group: Any = None,
        replica_group: Any = None,
    ) -> None:
        check_features(num_experts=num_experts, in_features=in_features, out_features=out_features)
        group, replicas = (given and resolve_group(given) for given in (expert_group, replica_group))
        ranks = 1 if group is None else group.nranks
        if num_experts % ranks:
            raise ValueError(f"num_experts={num_experts} does not divide among {ranks} ranks.")
        super().__init__()
        if group is not None or replicas is not None:
            self.spread = Spread.over(group, replicas)
        # Paddle would take a stack for a convolution's filters, and start it too small.
        start = paddle.nn.initializer.XavierUniform(in_features, out_features)
        shape, dtype = [num_experts // ranks, in_features, out_features], paddle.get_default_dtype()
        with share_generator(group):
            self.weight = self.create_parameter(shape, weight_attr, dtype, default_initializer=start)
        if replicas is not None:
            with paddle.no_grad():
                paddle.distributed.broadcast(self.weight, replicas.ranks[0], replicas)
        self.configure(recipe)

    def forward(self, x: Matrix, tokens_per_expert: Any) -> Tensor:  # type: ignore[override]
        return apply_grouped(self.parts(), x, tokens_per_expert)


class GroupedMLP(paddle.nn.Layer):
    """An `MLP` for each expert, with no biases. It is called and spread over ranks as `GroupedLinear` is."""

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        activation: str = "gelu",
        checkpoint_lvl: int = 0,
        recipe: Recipe | str | None = None,
        *,
        save_fp8: bool = False,
        expert_group: Any = None,
        replica_group: Any = None,
    ) -> None:
        out_features = in_features if out_features is None else out_features
        check_features(hidden_features=hidden_features)
        check_choice("activation", activation, steps.ACTIVATIONS)
        steps.check_level(checkpoint_lvl, "checkpoint_lvl")
        check_switch("save_fp8", save_fp8)
        super().__init__()
        self.activation, self.checkpoint_lvl, self.save_fp8 = activation, checkpoint_lvl, save_fp8
        width = hidden_features * (2 if activation == "swiglu" else 1)
        shared = {"recipe": resolve(recipe), "expert_group": expert_group, "replica_group": replica_group}
        self.fc1 = GroupedLinear(num_experts, in_features, width, **shared)
        self.fc2 = GroupedLinear(num_experts, hidden_features, out_features, **shared)

    def forward(self, x: Matrix, tokens_per_expert: Any) -> Tensor:
        linears = self.fc1, self.fc2
        if any(map(reads_input, linears)):
            report_unfused("hooks on its linears (sharding stage 3's, say) need the values between them")
            counts = check_rows(x, tokens_per_expert, self.fc1.parts()[0].shape)
            return self.fc2(activate(self.activation, [self.fc1(x, counts)]), counts)
        for layer in linears:
            run_pre_hooks(layer, x)
        parts = [part for layer in linears for part in layer.parts()]
        level = self.checkpoint_lvl if self.training else steps.KEEP_NOTHING
        return apply_grouped(parts, x, tokens_per_expert, self.activation, level, self.save_fp8)

    def extra_repr(self) -> str:
        return f"activation={self.activation}, checkpoint_lvl={self.checkpoint_lvl}"
