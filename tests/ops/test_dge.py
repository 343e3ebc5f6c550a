import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import paddle_fp4 as fp4
from tests import reference
from tests.tensors import array, normal, run_backward, tensor

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("k, limit", [(5.0, 3.0), (3, 10), (1, 3)])
def test_it_follows_the_formula(k, limit):
    scaled = np.linspace(-7, 7, 14001, dtype=np.float32)
    assert_allclose(array(fp4.dge(tensor(scaled), k, limit)), reference.dge(scaled, k, limit), rtol=1e-5)


def test_known_values():
    points = {
        0: 0.2,
        1.5: 0.2,
        -6: 0.2,
        6.0000005: 0.2,
        0.25: 3,
        -2.5: 3,
        5: 3,
        6.01: 0,
        np.inf: 0,
        np.nan: np.nan,
    }
    assert_allclose(array(fp4.dge(tensor(list(points)))), list(points.values()), rtol=1e-6)


@pytest.mark.parametrize("granularity", ["tensor", "token", "channel"])
@pytest.mark.parametrize("dge", [False, True])
@pytest.mark.parametrize("size", [1, 1e-12])
def test_fake_quantize(granularity, dge, size):
    values, grad = normal(30, 40) * np.float32(size), normal(30, 40, seed=1)
    x = tensor(values.reshape(5, 6, 40), grad=True)
    y = fp4.fake_quantize(x, granularity=granularity, dge=dge)
    run_backward(y, grad.reshape(5, 6, 40))
    expected = reference.quantize(values, granularity=granularity)
    scales = expected.scales[:, None] if granularity == "token" else expected.scales
    assert_array_equal(array(y).reshape(30, 40), expected.values)
    assert_allclose(
        array(x.grad).reshape(30, 40), grad * (reference.dge(values / scales) if dge else 1), rtol=1e-5
    )
    assert (array(x.grad) != 0).all(), "a group's largest value must keep its gradient"


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="dge=True needs format='e2m1'"):
        fp4.fake_quantize(tensor([1]), "nvfp4", dge=True)
    with pytest.raises(ValueError, match="k=0 is not a positive"):
        fp4.dge(tensor([1]), k=0)
