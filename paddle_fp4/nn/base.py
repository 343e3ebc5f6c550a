"""What the five linear layers share."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4 import comm
from paddle_fp4.core import flags
from paddle_fp4.core.linear import PLAIN, Layout
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.tensor import Matrix
from paddle_fp4.nn.function import apply_linear
from paddle_fp4.nn.site import ScalingState, Site


class QuantizedLinear(paddle.nn.Layer):
    """The base of this package's linear layers, and of every layer that `convert` has changed."""

    layout: Layout = PLAIN
    recipe: Recipe

    def configure(self, recipe: Recipe | str | None, backend: str | None = None) -> None:
        """Read the flags and start the recipe's state. A layer that keeps its recipe keeps its state."""
        recipe = resolve(recipe)
        self.backend = comm.resolve_backend(backend)
        self.regather = bool(flags.read("FLAGS_NPU_MC2_Recompute"))
        if getattr(self, "recipe", None) == recipe:
            return
        self.recipe = recipe
        self._sub_layers.pop("fp4_state", None)
        state = ScalingState(recipe)
        if state.sublayers():
            state.train() if self.training else state.eval()
            self.add_sublayer("fp4_state", state)

    @property
    def site(self) -> Site:
        group = getattr(self, "model_parallel_group", None) if self.layout != PLAIN else None
        layout = self.layout if group is not None and group.nranks > 1 else PLAIN
        return Site(
            self.recipe, layout, group, self.backend, self.regather, self._sub_layers.get("fp4_state")
        )

    @property
    def matrix(self) -> Matrix:
        """The weight, or its packed form once the layer is frozen."""
        packed = self._sub_layers.get("packed_weight")
        return self.weight if packed is None else packed.tensor()

    def project(self, x: Tensor) -> Tensor:
        """The layer's product, bias and communication."""
        return apply_linear(self.site, x, self.matrix, self.bias)

    def forward(self, x: Tensor) -> Any:
        return self.project(x)

    def extra_repr(self) -> str:
        return f"weight={list(self.matrix.shape)}, recipe={self.recipe.name}"
