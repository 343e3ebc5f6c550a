"""Measures a recipe's error in one layer's output. It neither communicates nor changes scaling state."""

from __future__ import annotations

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from paddle_fp4.core import linear, mlp
from paddle_fp4.core.layer import NO_GRADIENTS, ForwardArgs, LayerConfig
from paddle_fp4.core.recipe import Recipe
from paddle_fp4.core.tensor import Matrix, QuantizedTensor, as_matrix
from paddle_fp4.nn import QuantizedLinear
from paddle_fp4.ops import ops_for
from paddle_fp4.paddle_api.amp import exact_ops


def snr_db(exact: Tensor, approximate: Tensor) -> float:
    """The signal-to-noise ratio of `approximate`, in decibels."""
    exact, approximate = (y.detach().astype("float64") for y in (exact, approximate))
    signal, noise = exact.square().sum().item(), (approximate - exact).square().sum().item()
    if not math.isfinite(signal + noise):
        return math.nan
    if noise == 0 or signal == 0:
        return math.inf if noise == 0 else -math.inf
    return 10 * math.log10(signal / noise)


def output_snrs(x: Tensor, weight: Matrix, recipes: Sequence[Recipe]) -> list[float]:
    """The SNR of `x @ weight` under each recipe. For a packed weight, the reference uses its own values."""
    with exact_ops():
        x = as_matrix(x.detach())
        values = weight.dequantize() if isinstance(weight, QuantizedTensor) else weight
        exact = x.astype("float32") @ values.astype("float32")
        return [snr_db(exact, _product(x, weight, None, recipe)) for recipe in recipes]


def mlp_hidden(x: Tensor, first: Sequence[QuantizedLinear], activation: str) -> Tensor:
    """The input of an MLP's last linear for this rank's tokens, which a fused MLP never writes out."""
    with exact_ops():
        x = as_matrix(x.detach())
        hidden = [_product(x, layer.matrix, layer.bias, layer.recipe) for layer in first]
        return mlp.activated(activation, hidden).evaluate(ops_for(x))[0]


def _product(x: Tensor, weight: Matrix, bias: Tensor | None, recipe: Recipe) -> Tensor:
    args = ForwardArgs(LayerConfig(recipe), weight, bias, NO_GRADIENTS)
    (y,) = linear.forward(ops_for(x), x, [args], "float32").outputs
    return y


def outliers(x: Tensor, recipe: Recipe) -> tuple[float, float]:
    """The share of the values of `x` that the recipe clamps, and their share of its sum of squares."""
    x = as_matrix(x.detach())
    below, above = recipe.scheme.input[0].clamp_counts(*x.shape) if recipe.scheme.input else (0, 0)
    if below + above == 0 or x.shape[0] == 0:
        return 0.0, 0.0
    with exact_ops():
        x = x.astype("float32")
        low = x.topk(below + 1, largest=False)[0][:, -1:]
        high = x.topk(above + 1)[0][:, -1:]
        beyond = ((x < low) | (x > high)).astype("float32")
        squares = x.square()
        return beyond.mean().item(), (squares * beyond).sum().item() / (squares.sum().item() or 1.0)


def count_non_finite(x: Matrix) -> int:
    with exact_ops():
        values = x.dequantize("float32") if isinstance(x, QuantizedTensor) else x.astype("float32")
        return int((~paddle.isfinite(values)).sum().item())
