"""The libraries' stacked experts. `convert` mixes one of these into the library's class."""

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


def _are_mlp_shapes(first: list[int], second: list[int]) -> bool:
    if len(first) != 3 or len(second) != 3:
        return False
    (experts, hidden, _), (experts_of_second, _, output) = first, second
    return experts == experts_of_second and hidden == output


class _Experts(StackedMlps):
    required_attributes: tuple[str, ...]

    @classmethod
    def why_not(cls, layer: Any) -> str:
        if missing := [name for name in cls.required_attributes if not hasattr(layer, name)]:
            return f"lacks {', '.join(missing)}, which paddle_fp4 relies on"
        first, second = (getattr(layer, name).shape for name in cls.weight_names)
        if not _are_mlp_shapes(first, second):
            return (
                f"has weights of {first} and {second}, not [experts, hidden, any] and [experts, any, hidden]"
            )
        _, *theirs = inspect.signature(type(layer).forward).parameters
        _, *ours = inspect.signature(cls.forward).parameters
        if theirs != ours:
            return f"has a forward that takes {', '.join(theirs)}, not {', '.join(ours)}"
        return ""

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
    required_attributes = ("act_fn", "num_experts")

    def why_unfused(self) -> str:
        return "" if is_silu(self.act_fn) else _NOT_SWIGLU

    def _activate(self, hidden: Tensor) -> Tensor:
        gate, up = hidden.chunk(2, axis=-1)
        return self.act_fn(gate) * up

    def _sort(self, hidden_states: Tensor, top_k_index: Tensor) -> tuple[Tensor, list[int], Tensor]:
        """Return a row for each choice of an expert, sorted by expert; the experts' counts; and the order."""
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
        rows, counts, _ = self._sort(hidden_states.detach(), top_k_index)
        return super().busiest(rows, counts)


class Sorted(_Experts):
    """PaddleFleet's `GroupedMLPExpert`, which gets its tokens sorted."""

    weight_names = ("weight1", "weight2")
    required_attributes = ("config", "activation_func", "expert_parallel")

    @classmethod
    def why_not(cls, layer: Any) -> str:
        if reason := super().why_not(layer):
            return reason
        # That option is what stacks the experts. Under expert parallelism, PaddleFleet never calls a stack.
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
        if isinstance(tokens_per_expert, Tensor) and tokens_per_expert.is_floating_point():
            tokens_per_expert = tokens_per_expert.astype("int64")
        counts = read_counts("tokens_per_expert", tokens_per_expert, x.shape[0])
        return self.run_experts(x, counts, self.activation_func), None


class _WithLoRA(_Experts):
    """The base products are quantized, and the low-rank branches are not."""

    def why_unfused(self) -> str:
        return "LoRA adds to the values between its linears"

    def run_experts(self, x: Tensor, counts: Any, activate: Any) -> Tensor:
        first_name, second_name = self.weight_names
        first, second = self.linear_params()
        hidden = activate(self._with_adapter(first_name, first, x, counts))
        return self._with_adapter(second_name, second, hidden, counts)

    def _with_adapter(self, name: str, params: LinearParams, x: Tensor, counts: Any) -> Tensor:
        (y,) = apply_linears([params], x, counts)
        if self.merged or self.disable_lora:
            return y
        plain = params.config.replace(recipe=PRESETS["off"])
        for factor in (getattr(self, f"{name}_lora_A"), getattr(self, f"{name}_lora_B")):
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
