"""One linear layer on one process, under every recipe."""

import gc
from itertools import product

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import recompute, sequence_parallel_utils

import paddle_fp4 as fp4
from paddle_fp4.core.tracing.tracer import Tracer
from paddle_fp4.ops import ops_for
from tests import reference
from tests.tensors import RECIPES, array, normal, rounded, run_backward, tensor

every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def make(recipe, w, bias=None, cls=None, **options):
    paddle.seed(0)
    layer = (cls or fp4.Linear)(*w.shape, recipe=recipe, **options)
    layer.weight.set_value(w)
    layer.bias.set_value(normal(w.shape[1]) if bias is None else bias)
    return layer


def step(layer, x, grad):
    x = x if isinstance(x, paddle.Tensor) else tensor(x)
    x.stop_gradient = False
    layer.clear_gradients()
    y = layer(x)
    run_backward(y, grad)
    return [array(t) for t in (y, x.grad, layer.weight.grad, layer.bias.grad)]


MIXED = [(name, {option: False}) for name in ("fp4", "msamp", "mxfp4") for option in ("weight", "activation")]


@pytest.mark.parametrize("name, options", [(name, {}) for name in RECIPES if name != "nvfp4"] + MIXED)
def test_it_follows_the_exact_residual_formula(kernels, name, options):
    x = np.random.default_rng(0).standard_t(3, (96, 520)).astype(np.float32)
    w, grad = normal(520, 72) * np.exp(normal(72)), normal(96, 72) * np.exp(normal(96, 1))
    y, dx, dw, dbias = step(make(fp4.Recipe.preset(name, **options), w), x, grad)
    x_hat, w_hat, slope = reference.recipe_operands(name, x, w, **options)
    folds = name == "fp4" and options.get("activation", True)
    assert reference.relative_error(y, x_hat @ w_hat + normal(72)) < (0.02 if folds else 1e-5)
    assert reference.relative_error(dx, grad @ w_hat.T) < (1e-5 if name == "off" else 0.08)
    assert reference.relative_error(dw, x_hat.T @ grad * slope) < (1e-5 if name == "off" else 0.08)
    assert_allclose(dbias, grad.sum(0), atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"weight": False}, {"activation": False}])
def test_nvfp4_gradients_are_right_on_average(options):
    x, w, grad = normal(50, 64), normal(64, 48), normal(50, 48)
    layer = make(fp4.Recipe.preset("nvfp4", **options), w)
    steps = [step(layer, x, grad) for _ in range(100)]
    y, dx, dw, _ = (np.mean(values, 0) for values in zip(*steps, strict=True))
    x_hat, w_hat, _ = reference.recipe_operands("nvfp4", x, w, **options)
    assert reference.relative_error(y, x_hat @ w_hat + normal(48)) < 1e-5
    assert reference.relative_error(steps[0][1], grad @ w_hat.T) > 0.08
    assert reference.relative_error(dx, grad @ w_hat.T) < 0.025
    # The rotated input is rounded to nearest once more, and e2m1's 10% error does not average out.
    assert reference.relative_error(dw, x_hat.T @ grad) < (0.11 if options.get("activation", True) else 0.04)


@every_recipe
@pytest.mark.parametrize("leading", [(), (0,), (1,), (50,), (2, 0), (5, 2), (2, 3, 2)])
def test_any_shape_acts_as_its_matrix(kernels, recipe, leading):
    x, w, grad = normal(*leading, 17), normal(17, 15), normal(*leading, 15)
    y, dx, dw, dbias = step(make(recipe, w), x, grad)
    flat = step(make(recipe, w), x.reshape(-1, 17), grad.reshape(-1, 15))
    assert (y.shape, dx.shape, dw.shape) == (grad.shape, x.shape, w.shape)
    for found, expected in zip((y, dx, dw, dbias), flat, strict=True):
        assert_array_equal(found.reshape(expected.shape), expected)
    if x.size:
        x_hat, w_hat, _ = reference.recipe_operands(recipe, x.reshape(-1, 17), w)
        assert_allclose(flat[0], x_hat @ w_hat + normal(15), atol=1e-5)
    else:
        assert not dw.any() and not dbias.any()


@every_recipe
def test_views_act_as_their_copies(recipe):
    base, w, grad = normal(120, 130), normal(120, 15), normal(20, 15)
    found = step(make(recipe, w), tensor(base).T[3:23], grad)
    for a, b in zip(found, step(make(recipe, w), base.T[3:23], grad), strict=True):
        assert_array_equal(a, b)


