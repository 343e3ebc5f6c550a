"""What Paddle's autograd and hooks may do to a layer: the result is right, or an error says why not."""

from functools import partial

import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle.distributed.fleet.utils import recompute

import paddle_fp4 as fp4
from tests import reference
from tests.tensors import RECIPES, array, normal, run_backward, stride_kernels, tensor

ERRORS = RuntimeError, OSError  # Paddle wraps what backward raises
CALLS = {
    **{
        name: lambda x, w, name=name: with_weight(fp4.Linear(16, 16, bias_attr=False, recipe=name), w)(x)
        for name in RECIPES
    },
    "mlp": lambda x, w: mlp_with_weight(w)(x),
    "eval mlp": lambda x, w: mlp_with_weight(w).eval()(x),
    "matmul": fp4.matmul,
    "fake_quantize": lambda x, w: x @ fp4.fake_quantize(w, dge=True),
}


def with_weight(layer, weight):
    layer.weight = weight
    return layer


def mlp_with_weight(weight):
    mlp = fp4.MLP(16, 16, bias1=False, bias2=False, recipe="off", checkpoint_lvl=2)
    mlp.fc2.weight.stop_gradient = True
    with_weight(mlp.fc1, weight)
    return mlp


def gradients(call, change):
    paddle.seed(0)
    leaf, weight = tensor(normal(2, 3, 16), grad=True), paddle.nn.Linear(16, 16).weight
    y = call(x := leaf * 1.5, weight)
    with paddle.no_grad():
        change(x, weight)
    run_backward(y, normal(2, 3, 16, seed=1))
    return array(leaf.grad), array(weight.grad)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("change", [lambda x, w: x.scale_(10), lambda x, w: w.scale_(10)], ids=["x", "w"])
def test_an_in_place_change_is_an_error_or_harmless(name, change):
    expected = gradients(CALLS[name], lambda x, w: None)
    try:
        found = gradients(CALLS[name], change)
    except ERRORS as error:
        assert "in-place" in str(error) or "inplace" in str(error)
    else:
        for a, b in zip(found, expected, strict=True):
            assert_array_equal(a, b)


def test_adding_into_a_returned_residual_is_an_error_where_the_input_is_saved():
    layer = fp4.Linear(16, 16, recipe="off", return_residual=True)
    y, residual = layer(tensor(normal(3, 16), grad=True) * 2)
    with pytest.raises(ERRORS, match="changed by an in-place operation"):
        residual.add_(y).sum().backward()


@pytest.mark.parametrize("name", ["fp4", "off", "mlp", "matmul"])
def test_create_graph_gives_the_gradient_but_refuses_a_second_derivative(name):
    def first(create_graph):
        paddle.seed(0)
        x, weight = tensor(normal(3, 16), grad=True), paddle.nn.Linear(16, 16).weight
        y = CALLS[name](x, weight)
        return paddle.grad(y.square().sum(), [x, weight], create_graph=create_graph)[0]

    assert_array_equal(array(first(True)), array(first(False)))
    with pytest.raises(ERRORS, match="no second derivatives"):
        first(True).square().sum().backward()


def test_a_static_graph_is_refused_with_the_way_round(tmp_path):
    spec = [paddle.static.InputSpec([None, 16])]
    for layer in (fp4.Linear(16, 4), fp4.MLP(16, 4)):
        with pytest.raises(Exception, match="dynamic mode only"):
            paddle.jit.save(layer, str(tmp_path / "model"), input_spec=spec)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_linear_is_a_leaf_and_keeps_its_state_keys(recipe):
    model = paddle.nn.Sequential(fp4.Linear(16, 16, recipe=recipe))
    state = {"fp8": ["input.amax_bits", "gradient.amax_bits"], "nvfp4": ["seed.counter"]}
    state["nvfp4_qat"] = ["input.amax_bits"]
    keys = [f"0.fp4_state.{key}" for key in state.get("fp8" if recipe == "msamp" else recipe, [])]
    assert list(model.to(dtype="bfloat16").state_dict()) == ["0.weight", "0.bias", *keys]
    assert all("int" in str(buffer.dtype) for buffer in model.buffers()) and len(model.buffers()) == len(keys)
    assert not model[0].sublayers()
    if recipe != "off":
        model[0].weight.stop_gradient = True
        fp4.freeze(model)
        assert not model[0].sublayers() and "0.packed_weight.codes" in model.state_dict()


def mlp_results(prepare, activation, forward=lambda mlp, x: mlp(x)):
    paddle.seed(0)
    mlp, x = fp4.MLP(16, 24, activation=activation, recipe="off"), tensor(normal(2, 3, 16), grad=True)
    prepare(mlp)
    if hasattr(mlp.fc1, "weight_g"):  # as a step would, so that the weight has to be computed again
        mlp.fc1.weight_g.set_value(2 * mlp.fc1.weight_g)
    run_backward(y := forward(mlp, x), normal(2, 3, 16))
    return [array(t) for t in (y, x.grad, *(parameter.grad for parameter in mlp.parameters()))]


