"""A token that is loud in one operand of the weight gradient adds no error to the other tokens' share."""

import numpy as np
import paddle
import pytest

import paddle_fp4 as fp4
from paddle_fp4.core import linear
from paddle_fp4.core.layer import BackwardArgs, ForwardArgs, LayerConfig
from paddle_fp4.core.quantize import Noise
from paddle_fp4.ops import ops_for
from tests import reference
from tests.reference import relative_error
from tests.tensors import array, normal, rounded, run_backward, tensor

# Large enough for a CPU to multiply in int8.
TOKENS, WIDTH = 256, 128
# Which tokens, and what their inputs and gradients are multiplied by.
KINDS = {
    "padding": (np.arange(TOKENS) % 32 >= 20, 1000, 0),
    "mostly padding": (np.arange(TOKENS) % 32 >= 5, 100, 0),
    "a first token": (np.s_[::64], 50, 1 / 50),
    "a very loud token": (np.s_[::64], 1000, 1 / 1000),
    "two massive channels": (np.s_[::64], np.where(np.arange(WIDTH) < 2, 1000, 1), 1 / 1000),
    "a loud gradient": (np.s_[::64], 1 / 100, 100),
    "no input": (np.s_[::64], 0, 1000),
}
RECIPES = ["fp4:dge=0", "fp8", "mxfp4", "nvfp4", "nvfp4:activation=0", "nvfp4:weight=0", "nvfp4_qat"]
NVFP4_ERROR = 0.23  # it is 0.19 on tokens that are all alike


def problem(kind):
    x, grad = normal(TOKENS, WIDTH), normal(TOKENS, WIDTH, seed=1)
    if kind is not None:
        tokens, input_factor, gradient_factor = KINDS[kind]
        x[tokens] *= input_factor
        grad[tokens] *= gradient_factor
    return x, grad


def weight_gradient(recipe, x, grad, dtype="float32"):
    paddle.seed(0)
    layer = fp4.Linear(x.shape[1], grad.shape[1], recipe=recipe).to(dtype=dtype)
    run_backward(layer(tensor(x, dtype)), grad)
    return array(layer.weight.grad)


@pytest.mark.parametrize("recipe", [*RECIPES, "msamp:dge=0:clip=1"])
def test_the_error_stays_the_recipes_usual_one(kernels, recipe):
    def error(kind):
        x, grad = problem(kind)
        return relative_error(weight_gradient(recipe, x, grad), x.T @ grad)

    usual = error(None)
    errors = {kind: error(kind) for kind in KINDS}
    assert max(errors.values()) < 1.15 * usual, (usual, errors)


@pytest.mark.parametrize("recipe", RECIPES)
def test_massive_channels_keep_their_own_rows_of_the_gradient(recipe):
    x, grad = problem("two massive channels")
    assert relative_error(weight_gradient(recipe, x, grad)[:2], (x.T @ grad)[:2]) < 0.3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("sizes", [(1, 1), (12, 1e-3), (1e-3, 1e3)], ids=str)
def test_16_bit_operands_at_the_ends_of_float16s_range(kernels, dtype, sizes):
    x, grad = (rounded(m * size, dtype) for m, size in zip(problem("padding"), sizes, strict=True))
    assert relative_error(weight_gradient("nvfp4", x, grad, dtype), x.T @ grad) < NVFP4_ERROR


@pytest.mark.parametrize("sizes", [(1e-25, 1e25), (1e30, 1e-36), (1e-15, 1e-15)], ids=str)
def test_operands_of_any_two_sizes(kernels, sizes):
    x, grad = (m * np.float32(size) for m, size in zip(problem("a first token"), sizes, strict=True))
    assert relative_error(weight_gradient("nvfp4", x, grad), x.T.astype(np.float64) @ grad) < NVFP4_ERROR


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("side", [0, 1], ids=["input", "gradient"])
def test_a_non_finite_value_beside_a_zero_row_reaches_the_gradient(kernels, recipe, bad, side):
    operands = problem(None)
    operands[side][7, 3], operands[1 - side][7] = bad, 0
    assert not np.isfinite(weight_gradient(recipe, *operands)).all()


def test_linears_that_share_an_input_each_balance_it_by_their_own_gradient(kernels):
    """As with q and v: a first token has no gradient through the one, and a full one through the other."""
    x, quiet = problem("a very loud token")
    grads = [quiet, normal(TOKENS, WIDTH, seed=2), problem("padding")[1]]
    ops, config = ops_for(tensor(x)), LayerConfig(fp4.Recipe.preset("nvfp4"))
    linears = [ForwardArgs(config, tensor(normal(WIDTH, WIDTH)))] * len(grads)
    saved = linear.forward(ops, tensor(x), linears, "float32").saved
    noise = Noise(paddle.to_tensor([5], "int64"))
    result = linear.backward(ops, saved, [BackwardArgs(config, tensor(grad), noise=noise) for grad in grads])
    for grad_weight, grad in zip(result.grad_weights, grads, strict=True):
        assert relative_error(array(grad_weight), x.T @ grad) < NVFP4_ERROR


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_padding_leaves_a_fused_mlps_gradients_alone(kernels, activation, level):
    x, grad = problem(None)
    padding = KINDS["padding"][0]
    grad[padding] = 0

    def gradients(loudness):
        paddle.seed(0)
        mlp = fp4.MLP(WIDTH, 64, activation=activation, recipe="nvfp4", checkpoint_lvl=level)
        run_backward(mlp(tensor(x * np.where(padding, loudness, 1)[:, None])), grad)
        return [array(parameter.grad) for parameter in mlp.parameters()]

    for found, expected in zip(gradients(5), gradients(0), strict=True):
        assert relative_error(found, expected) < 0.01


@pytest.mark.parametrize("packed", [False, True])
def test_each_stacked_expert_balances_its_own_tokens(kernels, packed):
    counts, layer = [TOKENS, 0, TOKENS], fp4.GroupedLinear(3, WIDTH, WIDTH, "nvfp4")
    problems = [problem("padding"), problem("a first token")]
    x, grad = (np.concatenate(parts) for parts in zip(*problems, strict=True))
    rows = fp4.quantize(tensor(x), "nvfp4", scaling="pow2") if packed else tensor(x)
    run_backward(layer(rows, counts), grad)
    found = array(layer.weight.grad)
    assert not found[1].any()
    for own, (x, grad) in zip(found[::2], problems, strict=True):
        assert relative_error(own, x.T @ grad) < NVFP4_ERROR


def test_the_factors_follow_their_formula(kernels):
    amaxes = np.exp2(np.random.default_rng(0).uniform(-120, 120, (2, 500))).astype(np.float32)
    amaxes[:, :8] = [[0, 1, 0, np.nan, 0, 1, 3, 1], [1, 0, 0, 0, np.nan, np.nan, 6, 0.5]]
    inputs = dict(
        zip(["input_amaxes", "gradient_amaxes"], map(paddle.to_tensor, amaxes.view(np.int32)), strict=True)
    )
    out = ops_for(inputs["input_amaxes"]).run("balance", inputs)
    for name, expected in zip(
        ["input_factors", "gradient_factors"], reference.token_factors(*amaxes), strict=True
    ):
        np.testing.assert_array_equal(out[name].numpy(), expected)