@every_recipe
def test_zeros_give_the_bias(kernels, recipe):
    x, w = normal(4, 200), normal(200, 15)
    x[2] = 0
    for weight, rows in ((w, [2]), (0 * w, range(4))):
        y, *gradients = step(make(recipe, weight), x, normal(4, 15))
        assert_array_equal(y[list(rows)], np.tile(normal(15), (len(rows), 1)))
        assert (
            all(np.isfinite(g).all() and g.any() for g in gradients[1:]) and np.isfinite(gradients[0]).all()
        )


def test_a_sparse_row_is_not_wiped_out(kernels):
    x, w = np.zeros((1, 4096), np.float32), normal(4096, 64)
    x[0, ::103] = normal(40)
    y, _, dw, _ = step(make(fp4.Recipe.preset(dge=False), w, np.zeros(64, np.float32)), x, normal(1, 64))
    assert reference.relative_error(y, x @ reference.recipe_operands("fp4", x, w)[1]) < 2**-4
    assert reference.relative_error(dw, x.T @ normal(1, 64)) < 0.08


@every_recipe
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["x", "w", "grad"])
def test_a_non_finite_value_reaches_the_gradients(kernels, recipe, bad, where):
    for position in (0, 777, -1):
        given = {"x": normal(8, 200), "w": normal(200, 110), "grad": normal(8, 110)}
        given[where].flat[position] = bad
        layer = make(recipe, given["w"])
        y, dx, dw, _ = step(layer, given["x"], given["grad"])
        for result in {"x": (y, dw), "w": (y, dx), "grad": (dx, dw)}[where]:
            assert not np.isfinite(result).all()
        for scaler in layer.fp4_state.sublayers() if layer.fp4_state else ():
            assert np.isfinite(getattr(scaler, "amax_history", [])).all()


@every_recipe
@pytest.mark.parametrize("wrapper", ["none", "reentrant", "hooks"])
def test_every_stop_gradient_pattern(recipe, wrapper):
    values, w, grad = normal(2, 10, 120), normal(120, 15), normal(2, 10, 15)
    expected = step(make(recipe, w), values, grad)
    for wanted in product([False, True], repeat=3):
        layer, x = make(recipe, w), tensor(values)
        tensors = x, layer.weight, layer.bias
        for t, wants in zip(tensors, wanted, strict=True):
            t.stop_gradient = not wants
        # Paddle's reentrant recompute needs some input that wants a gradient.
        carrier = tensor([0], grad=True)
        if wrapper == "none":
            y = layer(x)
            assert y.stop_gradient == (not any(wanted))
            y = y + carrier
        else:
            y = recompute(
                lambda x, c, layer=layer: layer(x) + c, x, carrier, use_reentrant=wrapper == "reentrant"
            )
        run_backward(y, grad)
        assert_array_equal(array(y), expected[0])
        for t, wants, gradient in zip(tensors, wanted, expected[1:], strict=True):
            assert (t.grad is not None) == wants
            if wants:
                assert_array_equal(array(t.grad), gradient)


@every_recipe
@pytest.mark.parametrize("wants_input, wants_weight", list(product([False, True], repeat=2)))
def test_nothing_unneeded_is_computed_or_kept(monkeypatch, recipe, wants_input, wants_weight):
    layer, x, calls, kept = make(recipe, normal(120, 15)), tensor(normal(50, 120), grad=wants_input), [], []
    layer.weight.stop_gradient = not wants_weight
    ops_for(x).programs.clear()
    run = Tracer.run
    monkeypatch.setattr(Tracer, "run", lambda ops, op, *a, **k: calls.append(op) or run(ops, op, *a, **k))
    with paddle.autograd.saved_tensors_hooks(lambda t: kept.append(t.shape[0]) or t, lambda t: t):
        y = layer(x)
    y.sum().backward()
    assert calls.count("gemm") == 1 + wants_input + wants_weight
    assert (50 in kept) == wants_weight
    assert bool(kept) == (wants_input or wants_weight)


@every_recipe
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_parameters_fill_main_grad_once(recipe, dtype):
    from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

    x, w, grad = (rounded(normal(*shape), dtype) for shape in ((20, 120), (120, 15), (20, 15)))
    _, dx, dw, dbias = step(make(recipe, w), x, grad)
    layer, given = make(recipe, w).to(dtype=dtype), tensor(x, dtype, grad=True)
    run_backward(MixPrecisionLayer(layer, dtype)(given), grad)
    assert given.grad.dtype == getattr(paddle, dtype) and layer.weight.main_grad.dtype == paddle.float32
    # nvfp4 rounds the saved input to its dtype before it rotates it, which can move a code.
    for found, expected in ((given.grad, dx), (layer.weight.main_grad, dw), (layer.bias.main_grad, dbias)):
        assert reference.relative_error(array(found), expected) < (0.05 if recipe == "nvfp4" else 2**-8)


