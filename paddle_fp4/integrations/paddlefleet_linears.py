"""PaddleFleet's three linears, which return `(output, bias)` and choose their collectives by attributes."""

from __future__ import annotations

import inspect
import os
from dataclasses import replace
from typing import Any

from paddle import Tensor
from paddle.nn import Layer

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.layer import COLUMN, COLUMN_SEQUENCE, PLAIN, ROW, ROW_SEQUENCE, Layout
from paddle_fp4.core.recipe import Recipe, resolve
from paddle_fp4.core.settings import Settings
from paddle_fp4.nn import QuantizedLinear
from paddle_fp4.nn.features import gather_features, split_features
from paddle_fp4.nn.function import LinearParams, apply_linears

_BYPASSES = "reads weights without calling their layers"
# Options of the config that a converted layer could not honour, and what PaddleFleet does under each.
_UNSUPPORTED_OPTIONS = {
    "cpu_offloading": "offloads the layer's input",
    "defer_embedding_wgrad_compute": "computes the weight's gradient later, by itself",
    "gpt_model_use_experimental_version": _BYPASSES,
    "p2p_overlap_dw_calc": _BYPASSES,
    "use_accuracy_compatible": _BYPASSES,
}
_ACCURACY_FLAG = "FLAGS_use_accuracy_compatible_kernel"
# The keys of PaddleFleet's own low-precision training.
_OWN_FORMATS = {"fp8": "FP8", "use_w4a8": "4-bit training of experts"}
# PaddleFleet may set these attributes after a layer is converted. The layer is then configured again.
_READ_BY_CONFIGURE = {
    "tp_group",
    "world_size",
    "sequence_parallel",
    "explicit_expert_comm",
    "disable_grad_reduce",
    "gradient_accumulation_fusion",
}
HOW_TO_QUANTIZE_EXPERTS = (
    "Set moe_use_fusion_node: false and moe_expert_fusion: false to quantize the experts"
)


class _FleetLinear(QuantizedLinear):
    """`convert` mixes one of these into PaddleFleet's class, which has the parameters."""

    returns_bias = True
    _required_attributes: tuple[str, ...] = ("config", "bias", "skip_bias_add")
    _shape_attributes = (
        "input_size",
        "output_size_per_partition",
    )  # the attributes that give the weight's shape
    __repr__ = Layer.__repr__  # PaddleFleet's would hide the recipe

    @classmethod
    def why_not(cls, layer: Any) -> str:
        if mismatch := cls._version_mismatch(layer):
            return mismatch
        return unsupported_option(layer.config, "moe_use_fusion_node" if _is_in_fusion_node(layer) else "")

    @classmethod
    def _version_mismatch(cls, layer: Any) -> str:
        """Say how the layer differs from the PaddleFleet that this was written for."""
        if missing := [
            name for name in (*cls._required_attributes, *cls._shape_attributes) if not hasattr(layer, name)
        ]:
            return f"lacks {', '.join(missing)}, which paddle_fp4 relies on"
        if list(layer.weight.shape) != [getattr(layer, size) for size in cls._shape_attributes]:
            return f"has a weight that is not [{', '.join(cls._shape_attributes)}]"
        theirs, ours = (inspect.signature(owner.forward).parameters for owner in (type(layer), cls))
        if new := [name for name in theirs if name not in ours]:
            return f"has a forward that takes {', '.join(new)}, which paddle_fp4 does not know"
        return ""

    @classmethod
    def check_convertible(cls, name: str, layer: Any) -> None:
        refuse_own_formats(name, layer)

    def configure(self, recipe: Recipe, settings: Settings) -> None:
        super().configure(recipe, settings)
        self._fused_add = getattr(self, "gradient_accumulation_fusion", False)

    def linear_params(self) -> list[LinearParams]:
        (params,) = super().linear_params()
        return [params._replace(bias=None) if self.skip_bias_add else params]

    def bias_to_add(self) -> Tensor | None:
        """Return `forward`'s second result: the bias, if the caller is to add it."""
        return self.bias.clone() if self.skip_bias_add and self.bias is not None else None

    def _product(self, x: Tensor, weight: Tensor | None) -> Tensor:
        (params,) = self.linear_params()
        if weight is not None:
            if list(weight.shape) != list(params.shape):
                raise RuntimeError(
                    f"weight has shape {list(weight.shape)}, and the layer's is {params.shape}."
                )
            params = params._replace(weight=weight)
        (y,) = apply_linears([params], x)
        return y


