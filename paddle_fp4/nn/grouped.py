"""The experts of a mixture, all run in one call, on one rank or spread over several."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.comm.backends import resolve_group
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.tensor import Matrix
from paddle_fp4.nn.base import settings_from_env
from paddle_fp4.nn.function import LinearParams
from paddle_fp4.nn.layers import check_features
from paddle_fp4.nn.mlp import FusedMlp
from paddle_fp4.nn.stacked import StackedLinears
from paddle_fp4.paddle_api.fleet import fleet_topology, private_generator
from paddle_fp4.paddle_api.layers import buffers_of
from paddle_fp4.paddle_api.spread import Spread, mark_spread, mark_spread_weight
from paddle_fp4.paddle_api.spread_wrappers import wrap_paddle_for_spread_experts

_HEADER = "packed_weight.weight.header"


def _experts_generator(group: Any) -> AbstractContextManager[Any]:
    """Give each rank's experts other initial values. Fleet's generator is the same on data-parallel ranks."""
    if group is None:
        return nullcontext()
    topology = fleet_topology()
    stage = 0 if topology is None else topology.get_stage_id()
    return private_generator(int(paddle.randint(1, 2**30, [1]).item()) + stage * group.nranks + group.rank)


class GroupedLinear(StackedLinears):
    """A linear for each expert, with no bias. The weight is [experts, in_features, out_features].

    Call it with `x` and `tokens_per_expert`. `x` is [tokens, in_features], with its rows sorted by expert,
    and may be a `QuantizedTensor`. `tokens_per_expert` is a list or a tensor, for this rank's experts.

    Args:
        num_experts: The number of experts, over all ranks of `expert_group`.
        in_features: The input's last size.
        out_features: The output's last size.
        recipe: A `Recipe`, or its text. None takes it from the environment, whose default is "fp4".
        weight_attr: As for `paddle.nn.Linear`.
        expert_group: A group whose ranks each hold an equal share of the experts.
        replica_group: The group of the ranks that hold the same experts as this one.

    Example:
        >>> experts = fp4.GroupedLinear(3, 64, 32)
        >>> list(experts(paddle.randn([10, 64]), [4, 0, 6]).shape)
        [10, 32]
    """

    spread: Spread | None = None  # if it is set, the weight and the buffers have only this rank's experts
    _sharded_header: Any = None  # what a distributed checkpoint loads a frozen layer's header into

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
        group = expert_group and resolve_group(expert_group)
        replicas = replica_group and resolve_group(replica_group)
        ranks = 1 if group is None else group.nranks
        if num_experts % ranks:
            raise ValueError(f"num_experts={num_experts} does not divide among {ranks} ranks.")
        super().__init__()
        if group is not None or replicas is not None:
            self.spread = Spread.over(group, replicas)
        # Paddle would take a stack for a convolution's filters, and initialize it too small.
        xavier = paddle.nn.initializer.XavierUniform(in_features, out_features)
        shape, dtype = [num_experts // ranks, in_features, out_features], paddle.get_default_dtype()
        with _experts_generator(group):
            self.weight = self.create_parameter(shape, weight_attr, dtype, default_initializer=xavier)
        if replicas is not None:
            with paddle.no_grad():
                paddle.distributed.broadcast(self.weight, replicas.ranks[0], replicas)
        self.configure(resolve(recipe), settings_from_env())

    # Paddle's wrappers recognize spread experts by marks on their tensors. A new or a copied tensor has none.
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight":
            self._mark()

    def hold(self, name: str, holder: paddle.nn.Layer | None) -> None:
        super().hold(name, holder)
        self._mark()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark()

    def _mark(self) -> None:
        if self.spread is None:
            return
        wrap_paddle_for_spread_experts()
        if self.weight is not None:
            mark_spread_weight(self.weight, self.spread)
        for buffer in buffers_of(self).values():
            mark_spread(buffer, self.spread)

    def sharded_state_dict(self, structured_name_prefix: str = "") -> Any:
        """Each entry is this rank's part of a tensor whose first axis has all the experts."""
        entries = super().sharded_state_dict(structured_name_prefix)
        if self.spread is None:
            return entries
        for key, entry in entries.items():
            if key == structured_name_prefix + _HEADER:
                header = paddle.to_tensor(self._global_header(), "int64", paddle.CPUPlace())
                # Assigning it as an attribute would make it a buffer.
                self.__dict__["_sharded_header"] = entry.local_tensor = header
            else:
                experts, *others = entry.local_shape
                entry.global_shape = (experts * self.spread.degree, *others)
                entry.global_offset = (experts * self.spread.share, *(0 for _ in others))
        return entries

    def _global_header(self) -> list[int]:
        """Return the packed weight's header for all ranks' experts, which any number of ranks can load."""
        assert self.spread is not None
        *kind, experts, rows, columns = buffers_of(self)[_HEADER].tolist()
        return [*kind, experts * self.spread.degree, rows, columns]

    def linear_params(self) -> list[LinearParams]:
        if self._sharded_header is not None and self._sharded_header.tolist() != self._global_header():
            raise ValueError(
                f"The loaded packed experts have the header {self._sharded_header.tolist()}, and this "
                f"layer's is {self._global_header()}. Freeze the model with the recipe that it was saved "
                "under, then load it."
            )
        return super().linear_params()


class GroupedMLP(FusedMlp):
    """An `MLP` for each expert, with no biases. It is called, and spread over ranks, as `GroupedLinear` is.

    Args:
        num_experts: The number of experts, over all ranks of `expert_group`.
        in_features: The input's last size.
        hidden_features: The activation's last size.
        out_features: The output's last size. None means `in_features`.
        activation: "gelu" (the tanh form) or "swiglu", for which `fc1` holds the gate, then the up columns.
        checkpoint_lvl: 1 recomputes the activation in backward, and 2 the first GEMM too.
        recipe: A `Recipe`, or its text. None takes it from the environment, whose default is "fp4".
        save_fp8: Save `fc1`'s output for backward in FP8, which halves it and rounds the gradients.
        expert_group: A group whose ranks each hold an equal share of the experts.
        replica_group: The group of the ranks that hold the same experts as this one.

    Example:
        >>> experts = fp4.GroupedMLP(3, 64, 128, activation="swiglu")
        >>> list(experts(paddle.randn([10, 64]), [4, 0, 6]).shape)
        [10, 64]
    """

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
        super().__init__(activation, checkpoint_lvl, save_fp8)
        width = self._fc1_features(hidden_features)
        shared = {"recipe": resolve(recipe), "expert_group": expert_group, "replica_group": replica_group}
        self.fc1 = GroupedLinear(num_experts, in_features, width, **shared)
        self.fc2 = GroupedLinear(num_experts, hidden_features, out_features, **shared)

    def forward(self, x: Matrix, tokens_per_expert: Any) -> Tensor:
        (y,) = self._run(x, tokens_per_expert)
        return y
