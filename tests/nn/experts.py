"""A grouped layer beside a loop of the layers that it stands for."""

import numpy as np
import paddle

import paddle_fp4 as fp4
from tests.tensors import array, normal, run_backward, tensor

COUNTS = [37, 0, 1, 130, 0, 24]
# A loud expert beside quiet ones.
LOUDNESS = [1, 1, 1e-3, 1, 1, 1e3]


def rows(width, counts=COUNTS, seed=0):
    return (
        normal(sum(counts), width, seed=seed) * np.repeat(np.resize(LOUDNESS, len(counts)), counts)[:, None]
    )


def linears_of(layer):
    return [layer.fc1, layer.fc2] if hasattr(layer, "fc1") else [layer]


def loop_of(grouped, make):
    """One `make()` for each expert, with its weights and its rounding seeds."""
    loop = [make() for _ in range(linears_of(grouped)[0].weight.shape[0])]
    for expert, layer in enumerate(loop):
        for one, stacked in zip(linears_of(layer), linears_of(grouped), strict=True):
            one.weight.set_value(stacked.weight[expert])
            if "fp4_state.seed.counter" in (state := one.state_dict()):
                state["fp4_state.seed.counter"].set_value(
                    stacked.state_dict()["fp4_state.weight.seed.counter"][expert]
                )
    return loop


def linear_pair(recipe, sizes=(112, 40), experts=6):
    grouped = fp4.GroupedLinear(experts, *sizes, recipe)
    return grouped, loop_of(grouped, lambda: fp4.Linear(*sizes, bias_attr=False, recipe=recipe))


def mlp_pair(recipe, activation="swiglu", experts=6, **options):
    sizes = (112, 104, 24, activation)
    grouped = fp4.GroupedMLP(experts, *sizes, recipe=recipe, **options)
    return grouped, loop_of(grouped, lambda: fp4.MLP(*sizes, False, False, recipe=recipe, **options))


def step(layer, counts=COUNTS, dtype="float32", seed=0):
    """The output, and the gradients of the input and the weights, of a grouped layer or of a loop."""
    values = rows(
        linears_of(layer[0] if isinstance(layer, list) else layer)[0].linear_params()[0].shape[-2],
        counts,
        seed,
    )
    if isinstance(layer, list):
        inputs = [tensor(part, dtype, True) for part in np.split(values, np.cumsum(counts)[:-1])]
        outputs = [one(x) for one, x in zip(layer, inputs, strict=True)]
    else:
        inputs = [tensor(values, dtype, True)]
        outputs = [layer(inputs[0], counts)]
    grads = np.split(
        rows(outputs[0].shape[1], counts, seed + 1), np.cumsum([y.shape[0] for y in outputs])[:-1]
    )
    for y, grad in zip(outputs, grads, strict=True):
        run_backward(y, grad)
    return [
        np.concatenate([array(t) for t in part]) for part in (outputs, [x.grad for x in inputs])
    ] + weight_grads(layer)


def weight_grads(layer):
    if isinstance(layer, list):
        return [np.stack(grads) for grads in zip(*map(weight_grads, layer), strict=True)]
    weights = (
        one.weight for one in linears_of(layer) if one.weight is not None and not one.weight.stop_gradient
    )
    return [array(weight.main_grad if hasattr(weight, "main_grad") else weight.grad) for weight in weights]


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    for own, other in zip(ours, theirs, strict=True):
        assert np.isfinite(own).all() and own.any()
        np.testing.assert_array_equal(own, other)


def stock_loop(x, weight, counts):
    return paddle.concat([part @ weight[e] for e, part in enumerate(x.split(counts))])
