"""Every kernel call of the product's own forward and backward steps agrees with the CPU's."""

import numpy as np
import pytest

from paddle_fp4.core import linear, mlp
from paddle_fp4.core.layer import BackwardArgs, ForwardArgs, LayerConfig, Needs
from paddle_fp4.core.quantize import Noise
from paddle_fp4.core.recipe import PRESETS, Recipe
from tests.gpu.samples import normal

RECIPES = PRESETS | {"w4a8": Recipe.preset(activation=False), "w8a4": Recipe.preset(weight=False)}
ALL = Needs(input=True, weight=True, bias=True)
NOISE = Noise(np.array([5], np.int64))


def new_history():
    return np.full(1, -1, np.int32)


@pytest.mark.parametrize("recipe", RECIPES)
def test_linear(both, recipe):
    config, input_history, gradient_history = LayerConfig(RECIPES[recipe]), new_history(), new_history()
    for (rows, width, out), dtype in [((130, 256, 48), "bfloat16"), ((50, 117, 15), "float32")]:
        x, weight, bias = normal([rows, width], dtype), normal([width, out], dtype), normal([out], dtype)
        args = ForwardArgs(config, weight, bias, ALL, input_history)
        (y,), saved, (input_history,) = linear.forward(both, x, [args], dtype)
        args = BackwardArgs(config, normal(y.shape, dtype), ALL, gradient_history, NOISE)
        _, (grad_weight,), _, (gradient_history,) = linear.backward(both, saved, [args], grad_residual=x)
        assert grad_weight.shape == weight.shape


@pytest.mark.parametrize(("activation", "level"), [("gelu", 0), ("swiglu", 2)])
@pytest.mark.parametrize("recipe", PRESETS)
def test_mlp(both, recipe, activation, level):
    dtype = "bfloat16"
    first = LayerConfig(RECIPES[recipe])
    last = first.replace(activation=activation, checkpoint_lvl=level)
    weights = normal([40, 204 * (1 + (activation == "swiglu"))], dtype), normal([204, 24], dtype)
    x = normal([33, 40], dtype)
    linears = [
        ForwardArgs(config, weight, normal([weight.shape[1]], dtype), ALL, new_history())
        for config, weight in zip((first, last), weights, strict=True)
    ]
    (y,), saved, _ = mlp.forward(both, x, linears, dtype)
    linears = [
        BackwardArgs(first, None, ALL, new_history(), NOISE),
        BackwardArgs(last, normal(y.shape, dtype), ALL, new_history(), NOISE),
    ]
    assert mlp.backward(both, saved, linears).grad_input.shape == x.shape
