import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose

import paddle_fp4 as fp4
from tests import reference
from tests.tensors import array, normal, rounded, run_backward, tensor

pytestmark = pytest.mark.usefixtures("kernels")
KINDS = [
    None,
    {"granularity": "token"},
    {"granularity": "channel", "format": "e1m2"},
    {"granularity": "tensor", "format": "e5m2"},
    {"granularity": "token", "format": "e4m3", "clip": 0.9},
    {"granularity": "channel", "clip": 0.9},
    {"format": "mxfp4"},
    {"format": "nvfp4", "granularity": "tile"},
]


def side(values, options):
    if options is None:
        return tensor(values), values
    return fp4.quantize(tensor(values), **options), reference.quantize(values, **options).values


@pytest.mark.parametrize("left", KINDS)
@pytest.mark.parametrize("depth", [17, 48])
def test_any_two_kinds_multiply_as_their_values(left, depth):
    (a, a_values), bias = side(normal(21, depth), left), normal(15)
    for right in KINDS:
        b, b_values = side(normal(depth, 15), right)
        assert_allclose(array(fp4.matmul(a, b, tensor(bias))), a_values @ b_values + bias, atol=2e-5)


@pytest.mark.parametrize("outlier", [10, 1e4, 1e12])
@pytest.mark.parametrize("density", [1, 0.005])
def test_folded_outliers_never_saturate(outlier, density):
    x = normal(4, 1000) * (np.random.default_rng(0).random((4, 1000)) < density)
    x[:, 7] = outlier
    # The identity shows the operand itself. e4m3 rounds by at most 2^-4.
    found = array(fp4.matmul(fp4.quantize(tensor(x), clip=0.99), paddle.eye(1000)))
    assert_allclose(found[:, 7], outlier, rtol=2**-4)
    assert reference.relative_error(found, reference.quantize(x.astype(np.float32), clip=0.99).values) < 2**-4


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-6), ("bfloat16", 2**-8), ("float16", 2**-11)])
@pytest.mark.parametrize("leading", [(), (0,), (3, 2), (2, 1, 3)])
def test_shapes_and_dtypes(dtype, tolerance, leading):
    a, b = rounded(normal(*leading, 17), dtype), rounded(normal(17, 5), dtype)
    y = fp4.matmul(tensor(a, dtype), tensor(b, dtype))
    assert y.dtype == getattr(paddle, dtype)
    assert_allclose(array(y), a @ b, rtol=tolerance, atol=1e-5)


def test_gradients_reach_plain_arguments():
    a, b, grad = normal(2, 3, 17), normal(17, 5), normal(2, 3, 5)
    x, w, bias = tensor(a, grad=True), tensor(b, grad=True), tensor(normal(5), grad=True)
    run_backward(fp4.matmul(x, fp4.quantize(w, granularity="channel"), bias), grad)
    assert w.grad is None
    assert_allclose(array(x.grad), grad @ reference.quantize(b, granularity="channel").values.T, atol=1e-5)
    assert_allclose(array(bias.grad), grad.sum((0, 1)), atol=1e-5)
    run_backward(fp4.matmul(tensor(a), w), grad)
    assert_allclose(array(w.grad), a.reshape(6, 17).T @ grad.reshape(6, 5), atol=1e-5)


@pytest.mark.parametrize(
    "b, bias, message",
    [
        (paddle.ones([4, 5]), None, r"a has shape \[2, 3\] and b \[4, 5\]"),
        (paddle.ones([3]), None, "b has shape.*must be a matrix"),
        (paddle.ones([3, 5]), paddle.ones([4]), r"bias has shape \[4\]. It must be \[5\]"),
        (paddle.ones([3, 5], "int64"), None, "b has dtype int64"),
    ],
)
def test_bad_arguments_are_named(b, bias, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fp4.matmul(paddle.ones([2, 3]), b, bias)