def refuse_own_formats(name: str, layer: Any) -> None:
    for key, title in _OWN_FORMATS.items():
        if value := getattr(layer.config, key, None) or getattr(layer, key, None):
            raise ConfigError(
                f"{name or 'The layer'} has {key}={value!r}, which is PaddleFleet's own {title} and does not "
                f"mix with paddle_fp4. Remove {key} from the config, or leave the model unconverted."
            )


def unsupported_option(config: Any, bypassed_by: str = "") -> str:
    """Say which options keep a layer from being converted, if any do.

    `bypassed_by` is an option under which PaddleFleet does not call this expert.
    """
    found = [
        (option, effect) for option, effect in _UNSUPPORTED_OPTIONS.items() if getattr(config, option, None)
    ]
    if os.environ.get(_ACCURACY_FLAG) == "1":
        found.append((_ACCURACY_FLAG, _BYPASSES))
    if bypassed_by:
        found.append((bypassed_by, f"{_BYPASSES}. {HOW_TO_QUANTIZE_EXPERTS}"))
    return "; ".join(f"has {option} on, under which PaddleFleet {effect}" for option, effect in found)


def _is_in_fusion_node(layer: Any) -> bool:
    """Whether the layer is in an expert that PaddleFleet's fused MoE node computes without calling it."""
    config = layer.config
    is_spread = getattr(layer, "is_expert", False) and getattr(config, "expert_model_parallel_size", 1) > 1
    # The all-to-all dispatcher switches that option off.
    dispatcher = getattr(config, "moe_token_dispatcher_type", None)
    return bool(is_spread and getattr(config, "moe_use_fusion_node", False) and dispatcher != "alltoall")


class Linear(_FleetLinear):
    def forward(
        self, input_: Tensor, weight: Tensor | None = None, runtime_gather_output: bool | None = None
    ) -> tuple[Tensor, Tensor | None]:
        return self._product(input_, weight), self.bias_to_add()


class _ParallelLinear(_FleetLinear):
    _required_attributes: tuple[str, ...] = (
        *_FleetLinear._required_attributes,
        "tp_group",
        "world_size",
        "sequence_parallel",
        "explicit_expert_comm",
        "gradient_accumulation_fusion",
    )
    _settings: Settings

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _READ_BY_CONFIGURE and "fp4_config" in vars(self):
            self.configure(resolve(self.recipe), self._settings)

    def configure(self, recipe: Recipe, settings: Settings) -> None:
        self._settings = settings
        self.is_mp = self.world_size > 1
        self.model_parallel_group = self.tp_group if self.is_mp else None
        # In an expert, the token dispatcher does the collectives.
        self.layout = PLAIN if self.explicit_expert_comm else self._own_layout()
        if self.layout == COLUMN_SEQUENCE:
            # PaddleFleet's layer saves only its own tokens. All ranks' would take more memory, even packed.
            settings = replace(settings, regather=True)
        super().configure(recipe, settings)


class ColumnParallelLinear(_ParallelLinear):
    _required_attributes = (*_ParallelLinear._required_attributes, "gather_output", "disable_grad_reduce")

    def _own_layout(self) -> Layout:
        if self.sequence_parallel:
            return COLUMN_SEQUENCE
        return PLAIN if self.disable_grad_reduce else COLUMN

    def forward(
        self, input_: Tensor, weight: Tensor | None = None, runtime_gather_output: bool | None = None
    ) -> tuple[Tensor, Tensor | None]:
        y = self._product(input_, weight)
        gathers = self.gather_output if runtime_gather_output is None else runtime_gather_output
        if gathers and self.is_mp:
            y = gather_features(y, self.tp_group)
        return y, self.bias_to_add()


class RowParallelLinear(_ParallelLinear):
    _required_attributes = (*_ParallelLinear._required_attributes, "input_is_parallel")
    _shape_attributes = ("input_size_per_partition", "output_size")

    def _own_layout(self) -> Layout:
        return ROW_SEQUENCE if self.sequence_parallel else ROW

    @classmethod
    def why_not(cls, layer: Any) -> str:
        if reason := super().why_not(layer):
            return reason
        if layer.explicit_expert_comm and not layer.skip_bias_add:
            return "has explicit_expert_comm without skip_bias_add, which PaddleFleet refuses"
        return ""

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.is_mp and not self.input_is_parallel:
            input_ = split_features(input_, self.tp_group)
        return self.project(input_), self.bias_to_add()
