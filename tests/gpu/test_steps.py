"""Every kernel call of the product's own forward and backward steps agrees with the CPU's."""

import numpy as np
import pytest

from paddle_fp4.core import linear, mlp
from paddle_fp4.core.linear import Needs, Plan
from paddle_fp4.core.quantize import History, Noise
from paddle_fp4.core.recipe import PRESETS, Recipe
from paddle_fp4.core.source import Source
from tests.gpu.samples import normal

RECIPES = PRESETS | {"w4a8": Recipe.preset(activation=False), "w8a4": Recipe.preset(weight=False)}
ALL = Needs(input=True, weight=True, bias=True)
NOISE = Noise(np.array([5], np.int64))


def new_history():
    return History(np.full(1, -1, np.int32))


@pytest.mark.parametrize("recipe", RECIPES)
def test_linear(both, recipe):
    histories = new_history(), new_history()
    for (rows, width, out), dtype in [((130, 256, 48), "bfloat16"), ((50, 117, 15), "float32")]:
        plan = Plan(both, RECIPES[recipe].scheme, dtype)
        x, weight, bias = normal([rows, width], dtype), normal([width, out], dtype), normal([out], dtype)
        y, saved = linear.forward(plan, Source(x), weight, bias, ALL, histories[0])
        grads = linear.backward(plan, saved, Source(normal(y.shape, dtype)), ALL, histories[1], NOISE, x)
        assert grads.weight.shape == weight.shape


@pytest.mark.parametrize(("activation", "level"), [("gelu", 0), ("swiglu", 2)])
@pytest.mark.parametrize("recipe", PRESETS)
def test_mlp(both, recipe, activation, level):
    dtype = "bfloat16"
    layer = Plan(both, RECIPES[recipe].scheme, dtype)
    plan = mlp.MlpPlan(layer, layer, activation, level)
    weights = normal([40, 204 * (1 + (activation == "swiglu"))], dtype), normal([204, 24], dtype)
    biases = tuple(normal([weight.shape[1]], dtype) for weight in weights)
    x = normal([33, 40], dtype)
    y, saved = mlp.forward(plan, x, weights, biases, (ALL, ALL), (new_history(), new_history()))
    grad = normal(y.shape, dtype)
    first, _ = mlp.backward(plan, saved, grad, (ALL, ALL), (new_history(), new_history()), (NOISE, NOISE))
    assert first.input.shape == x.shape
