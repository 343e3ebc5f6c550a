"""What the layers share whose weights are stacks, [experts, in, out]."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor
from paddle.nn import Layer, LayerDict

from paddle_fp4.core import mlp
from paddle_fp4.core.recipe import resolve
from paddle_fp4.core.tensor import Matrix
from paddle_fp4.nn.base import QuantizedLinear
from paddle_fp4.nn.function import Part
from paddle_fp4.nn.grouped_function import apply_grouped
from paddle_fp4.nn.site import ScalingState
from paddle_fp4.ops.portable.experts import of_expert
from paddle_fp4.paddle_api.checkpoints import fix_flat_slice_loading
from paddle_fp4.paddle_api.recompute import pass_packed_arguments


class StackedLinears(QuantizedLinear):
    """`fp4_state` and `packed_weight` have an entry for each of `weight_names`."""

    def configure(self, *args: Any, **kwargs: Any) -> None:
        pass_packed_arguments()
        super().configure(*args, **kwargs)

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

    def parts(self) -> list[Part]:
        if self.recipe is not self._configured:
            self.switch(resolve(self.recipe))
        return [
            Part(
                self.site,
                getattr(self, name) if self.packed_weight is None else self.packed_weight[name].bundle(),
                self._shape(name),
                None,
                None if self.fp4_state is None else self.fp4_state[name],
                self.training,
                self._fused_add,
            )
            for name in self.weight_names
        ]

    def busiest(self, x: Matrix, tokens_per_expert: Any) -> tuple[Tensor, Matrix]:
        """From `forward`'s arguments: the input and the first weight of the expert with most tokens."""
        counts = [int(count) for count in tokens_per_expert]
        expert, name = counts.index(max(counts)), self.weight_names[0]
        rows = (x.detach() if isinstance(x, Tensor) else x.dequantize())[sum(counts[:expert]) :][
            : counts[expert]
        ]
        if self.packed_weight is None:
            return rows, of_expert(getattr(self, name).detach(), expert)
        return rows, self.packed_weight[name].tensor(expert)

    def extra_repr(self) -> str:
        return ", ".join(
            [*(f"{n}={self._shape(n)}" for n in self.weight_names), f"recipe={self.recipe.name}"]
        )


class StackedMlps(StackedLinears):
    """A library's layer that holds both weights of its experts' MLPs, with gate before up in the first."""

    fusion: tuple[int, bool] | None = None  # the checkpoint level and `save_fp8`, once `convert` fuses it

    def why_unfused(self) -> str:
        raise NotImplementedError

    def run_experts(self, x: Matrix, counts: Any, activate: Callable[[Tensor], Tensor]) -> Tensor:
        """`activate` is the library's own, for where the kernels' SwiGLU can't take its place."""
        first, second = self.parts()
        if self.fusion is None or self.why_unfused():
            return apply_grouped([second], activate(apply_grouped([first], x, counts)), counts)
        level, save_fp8 = self.fusion
        level = level if self.training else mlp.KEEP_NOTHING
        return apply_grouped([first, second], x, counts, "swiglu", level, save_fp8)
