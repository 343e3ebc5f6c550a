from itertools import product

import ml_dtypes
import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle.nn import functional

import paddle_fp4 as fp4
from tests import reference
from tests.tensors import RECIPES, array, normal, tensor

every_activation = pytest.mark.parametrize("activation", ["gelu", "swiglu"])
every_level = pytest.mark.parametrize("level", [0, 1, 2])
ACTIVATIONS = {
    "gelu": lambda x: functional.gelu(x, approximate=True),
    "swiglu": lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}


def make(recipe, activation, level=0, hidden=301, **options):
    paddle.seed(0)
    mlp = fp4.MLP(110, hidden, 15, activation, checkpoint_lvl=level, recipe=recipe, **options)
    for layer in (mlp.fc1, mlp.fc2):
        if layer.bias is not None:
            layer.bias.set_value(normal(*layer.bias.shape))
    return mlp


def results(mlp, forward=None, wants_input=True, size=1):
    x = tensor(normal(2, 9, 110) * size, grad=wants_input)
    mlp.clear_gradients(set_to_zero=False)
    y = (forward or mlp)(x)
    (y * tensor(normal(2, 9, 15))).sum().backward()
    return [array(y), *(None if t.grad is None else array(t.grad) for t in (x, *mlp.parameters()))]


@every_activation
@every_level
@pytest.mark.parametrize("biases", [True, False])
def test_off_matches_plain_layers(kernels, activation, level, biases):
    mlp = make("off", activation, level, bias1=biases, bias2=biases)

    def plain(x):
        hidden = ACTIVATIONS[activation](functional.linear(x, mlp.fc1.weight, mlp.fc1.bias))
        return functional.linear(hidden, mlp.fc2.weight, mlp.fc2.bias)

    for found, expected in zip(results(mlp), results(mlp, plain), strict=True):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@every_activation
@pytest.mark.parametrize("recipe", RECIPES)
def test_it_matches_its_unfused_layers(activation, recipe):
    mlp = make(recipe, activation)
    unfused = results(mlp, lambda x: mlp.fc2(ACTIVATIONS[activation](mlp.fc1(x))))
    # The two activations differ in the last bit, which now and then moves a code.
    for found, expected in zip(results(make(recipe, activation)), unfused, strict=True):
        assert reference.relative_error(found, expected) < 0.01


@every_activation
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("level", [1, 2])
def test_recomputation_is_exact(activation, recipe, level):
    kept, recomputed = make(recipe, activation), make(recipe, activation, level)
    for step in range(19):  # past the point where a history fills
        for found, expected in zip(
            results(recomputed, size=step % 7), results(kept, size=step % 7), strict=True
        ):
            assert_array_equal(found, expected)


@every_level
@pytest.mark.parametrize("recipe", ["fp4", "fp8", "off"])
def test_every_stop_gradient_pattern(level, recipe):
    expected = results(make(recipe, "swiglu", hidden=104))
    for wanted in list(product([False, True], repeat=5))[1:]:
        mlp = make(recipe, "swiglu", level, hidden=104)
        for parameter, wants in zip(mlp.parameters(), wanted[1:], strict=True):
            parameter.stop_gradient = not wants
        for found, gradient, wants in zip(
            results(mlp, wants_input=wanted[0])[1:], expected[1:], wanted, strict=True
        ):
            assert_array_equal(found, gradient if wants else None)


def saved_bytes(mlp):
    x, sizes = tensor(normal(256, 110), grad=True), []
    theirs = {t.data_ptr() for t in (x, *mlp.parameters())}

    def measure(t):
        sizes.append(0 if t.data_ptr() in theirs else t.numpy().nbytes)
        return t

    with paddle.autograd.saved_tensors_hooks(measure, lambda t: t):
        mlp(x)
    return sum(sizes)


@every_activation
@pytest.mark.parametrize("recipe", RECIPES)
def test_saved_bytes_fall_from_level_to_level(activation, recipe):
    first, second, third = (saved_bytes(make(recipe, activation, level)) for level in range(3))
    assert first - second >= 256 * 301 // 2 and second - third >= 256 * 300 * 4


@every_activation
@pytest.mark.parametrize("level", [0, 1])
def test_saving_in_fp8_rounds_only_what_backward_reads(kernels, activation, level):
    mlp, width = make("off", activation, level, save_fp8=True), 301 * (2 if activation == "swiglu" else 1)
    x, grad = normal(2, 9, 110).reshape(18, 110), normal(2, 9, 15).reshape(18, 15)
    hidden = x @ array(mlp.fc1.weight) + array(mlp.fc1.bias)
    scale = np.abs(hidden).max(1, keepdims=True) / 448
    saved = tensor((hidden / scale).astype(ml_dtypes.float8_e4m3fn).astype("float32") * scale, grad=True)
    ACTIVATIONS[activation](saved).backward(tensor(grad @ array(mlp.fc2.weight).T))

    y, _, first_weight, *_ = results(mlp)
    plain = results(make("off", activation, level))
    assert_array_equal(y, plain[0])
    assert reference.relative_error(first_weight, x.T @ array(saved.grad)) < 1e-3
    assert 0.005 < reference.relative_error(first_weight, plain[2]) < 0.05
    assert saved_bytes(make("off", activation, level)) - saved_bytes(mlp) == 256 * (3 * width - 4)


@pytest.mark.parametrize("recipe", ["fp4", "mxfp4", "off"])
def test_eval_mode_keeps_nothing_and_still_has_gradients(recipe):
    mlp = make(recipe, "gelu")
    expected = results(mlp)
    mlp.eval()
    assert saved_bytes(mlp) == 0
    for found, value in zip(results(mlp), expected, strict=True):
        assert_array_equal(found, value)


@every_level
def test_return_residual(level):
    mlp = make("fp4", "gelu", level, return_residual=True)

    def with_residual(x):
        y, residual = mlp(x)
        return y + residual[..., :15]

    expected = results(make("fp4", "gelu"))[1] + np.pad(normal(2, 9, 15), [(0, 0), (0, 0), (0, 95)])
    assert_allclose(results(mlp, with_residual)[1], expected, atol=1e-6)


@pytest.mark.parametrize("dtype, tolerance", [("bfloat16", 0.02), ("float16", 0.002)])
@every_activation
def test_16_bit_dtypes(kernels, dtype, tolerance, activation):
    expected, mlp = results(make("off", activation)), make("off", activation, 2).to(dtype=dtype)
    found = results(mlp, lambda x: mlp(x.astype(dtype)).astype("float32"))
    assert max(reference.relative_error(a, b) for a, b in zip(found, expected, strict=True)) < tolerance


@every_activation
def test_large_and_non_finite_inputs(kernels, activation):
    assert all(np.isfinite(r).all() for r in results(make("fp4", activation), size=1e4))
    assert not any(np.isfinite(r).all() for r in results(make("fp4", activation), size=np.inf)[:-1])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"activation='relu'.*gelu, swiglu"):
        fp4.MLP(4, 4, activation="relu")
    with pytest.raises(ValueError, match=r"checkpoint_lvl=3.*0, 1, 2"):
        fp4.MLP(4, 4, checkpoint_lvl=3)
    with pytest.raises(ValueError, match=r"x has shape \[5\] and fc1.weight"):
        fp4.MLP(4, 4)(paddle.ones([5]))
