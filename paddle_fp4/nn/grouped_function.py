"""Differentiable products of each expert's rows with its own weight: one linear's, or an MLP's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from paddle_fp4.comm.rows import check_gatherable, joined, read_counts
from paddle_fp4.core.passes import Records
from paddle_fp4.core.recipe import Recipe, describe
from paddle_fp4.core.tensor import Matrix, QuantizedTensor
from paddle_fp4.core.tracing.pytree import Bundle
from paddle_fp4.nn.function import BlockStep, Part, block_for, follow_weight
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.autograd import Step, apply_step, link_of, needs_gradient, run_step
from paddle_fp4.ops.checks import check_float
from paddle_fp4.paddle_api.amp import linear_dtypes
from paddle_fp4.paddle_api.spread import spread_of
from paddle_fp4.paddle_api.tensors import on_one_device


class _GroupedStep(BlockStep):
    records: Tensor | None = None  # of a packed input, whose link is then the first argument

    def forward(self, x: Tensor, *parameters: Any) -> tuple[Sequence[Tensor], Bundle]:
        rows, self.records = x if self.records is None else self.records, None
        return super().forward(rows, *parameters)

    def backward(self, saved: Bundle, *grads: Tensor) -> list[Tensor | None]:
        spreads = [spread_of(part.weight) for part in self.parts]
        gradients = super().backward(saved, *grads)
        # After the input's gradient come each linear's weight's and bias's.
        for spread, gradient in zip(spreads, gradients[1::2], strict=True):
            if spread and gradient is not None:
                spread.average(gradient)
        return gradients


class _Unpack(Step):
    def forward(self, link: Tensor | None, packed: QuantizedTensor) -> tuple[list[Tensor], None]:
        return [packed.dequantize()], None

    def backward(self, _: None, grad: Tensor) -> list[Tensor]:
        return [grad]


def check_rows(x: Matrix, tokens_per_expert: Any, shape: Sequence[int]) -> list[int]:
    """Return the counts, which must fit `x` and a weight of this shape."""
    check_float("x", x, quantized=True)
    if len(x.shape) != 2 or x.shape[1] != shape[1]:
        raise ValueError(
            f"x has shape {list(x.shape)} and the weight {list(shape)}. x must be [tokens, {shape[1]}], "
            "with its rows sorted by expert."
        )
    counts = read_counts("tokens_per_expert", tokens_per_expert, x.shape[0])
    if counts.shape != (shape[0],):
        raise ValueError(
            f"tokens_per_expert={counts.tolist()} must have a count for each of {shape[0]} experts."
        )
    return list(counts.tolist())


def _check_packing(x: QuantizedTensor, recipe: Recipe) -> None:
    check_gatherable(x)
    spec = recipe.scheme.input[-1]
    if x.format != spec.format or (x.capacity and spec.clip is None):
        options = f", clip={spec.clip}" if spec.clip else f", scaling={spec.scaling!r}"
        raise ValueError(
            f"x is packed as {x.format}{' with outliers' * bool(x.capacity)}, which the recipe "
            f"{describe(recipe)} does not multiply. Pack it with quantize(x, {spec.format!r}{options})."
        )


def apply_grouped(
    parts: Sequence[Part],
    x: Matrix,
    tokens_per_expert: Any,
    activation: str = "",
    checkpoint_lvl: int = 0,
    save_fp8: bool = False,
) -> Tensor:
    """For one part, or with an `activation` for the two of an MLP."""
    first, site = parts[0], parts[0].site
    counts = check_rows(x, tokens_per_expert, first.shape)
    dtype, shape, records, packed = check_float("x", x, quantized=True), list(x.shape), None, None
    if isinstance(x, QuantizedTensor) and not site.recipe.scheme.input:
        x = apply_step(_Unpack(), link_of(x), x)[0]
    weight = first.weight[1][0] if isinstance(first.weight, tuple) else first.weight
    if isinstance(x, QuantizedTensor):
        _check_packing(x, site.recipe)
        whole, x = joined(x), link_of(x)
        records = whole.buffers["records"]
        packed = Records(whole.format, whole.granularity, shape[1], dtype, whole.capacity)
    elif math.prod(shape) and not on_one_device(x, weight):
        x = follow_weight(x, weight, "weight")

    ops, dtype = ops_for(weight), (linear_dtypes(None, False) or [dtype])[0]
    parameters = [x, *(parameter for part in parts for parameter in (part.weight, None))]
    wanted = tuple(map(needs_gradient, parameters))
    mlp = (parts[-1].site.plan(ops, dtype), activation, checkpoint_lvl, save_fp8) if activation else ()
    step = _GroupedStep(
        block_for(site.plan(ops, dtype), len(parts), wanted, mlp, packed), parts, shape, False
    )
    step.counts, step.records = counts, records
    return run_step(step, parameters, True in wanted)[0]