@every_recipe
def test_changed_weights_are_never_stale(recipe):
    x, layer = normal(4, 120), make(recipe, normal(120, 15))
    optimizer = paddle.optimizer.SGD(1.0, parameters=layer.parameters())
    for change in (
        optimizer.step,
        lambda: layer.weight.set_value(100 * normal(120, 15, seed=1)),
        lambda: layer.set_state_dict(make(recipe, normal(120, 15, seed=2) / 100).state_dict()),
    ):
        step(layer, x, normal(4, 15))
        change()
        assert_array_equal(
            array(layer(tensor(x))), array(make(recipe, array(layer.weight), array(layer.bias))(tensor(x)))
        )


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * 4096


@pytest.mark.parametrize("recipe", ["fp4", "off"])
def test_losses_kept_alive_hold_no_activations(recipe):
    layer, losses = make(recipe, normal(1024, 4)), []
    values = tensor(normal(512, 1024))

    def train(steps):
        for _ in range(steps):
            losses.append(layer(values + 1).sum())
            losses[-1].backward()
        return resident_bytes()

    start = train(20)
    # The smallest saved activation, 0.3 MB, would add up to 60 MB.
    assert train(200) - start < 20e6


def test_a_saved_bf16_activation_takes_at_most_0_6_bytes_a_value():
    layer, sizes = fp4.Linear(4096, 8).to(dtype="bfloat16"), []

    def measure(t):
        sizes.append(0 if t.name == layer.weight.name else t.numpy().nbytes)
        return t

    with paddle.autograd.saved_tensors_hooks(measure, lambda t: t):
        layer(tensor(normal(64, 4096), "bfloat16"))
    assert 0.5 < sum(sizes) / (64 * 4096) <= 0.6


@every_recipe
def test_return_residual(recipe):
    values, w, grad, other = normal(2, 5, 120), normal(120, 15), normal(2, 5, 15), normal(2, 5, 120, seed=1)
    expected, layer, x = (
        step(make(recipe, w), values, grad),
        make(recipe, w, return_residual=True),
        tensor(values, grad=True),
    )
    y, residual = layer(x)
    paddle.autograd.backward([y, residual], [tensor(grad), tensor(other)])
    assert_array_equal(array(residual), values)
    assert_allclose(array(x.grad), expected[1] + other, atol=1e-6)
    assert layer(tensor(values))[1].stop_gradient


def test_a_second_backward_is_an_error_and_not_a_crash():
    layer, x = make("fp4", normal(120, 15)), tensor(normal(4, 120), grad=True)
    loss = layer(x).sum()
    loss.backward(retain_graph=True)
    with pytest.raises((RuntimeError, OSError), match="call backward once"):
        loss.backward()


PARALLEL = {
    "ColumnParallelLinear": meta_parallel,
    "RowParallelLinear": meta_parallel,
    "ColumnSequenceParallelLinear": sequence_parallel_utils,
    "RowSequenceParallelLinear": sequence_parallel_utils,
}


@pytest.mark.parametrize("name", PARALLEL)
def test_parallel_layers_work_alone_without_fleet(name):
    x, w, grad = normal(3, 2, 120), normal(120, 15), normal(3, 2, 15)
    layer = make("fp4", w, cls=getattr(fp4, name), has_bias=True)
    assert isinstance(layer, getattr(PARALLEL[name], name)) and list(layer.state_dict()) == ["weight", "bias"]
    for found, expected in zip(step(layer, x, grad), step(make("fp4", w), x, grad), strict=True):
        assert_array_equal(found, expected)


def test_flags_are_read_when_a_layer_is_built(monkeypatch):
    before = fp4.Linear(4, 4)
    monkeypatch.setenv("FLAGS_FP4_RECIPE", "fp8")
    assert [layer.recipe.name for layer in (before, fp4.Linear(4, 4), fp4.Linear(4, 4, recipe="off"))] == [
        "fp4",
        "fp8",
        "off",
    ]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: fp4.Linear(4, 4, recipe="int4"), "recipe='int4'.*fp4, fp8"),
        (lambda: fp4.Linear(4, 4, recipe=4), "recipe=4 is not a recipe"),
        (lambda: fp4.Linear(0, 4), "in_features=0"),
        (lambda: fp4.ColumnParallelLinear(4, 4, backend="nccl"), "backend='nccl'.*collective"),
        (lambda: fp4.ColumnSequenceParallelLinear(4, 4, gather_output=True), "gather_output=True"),
        (lambda: fp4.RowSequenceParallelLinear(4, 4, input_is_parallel=False), "input_is_parallel=False"),
        (lambda: fp4.Linear(4, 4)(paddle.ones([2, 5])), r"x has shape \[2, 5\] and weight \[4, 4\]"),
        (lambda: fp4.Linear(4, 4)(paddle.ones([2, 4], "int64")), "x has dtype int64"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
