"""The base class of the quantized linear layers: their recipe, their state and their forward."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from paddle_fp4 import comm
from paddle_fp4.core.layer import PLAIN, LayerConfig, Layout
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.settings import Settings
from paddle_fp4.core.tensor import Matrix
from paddle_fp4.nn.function import LinearParams, apply_linears
from paddle_fp4.ops.state import DelayedScaler, ScalingState
from paddle_fp4.paddle_api.fleet import fleet_asks_for, fleet_group
from paddle_fp4.paddle_api.layers import LeafWithHolders, sublayers_of


def settings_from_env(backend: str | None = None, wire: int | str | None = None) -> Settings:
    """For a public constructor: the environment's settings, with its own arguments on top."""
    settings = Settings.from_env()
    return replace(
        settings, backend=comm.resolve_backend(backend, settings), wire=comm.resolve_wire(wire, settings)
    )


def layer_config(recipe: Recipe, layout: Layout, group: Any, settings: Settings) -> LayerConfig:
    if layout == PLAIN or group is None or group.nranks == 1:
        return LayerConfig(recipe).shared()
    config = LayerConfig(
        recipe,
        layout,
        group,
        backend=settings.backend or "auto",
        wire=settings.wire or "auto",
        prefer_mc2=settings.prefer_mc2,
        timeout=settings.timeout,
        regather=settings.regather or fleet_asks_for("recompute_allgather"),
    )
    return config.shared()


class QuantizedLinear(LeafWithHolders):
    """The base of this package's linear layers, and of every layer that `convert` has changed."""

    holder_names = ("fp4_state", "packed_weight")
    weight_names: tuple[str, ...] = ("weight",)  # stacked experts may have two
    layout: Layout = PLAIN
    recipe: Recipe
    fp4_config: LayerConfig
    returns_bias = False  # `forward` returns the product and `bias_to_add()`, as in PaddleFleet
    weight: Any
    is_overridden = False  # whether one of `convert`'s overrides chose the recipe
    _configured: Recipe | None = None  # differs from `recipe` after a user has assigned to that
    fp4_state: Any = None  # the result of `new_state`
    packed_weight: Any = None  # a PackedWeight, once the layer is frozen
    # Replaces this layer's call while its parent runs it together with other linears.
    _fused_call: Callable[..., Any] | None = None

    @classmethod
    def why_not(cls, layer: Any) -> str:
        """Return why `convert` can't give a stock layer this class, or "" if it can."""
        return ""

    @classmethod
    def check_convertible(cls, name: str, layer: Any) -> None:
        """Raise if this layer shows that the whole model must not be converted."""

    def configure(self, recipe: Recipe, settings: Settings) -> None:
        """Set the layer's recipe, and how it communicates."""
        group = getattr(self, "model_parallel_group", None)
        self.fp4_config = layer_config(recipe, self.layout, group, settings)
        self._fused_add = fleet_asks_for("mp_fused_linear_param_grad_add")
        self.switch(recipe)

    def switch(self, recipe: Recipe) -> None:
        """Change only the recipe. A new recipe starts with a new state."""
        is_new = recipe != self._configured
        self.recipe = self._configured = recipe
        self.fp4_config = self.fp4_config.replace(recipe=recipe)
        if not is_new:
            return
        replicas = fleet_group()
        is_replica = self.fp4_config.group is None and replicas is not None and replicas.nranks > 1
        self.hold("fp4_state", self.new_state(self.full_name() if is_replica else None))

    def new_state(self, replica_name: str | None) -> Layer | None:
        state = ScalingState(self.recipe, replica_name)
        return state if state.sublayers() else None

    def scale_inputs_by_current_amax(self) -> None:
        """Ignore the input's amax history until the recipe changes. It stays in the state, unused."""
        for state in () if self.fp4_state is None else self.fp4_state.sublayers(include_self=True):
            if isinstance(state, ScalingState) and isinstance(state.input, DelayedScaler):
                state.__dict__["input"] = None  # hides the sublayer

    def keep_packed(self, packed: dict[str, Layer]) -> None:
        """Replace each weight with its PackedWeight."""
        self.hold("packed_weight", packed["weight"])
        self.weight = None

    @property
    def masters(self) -> list[Tensor | None]:
        """The weights, each None once the layer is frozen."""
        return [getattr(self, name) for name in self.weight_names]

    @property
    def matrix(self) -> Matrix:
        """The weight, or its packed form once the layer is frozen."""
        return self.as_multiplied(self.weight) if self.packed_weight is None else self.packed_weight.tensor()

    def as_multiplied(self, weight: Tensor) -> Tensor:
        """Return one of the layer's weights as [in, out]."""
        return weight

    def linear_params(self) -> list[LinearParams]:
        """Return what `apply_linears` needs of each of the layer's weights."""
        if self.recipe is not self._configured:
            self.switch(resolve(self.recipe))
        packed = self.packed_weight
        weight: Any = self.as_multiplied(self.weight) if packed is None else packed.flat_tree()
        shape = weight.shape if packed is None else packed.shape
        state, training = self.fp4_state, self.training
        return [LinearParams(self.fp4_config, weight, shape, self.bias, state, training, self._fused_add)]

    def project(self, x: Tensor) -> Tensor:
        """Return `x @ weight + bias`, with the layer's communication but no hooks or LoRA branch."""
        (y,) = apply_linears(self.linear_params(), x)
        return y

    def forward(self, x: Tensor) -> Any:
        return self.project(x)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if self._fused_call is None:
            return super().__call__(*inputs, **named)
        return self._fused_call(self, *inputs, **named)

    def extra_repr(self) -> str:
        return f"weight={list(self.matrix.shape)}, recipe={self.recipe.name}"

    def sharded_state_dict(self, structured_name_prefix: str = "") -> Any:
        # Under a Trainer the packed weight is left out of the state, and a LoRA adapter is saved this way.
        if self.fp4_config.group is not None and "packed_weight.header" in self.state_dict():
            raise ValueError(
                "A frozen tensor-parallel layer has no sharded state dict: each rank packs its own shard. "
                "Save each rank's state_dict(), or save before freeze."
            )
        return super().sharded_state_dict(structured_name_prefix)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "site" in state:  # pickled by a release before 0.4
            self.fp4_config = self.__dict__.pop("site")
        elif "fp4_config" not in state:  # pickled by the first release, in which the holders were sublayers
            for name in self.holder_names:
                self.hold(name, sublayers_of(self).pop(name, None))
            self._configured = self.recipe
            self.configure(self.recipe, Settings(backend=self.__dict__.pop("backend")))
