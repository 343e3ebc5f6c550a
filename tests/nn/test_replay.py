"""A layer's passes are traced once and replayed."""

import copy
import gc
import pickle
from typing import Any, NamedTuple

import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import paddle_fp4 as fp4
from paddle_fp4.core import linear
from paddle_fp4.core.layer import BackwardArgs, ForwardArgs, Needs
from paddle_fp4.core.quantize import Noise
from paddle_fp4.core.tracing import programs
from paddle_fp4.core.tracing.tracer import TOKENS, Tracer
from paddle_fp4.ops import ops_for
from tests.tensors import RECIPES, array, normal, run_backward, tensor


@pytest.fixture
def ops():
    ops = ops_for(paddle.ones([1]))
    ops.programs.clear()
    return ops


@pytest.mark.parametrize("recipe", RECIPES)
def test_two_programs_serve_every_number_of_tokens(ops, recipe):
    layer = fp4.Linear(200, 24, recipe=recipe)
    config, needs = layer.fp4_config, Needs(bias=True)
    # The sample sizes and their paddings are among these.
    for rows in (3, 0, 1, 16, 33, 1009, 1024):
        x, grad = tensor(normal(rows, 200), grad=True), normal(rows, 24)
        noise = Noise(layer.fp4_state.seed.counter.clone()) if recipe == "nvfp4" else None
        args = ForwardArgs(config, layer.weight, layer.bias, needs)
        (y,), saved, _ = linear.forward(ops, x, [args], "float32")
        result = linear.backward(ops, saved, [BackwardArgs(config, tensor(grad), needs, noise=noise)])
        expected = y, result.grad_input, *result.grad_weights, *result.grad_biases
        layer.clear_gradients(set_to_zero=False)
        run_backward(y := layer(x), grad)
        for found, wanted in zip((y, x.grad, layer.weight.grad, layer.bias.grad), expected, strict=True):
            assert_array_equal(array(found), array(wanted))
    assert len(ops.programs) == 2


def test_layers_of_one_shape_share_their_programs_and_run_no_op_by_itself(ops, monkeypatch):
    frozen = paddle.nn.Sequential(*(fp4.Linear(16, 16) for _ in range(3)))
    for layer in frozen:
        layer.weight.stop_gradient = True
    fp4.freeze(frozen)
    model = paddle.nn.Sequential(frozen, *(fp4.MLP(16, 32, activation="swiglu") for _ in range(3)))
    monkeypatch.setattr(ops, "run", None)
    model(tensor(normal(2, 5, 16), grad=True)).sum().backward()
    assert len(ops.programs) == 4


def test_the_cache_is_bounded(ops, monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 3)
    first, x = fp4.Linear(8, 1), tensor(normal(4, 8), grad=True)
    y = first(x)
    for width in range(2, 9):
        fp4.Linear(8, width)(x)
    assert len(ops.programs) == 3
    gc.collect()
    assert sum(type(x) is Tracer and x._program is not None for x in gc.get_objects()) == 0
    y.sum().backward()
    assert_array_equal(array(first(x)), array(y))


class Pair(NamedTuple):
    rows: Any
    other: Any


def test_only_the_rows_of_a_named_field_may_change_without_a_new_trace(ops):
    traced = []

    def cast(ops, pair, dtype):
        traced.append(dtype)
        return Pair(*(x and ops.run("evaluate", {"x": x}, values=True, dtype=dtype)["out"] for x in pair))

    def is_traced_again(rows, other, dtype="bfloat16"):
        count, pair = len(traced), Pair(*(shape and paddle.ones(shape) for shape in (rows, other)))
        result = programs.run_traced(ops, cast, {"pair": pair, "dtype": dtype}, {"rows": 1})
        assert type(result) is Pair and result.rows.dtype == getattr(paddle, dtype)
        assert [None if x is None else list(x.shape) for x in result] == [rows, other]
        return len(traced) > count

    assert is_traced_again([3, 8], [2, 4])
    assert not is_traced_again([5, 8], [2, 4])
    assert is_traced_again([5, 16], [2, 4])
    assert is_traced_again([5, 8], [3, 4])
    assert is_traced_again([5, 8], None)
    assert is_traced_again([5, 8], [2, 4], "float16")


def test_an_assigned_recipe_takes_effect():
    layer, x = fp4.Linear(8, 4), normal(3, 8)
    layer(tensor(x))
    layer.recipe = fp4.Recipe.preset("off")
    assert_allclose(array(layer(tensor(x))), x @ array(layer.weight), atol=1e-6)


@pytest.mark.parametrize("use", [bool, lambda n: n == 0, lambda n: n % 16, lambda n: n > 256, int])
def test_a_step_cannot_branch_on_the_number_of_tokens(use):
    with pytest.raises(TypeError):
        use(TOKENS)


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_layer_and_a_packed_tensor_can_be_copied(twin):
    layer, x = fp4.Linear(8, 4, recipe="fp8"), tensor(normal(3, 8))
    y, packed = layer(x), fp4.quantize(x)
    other = twin(layer)
    assert_array_equal(array(other(x)), array(y))
    assert (other.state_dict()["fp4_state.input.amax_bits"].numpy() >= 0).sum() == 2
    assert len(layer.fp4_state.input.amax_history) == 1
    assert_array_equal(array(twin(packed).dequantize()), array(packed.dequantize()))
