"""What the five linear layers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from paddle_fp4 import comm
from paddle_fp4.core.linear import PLAIN, Layout
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.settings import Settings
from paddle_fp4.core.tensor import Matrix
from paddle_fp4.nn.function import Part, apply_block
from paddle_fp4.nn.site import ScalingState, Site
from paddle_fp4.ops.state import DelayedScaler
from paddle_fp4.paddle_api.fleet import fleet_asks_for, fleet_group
from paddle_fp4.paddle_api.layers import LeafWithHolders, sublayers_of


class QuantizedLinear(LeafWithHolders):
    """The base of this package's linear layers, and of every layer that `convert` has changed."""

    holder_names = ("fp4_state", "packed_weight")
    weight_names: tuple[str, ...] = ("weight",)  # stacked experts may have two
    layout: Layout = PLAIN
    recipe: Recipe
    returns_bias = False  # whether `forward` returns the product and `bias_to_add()`, and does no more
    weight: Any
    is_overridden = False  # whether one of `convert`'s overrides chose the recipe
    _configured: Recipe | None = None  # differs from `recipe` once that has been assigned to
    fp4_state: Any = None  # what `new_state` gave
    packed_weight: Any = None  # a PackedWeight, once the layer is frozen
    # While a fused parent runs: what answers this layer's call.
    _answer: Callable[..., Any] | None = None

    @classmethod
    def why_not(cls, layer: Any) -> str:
        """Say why `convert` must leave a stock layer alone instead of giving it this class, if it must."""
        return ""

    @classmethod
    def check_convertible(cls, name: str, layer: Any) -> None:
        """Raise if this layer shows that the whole model must not be converted."""

    def configure(
        self, recipe: Recipe | str | None, backend: str | None = None, settings: Settings | None = None
    ) -> None:
        """Take a recipe, and the settings for communication. With none given, read the flags."""
        recipe, settings = resolve(recipe), settings or Settings.from_env()
        self.backend = comm.resolve_backend(backend, settings)
        group = getattr(self, "model_parallel_group", None)
        self.site = Site.of(recipe, self.layout, group, self.backend, settings)
        self._fused_add = fleet_asks_for("mp_fused_linear_param_grad_add")
        self.switch(recipe)

    def switch(self, recipe: Recipe) -> None:
        """Change the recipe alone, and start its state. A layer that keeps its recipe keeps its state."""
        before, self.recipe, self.site = self._configured, recipe, self.site.under(recipe)
        self._configured, replicas = recipe, fleet_group()
        if before == recipe:
            return
        is_replica = self.site.group is None and replicas is not None and replicas.nranks > 1
        self.hold("fp4_state", self.new_state(self.full_name() if is_replica else None))

    def new_state(self, replica_name: str | None) -> Layer | None:
        state = ScalingState(self.recipe, replica_name)
        return state if state.sublayers() else None

    def scale_inputs_by_current_amax(self) -> None:
        """Pass over any input's amax history until the recipe changes. It stays in the state, unused."""
        for state in () if self.fp4_state is None else self.fp4_state.sublayers(include_self=True):
            if isinstance(state, ScalingState) and isinstance(state.input, DelayedScaler):
                state.__dict__["input"] = None  # hides the sublayer

    def keep_packed(self, packed: dict[str, Layer]) -> None:
        """Take a PackedWeight in place of each weight."""
        self.hold("packed_weight", packed["weight"])
        self.weight = None

    @property
    def masters(self) -> list[Tensor | None]:
        """The weights, each None once the layer is frozen."""
        return [getattr(self, name) for name in self.weight_names]

    def parts(self) -> list[Part]:
        """One for each weight."""
        return [self.part()]

    @property
    def matrix(self) -> Matrix:
        """The weight, or its packed form once the layer is frozen."""
        return self.as_multiplied(self.weight) if self.packed_weight is None else self.packed_weight.tensor()

    def as_multiplied(self, weight: Tensor) -> Tensor:
        """Return one of the layer's weights as [in, out]."""
        return weight

    def part(self) -> Part:
        if self.recipe is not self._configured:
            self.switch(resolve(self.recipe))
        packed = self.packed_weight
        weight: Any = self.as_multiplied(self.weight) if packed is None else packed.bundle()
        shape = weight.shape if packed is None else packed.shape
        return Part(self.site, weight, shape, self.bias, self.fp4_state, self.training, self._fused_add)

    def project(self, x: Tensor) -> Tensor:
        """The layer's product, bias and communication."""
        return apply_block([self.part()], x)[0]

    def forward(self, x: Tensor) -> Any:
        return self.project(x)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if self._answer is None:
            return super().__call__(*inputs, **named)
        return self._answer(self, *inputs, **named)

    def extra_repr(self) -> str:
        return f"weight={list(self.matrix.shape)}, recipe={self.recipe.name}"

    def sharded_state_dict(self, structured_name_prefix: str = "") -> Any:
        # Under a Trainer the packed weight is left out of the state, and a LoRA adapter is saved this way.
        if self.site.group is not None and "packed_weight.header" in self.state_dict():
            raise ValueError(
                "A frozen tensor-parallel layer has no sharded state dict: each rank packs its own shard. "
                "Save each rank's state_dict(), or save before freeze."
            )
        return super().sharded_state_dict(structured_name_prefix)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "site" not in state:  # pickled by the first release, in which the holders were sublayers
            for name in self.holder_names:
                self.hold(name, sublayers_of(self).pop(name, None))
            self._configured = self.recipe
            self.configure(self.recipe, self.backend)