HOOKS = {
    "weight_norm": lambda mlp: [paddle.nn.utils.weight_norm(layer) for layer in (mlp.fc1, mlp.fc2)],
    "first input": lambda mlp: mlp.fc1.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2),
    "first output": lambda mlp: mlp.fc1.register_forward_post_hook(lambda _, inputs, y: y * 2),
    "second input": lambda mlp: mlp.fc2.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2,)),
    "second output": lambda mlp: mlp.fc2.register_forward_post_hook(
        lambda _, inputs, y: y * inputs[0].mean()
    ),
}


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@pytest.mark.parametrize("hooks", HOOKS)
def test_an_mlp_runs_its_linears_hooks(activation, hooks):
    functional = paddle.nn.functional
    between = functional.swiglu if activation == "swiglu" else lambda h: functional.gelu(h, approximate=True)
    expected = mlp_results(HOOKS[hooks], activation, lambda mlp, x: mlp.fc2(between(mlp.fc1(x))))
    for found, wanted in zip(mlp_results(HOOKS[hooks], activation), expected, strict=True):
        assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("hooks", HOOKS)
def test_an_mlp_with_hooks_can_be_recomputed(hooks):
    again = mlp_results(HOOKS[hooks], "swiglu", lambda mlp, x: recompute(mlp, x, use_reentrant=False))
    for found, wanted in zip(again, mlp_results(HOOKS[hooks], "swiglu"), strict=True):
        assert_array_equal(found, wanted)


def test_an_mlp_runs_a_linear_that_has_a_forward_of_its_own():
    def double(mlp):
        mlp.fc1.forward = lambda x: 2 * mlp.fc1.project(x)

    for found, wanted in zip(
        mlp_results(double, "gelu"), mlp_results(HOOKS["first output"], "gelu"), strict=True
    ):
        assert_array_equal(found, wanted)


@pytest.mark.parametrize("name", ["off", "eval mlp", "matmul"])
def test_a_strided_input_survives_recompute(kernels, name):
    def weight_gradient(wrap):
        paddle.seed(0)
        x, weight = tensor(normal(16, 5), grad=True), paddle.nn.Linear(16, 16).weight
        run_backward(wrap(lambda x: CALLS[name]((2 * x).T, weight), x), normal(5, 16))
        return array(weight.grad)

    assert_array_equal(
        weight_gradient(partial(recompute, use_reentrant=False)), weight_gradient(lambda f, x: f(x))
    )


def errors(layer, size=1, loss_scale=1):
    """Those of the output and the input's gradient, against the unquantized ones."""
    x, grad = tensor(normal(1024, 128, seed=99) * size, grad=True), normal(1024, 32, seed=99) * loss_scale
    run_backward(y := layer(x), grad)
    weight = array(layer.weight)
    return reference.relative_error(array(y), array(x) @ weight), reference.relative_error(
        array(x.grad), grad @ weight.T
    )


def used(recipe, sizes):
    paddle.seed(0)
    layer = fp4.Linear(128, 32, bias_attr=False, recipe=recipe)
    for step, (rows, size) in enumerate(sizes):
        run_backward(layer(tensor(normal(rows, 128, seed=step) * size)), normal(rows, 32, seed=step) * size)
    return layer


@pytest.mark.parametrize(
    "past, mode, now",
    [
        ([(64, 1)] * 20, "eval", {"size": 4}),
        ([(64, 1)] * 20, "train", {"size": 20}),
        ([(64, 1)] * 20, "train", {"loss_scale": 2}),
        ([(64, 1)] * 20, "train", {"size": 1e-5, "loss_scale": 1e-9}),
        ([(0, 1)] * 16 + [(1, 0.01)], "train", {}),
    ],
)
def test_fp8_after_any_past_is_as_good_as_a_fresh_layer(kernels, past, mode, now):
    layer = getattr(used("fp8", past), mode)()
    fresh = with_weight(used("fp8", []), layer.weight)
    assert_allclose(errors(layer, **now), errors(fresh, **now), rtol=0.05)


def test_empty_calls_leave_the_history_alone_and_msamp_keeps_its_clipping():
    state = used("fp8", [(4, 1)] + [(0, 1)] * 16).fp4_state
    assert len(state.input.amax_history) == len(state.gradient.amax_history) == 1
    assert errors(used("msamp", [(64, 1)] * 20), size=20)[0] > 0.8


@pytest.mark.parametrize("recipe", RECIPES)
def test_everything_works_without_stride_kernels(kernels, recipe):
    def results():
        paddle.seed(0)
        model = paddle.nn.Sequential(fp4.Linear(112, 16, recipe=recipe), fp4.MLP(16, 24, recipe=recipe))
        x = tensor(normal(2, 3, 112), grad=True)
        run_backward(y := model(x), normal(2, 3, 16))
        if recipe != "off":
            model[0].weight.stop_gradient = True
            fp4.freeze(model)
        return [array(t) for t in (y, x.grad, model(x))]

    expected = results()
    with stride_kernels(False):
        for found, wanted in zip(results(), expected, strict=True):
            assert_array_equal(found, wanted)
