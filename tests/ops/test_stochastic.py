"""Stochastic rounding and the Hadamard transform."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import paddle_fp4 as fp4
from paddle_fp4.core.source import Source
from paddle_fp4.ops import ops_for
from tests import reference
from tests.tensors import array, normal, tensor

FOUR_BIT = ["e2m1", "e1m2", "mxfp4", "nvfp4"]


def codes(x, format="e2m1", **options):
    return fp4.quantize(tensor(x), format, rounding="stochastic", **options).codes.numpy()


@pytest.mark.parametrize("format", FOUR_BIT)
def test_rounding_is_unbiased(kernels, format):
    top, draws = 7 if format == "e1m2" else 6, 20000
    row = np.linspace(-top, top, 32, dtype=np.float32) * 0.97
    row[::16] = top  # every block's scale is 1
    samples = array(
        fp4.quantize(tensor(np.tile(row, (draws, 1))), format, rounding="stochastic", seed=5).dequantize()
    )
    grid = np.unique(reference.code_values("e1m2" if format == "e1m2" else "e2m1"))
    low, high = grid[np.searchsorted(grid, row, "right") - 1], grid[np.searchsorted(grid, row)]
    assert (np.isclose(samples, low) | np.isclose(samples, high)).all()
    deviation = np.sqrt((row - low) * (high - row) / draws)
    assert (np.abs(samples.mean(0, np.float64) - row) <= 4 * deviation + 1e-6).all()


def test_neighbours_and_steps_are_independent():
    x = np.full((512, 513), 0.25, np.float32)
    x[:, -1] = 6

    def ups(seed):
        return array(fp4.quantize(tensor(x), rounding="stochastic", seed=seed).dequantize())[:, :-1] * 4 - 1

    first = ups(7)
    for other in (np.roll(first, 1, 0), np.roll(first, 1, 1), np.roll(first, 2, 1), ups(8)):
        assert abs((first * other).mean()) < 4 / 512


@pytest.mark.parametrize("format", [*FOUR_BIT, "e4m3"])
@pytest.mark.parametrize("seed", [0, -3, 2**62 + 11])
def test_both_paths_draw_the_same_bits(monkeypatch, format, seed):
    native = codes(normal(9, 2111), format, seed=seed)
    monkeypatch.setenv("PADDLE_FP4_KERNELS", "portable")
    assert_array_equal(codes(normal(9, 2111), format, seed=seed), native)


def test_paddles_generator_seeds_it():
    x = normal(4, 64)
    paddle.seed(3)
    first, second = codes(x), codes(x)
    paddle.seed(3)
    assert_array_equal(codes(x), first)
    assert (first != second).any()


def rotate(x):
    return array(Source(tensor(x), "hadamard").evaluate(ops_for(tensor(x)))[0])


def test_the_transform_is_a_signed_hadamard_matrix(kernels):
    matrix = np.ones((1, 1))
    for _ in range(4):
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    found = rotate(np.eye(16)) * 4
    signs = found[:, :1]
    assert set(signs.flat) == {-1, 1}
    assert_array_equal(found, signs * matrix)


@pytest.mark.parametrize("depth", [16, 50, 1100])
def test_the_transform_leaves_a_product_unchanged(kernels, depth):
    a, b = normal(5, depth), normal(7, depth)
    assert_allclose(rotate(a) @ rotate(b).T, a @ b.T, atol=1e-4)
