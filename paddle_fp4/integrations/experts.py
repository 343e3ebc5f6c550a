"""The libraries' stacked experts. `convert` joins one of these with the library's class."""

from __future__ import annotations

import inspect
from typing import Any

import paddle
from paddle import Tensor

from paddle_fp4.comm.rows import read_counts
from paddle_fp4.core.recipe import PRESETS
from paddle_fp4.core.tensor import Matrix
from paddle_fp4.integrations import paddlefleet_linears
from paddle_fp4.nn.function import LinearParams, apply_linears
from paddle_fp4.nn.fuse import is_silu
from paddle_fp4.nn.stacked import StackedMlps

_NOT_SWIGLU = "its activation is not SwiGLU"


class _Experts(StackedMlps):
    relied_on: tuple[str, ...]

    @classmethod
    def why_not(cls, layer: Any) -> str:
        if missing := [name for name in cls.relied_on if not hasattr(layer, name)]:
            return f"lacks {', '.join(missing)}, which paddle_fp4 relies on"
        first, second = (getattr(layer, name).shape for name in cls.weight_names)
        if not (len(first) == len(second) == 3 and first[:2] == second[::2]):
            return (
                f"has weights of {first} and {second}, not [experts, hidden, any] and [experts, any, hidden]"
            )
        theirs, ours = (list(inspect.signature(owner.forward).parameters) for owner in (type(layer), cls))
        return (
            ""
            if theirs == ours
            else f"has a forward that takes {', '.join(theirs[1:])}, not {', '.join(ours[1:])}"
        )

    def sharded_state_dict(self, structured_name_prefix: str = "") -> Any:
        if self.packed_weight is None:
            return super().sharded_state_dict(structured_name_prefix)
        # The libraries' own would look for the weights that `freeze` has dropped.
        if getattr(self, "expert_parallel", False):
            raise ValueError(
                "Frozen experts under expert parallelism have no sharded state dict. Leave out freeze."
            )
        return paddle.nn.Layer.sharded_state_dict(self, structured_name_prefix)


class Routed(_Experts):
    """PaddleFormers' `MoeExperts`, which sorts the tokens itself."""

    weight_names = ("gate_up_proj", "down_proj")
    relied_on = ("act_fn", "num_experts")

    def why_unfused(self) -> str:
        return "" if is_silu(self.act_fn) else _NOT_SWIGLU

    def _activate(self, hidden: Tensor) -> Tensor:
        gate, up = hidden.chunk(2, axis=-1)
        return self.act_fn(gate) * up

    def _sort(self, hidden_states: Tensor, top_k_index: Tensor) -> tuple[Tensor, list[int], Tensor]:
        choices = top_k_index.flatten()
        order = paddle.argsort(choices, stable=True)
        counts = paddle.bincount(choices, minlength=self.num_experts).tolist()
        return hidden_states.gather(order // top_k_index.shape[-1]), counts, order

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:  # type: ignore[override]
        rows, counts, order = self._sort(hidden_states, top_k_index)
        y = self.run_experts(rows, counts, self._activate).gather(paddle.argsort(order))
        weighted = y.reshape([*top_k_index.shape, y.shape[1]]) * top_k_weights.unsqueeze(-1)
        return weighted.sum(-2).astype(hidden_states.dtype)

    def busiest(self, hidden_states: Tensor, top_k_index: Tensor, *_: Any) -> tuple[Tensor, Matrix]:
        return super().busiest(*self._sort(hidden_states.detach(), top_k_index)[:2])


class Sorted(_Experts):
    """PaddleFleet's `GroupedMLPExpert`, which gets its tokens sorted."""

    weight_names = ("weight1", "weight2")
    relied_on = ("config", "activation_func", "expert_parallel")

    @classmethod
    def why_not(cls, layer: Any) -> str:
        if reason := super().why_not(layer):
            return reason
        # That option makes the stack. Under expert parallelism, no path of PaddleFleet's calls one.
        bypassed_by = "moe_expert_fusion" if layer.expert_parallel else ""
        return paddlefleet_linears.unsupported_option(layer.config, bypassed_by)

    @classmethod
    def check_convertible(cls, name: str, layer: Any) -> None:
        paddlefleet_linears.refuse_own_formats(name, layer)

    def why_unfused(self) -> str:
        return "" if self.config.gated_linear_unit and is_silu(self.config.hidden_act) else _NOT_SWIGLU

    def forward(self, permuted_local_hidden_states: Matrix, tokens_per_expert: Any) -> Any:  # type: ignore[override]
        x = permuted_local_hidden_states
        # Its router adds up a mask, which may be of floats.
        is_float = isinstance(tokens_per_expert, Tensor) and tokens_per_expert.is_floating_point()
        counts = read_counts(
            "tokens_per_expert",
            tokens_per_expert.astype("int64") if is_float else tokens_per_expert,
            x.shape[0],
        )
        return self.run_experts(x, counts, self.activation_func), None


class _WithLoRA(_Experts):
    """The base products are quantized, and the low-rank branches are not."""

    def why_unfused(self) -> str:
        return "LoRA adds to the values between its linears"

    def run_experts(self, x: Tensor, counts: Any, activate: Any) -> Tensor:
        first, second = zip(self.weight_names, self.linear_params(), strict=True)
        return self._adapted(*second, activate(self._adapted(*first, x, counts)), counts)

    def _adapted(self, name: str, params: LinearParams, x: Tensor, counts: Any) -> Tensor:
        (y,) = apply_linears([params], x, counts)
        if self.merged or self.disable_lora:
            return y
        plain = params.config.replace(recipe=PRESETS["off"])
        for factor in (getattr(self, f"{name}_lora_{role}") for role in "AB"):
            (x,) = apply_linears([LinearParams(plain, factor, factor.shape)], x, counts)
        return y + x * self.scaling

    def merge(self) -> None:
        if self.packed_weight is not None:
            raise ValueError(
                "LoRA cannot be merged into a packed weight. Load the adapter without fp4_freeze."
            )
        super().merge()


class RoutedLoRA(_WithLoRA, Routed): ...


class SortedLoRA(_WithLoRA, Sorted): ...
