"""Checks a layer's input, and brings it to the device and the form that the kernels read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from paddle_fp4.comm.rows import check_gatherable, read_counts, to_records
from paddle_fp4.core.passes import PackedRows
from paddle_fp4.core.recipe import Recipe, describe
from paddle_fp4.core.tensor import Matrix, QuantizedTensor
from paddle_fp4.ops.autograd import AutogradCall, apply_call, link_of
from paddle_fp4.paddle_api.tensors import copy_to_place, on_one_device


def to_weights_device(x: Tensor, weight: Tensor, name: str) -> Tensor:
    """Move an input from host memory to the weight's device, as Paddle's own layers do."""
    if not (x.place.is_cpu_place() or x.place.is_cuda_pinned_place()):
        raise ValueError(f"x is on {x.place} and {name} on {weight.place}. Move one to the other's device.")
    (moved,) = apply_call(_Move(), x, weight.place)
    return moved


def expert_counts(x: Matrix, tokens_per_expert: Any, weight_shape: Sequence[int]) -> list[int]:
    """Return `tokens_per_expert` as a list, after checking it against `x` and the stacked weight."""
    experts, in_features, _ = weight_shape
    if len(x.shape) != 2 or x.shape[1] != in_features:
        raise ValueError(
            f"x has shape {list(x.shape)} and the weight {list(weight_shape)}. "
            f"x must be [tokens, {in_features}], with its rows sorted by expert."
        )
    counts = read_counts("tokens_per_expert", tokens_per_expert, x.shape[0])
    if counts.shape != (experts,):
        raise ValueError(
            f"tokens_per_expert={counts.tolist()} must have a count for each of {experts} experts."
        )
    return counts.tolist()


def experts_input(x: Matrix, weight: Tensor, recipe: Recipe) -> tuple[Tensor | None, PackedRows | None]:
    """Return the tensor that receives the input's gradient and, for a packed input, its rows."""
    if isinstance(x, QuantizedTensor):
        if recipe.scheme.input:
            return link_of(x), _packed_rows(x, recipe)
        (x,) = apply_call(_Dequantize(), link_of(x), x)
    if 0 not in x.shape and not on_one_device(x, weight):
        x = to_weights_device(x, weight, "weight")
    return x, None


def _packed_rows(x: QuantizedTensor, recipe: Recipe) -> PackedRows:
    check_gatherable(x)
    spec = recipe.scheme.input[-1]
    if x.format != spec.format or (x.capacity and spec.clip is None):
        outliers = " with outliers" if x.capacity else ""
        options = f", clip={spec.clip}" if spec.clip else f", scaling={spec.scaling!r}"
        raise ValueError(
            f"x is packed as {x.format}{outliers}, which the recipe {describe(recipe)} does not multiply. "
            f"Pack it with quantize(x, {spec.format!r}{options})."
        )
    rows = to_records(x)
    return PackedRows(rows.buffers["records"], x.format, rows.granularity, x.shape[1], x.dtype, x.capacity)


class _Move(AutogradCall):
    """As in Paddle's own layers, the gradient stays on the device."""

    def forward(self, x: Tensor, place: Any) -> tuple[list[Tensor], None]:
        return [copy_to_place(x, place)], None

    def backward(self, _: None, grad: Tensor) -> list[Tensor]:
        return [grad]


class _Dequantize(AutogradCall):
    def forward(self, link: Tensor | None, packed: QuantizedTensor) -> tuple[list[Tensor], None]:
        return [packed.dequantize()], None

    def backward(self, _: None, grad: Tensor) -> list[Tensor]:
        return [grad]
