"""The base classes of layers whose weights are stacks of experts, [experts, in, out]."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor
from paddle.nn import Layer, LayerDict

from paddle_fp4.core import mlp
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.settings import Settings
from paddle_fp4.core.tensor import Matrix
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.function import LinearParams, apply_linears, as_mlp
from paddle_fp4.ops.portable.experts import of_expert
from paddle_fp4.ops.state import ScalingState
from paddle_fp4.paddle_api.checkpoints import fix_flat_slice_loading
from paddle_fp4.paddle_api.recompute import pass_packed_arguments


class StackedLinears(QuantizedLinear):
    """`fp4_state` and `packed_weight` have an entry for each of `weight_names`."""

    def configure(self, recipe: Recipe, settings: Settings) -> None:
        pass_packed_arguments()
        super().configure(recipe, settings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pass_packed_arguments()
        super().__setstate__(state)

    def sharded_state_dict(self, structured_name_prefix: str = "") -> Any:
        fix_flat_slice_loading()
        return super().sharded_state_dict(structured_name_prefix)

    def new_state(self, replica_name: str | None) -> Layer | None:
        experts = self._shape(self.weight_names[0])[0]
        states = {
            name: ScalingState(self.recipe, replica_name and f"{replica_name}.{name}").for_experts(experts)
            for name in self.weight_names
        }
        return LayerDict(states) if any(state.sublayers() for state in states.values()) else None

    def keep_packed(self, packed: dict[str, Layer]) -> None:
        self.hold("packed_weight", LayerDict(packed))
        for name in packed:
            setattr(self, name, None)

    def _shape(self, name: str) -> list[int]:
        return list((getattr(self, name) if self.packed_weight is None else self.packed_weight[name]).shape)

    def linear_params(self) -> list[LinearParams]:
        if self.recipe is not self._configured:
            self.switch(resolve(self.recipe))
        packed, states = self.packed_weight, self.fp4_state
        return [
            LinearParams(
                self.fp4_config,
                weight=getattr(self, name) if packed is None else packed[name].flat_tree(),
                shape=self._shape(name),
                state=None if states is None else states[name],
                training=self.training,
                fused_add=self._fused_add,
            )
            for name in self.weight_names
        ]

    def forward(self, x: Matrix, tokens_per_expert: Any) -> Tensor:  # type: ignore[override]
        (y,) = apply_linears(self.linear_params(), x, tokens_per_expert)
        return y

    def busiest(self, x: Matrix, tokens_per_expert: Any) -> tuple[Tensor, Matrix]:
        """Given `forward`'s arguments, return the input and first weight of the expert with most tokens."""
        counts = [int(count) for count in tokens_per_expert]
        expert, name = counts.index(max(counts)), self.weight_names[0]
        start = sum(counts[:expert])
        values = x.detach() if isinstance(x, Tensor) else x.dequantize()
        rows = values[start : start + counts[expert]]
        if self.packed_weight is None:
            return rows, of_expert(getattr(self, name).detach(), expert)
        return rows, self.packed_weight[name].tensor(expert)

    def extra_repr(self) -> str:
        shapes = [f"{name}={self._shape(name)}" for name in self.weight_names]
        return ", ".join([*shapes, f"recipe={self.recipe.name}"])


class StackedMlps(StackedLinears):
    """A library's layer that holds both weights of its experts' MLPs, with gate before up in the first."""

    fusion: tuple[int, bool] | None = None  # the checkpoint level and `save_fp8`, once `convert` fuses it

    def why_unfused(self) -> str:
        raise NotImplementedError

    def run_experts(self, x: Matrix, counts: Any, activate: Callable[[Tensor], Tensor]) -> Tensor:
        """`activate` is the library's activation, which is used where the MLP is not fused."""
        first, last = self.linear_params()
        if self.fusion is None or self.why_unfused():
            (hidden,) = apply_linears([first], x, counts)
            (y,) = apply_linears([last], activate(hidden), counts)
            return y
        checkpoint_lvl, save_fp8 = self.fusion
        if not self.training:
            checkpoint_lvl = mlp.RECOMPUTE_ALL
        (y,) = apply_linears(as_mlp([first, last], "swiglu", checkpoint_lvl, save_fp8), x, counts)
        return y
