"""GEMMs large enough for the int8 path. On a CPU without VNNI they check the float32 one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from paddle_fp4.core.operand import Operand, gemm
from tests import reference
from tests.numpy_ops import NumpyOps, numpy_dtype

ROWS, COLS, DEPTH = 70, 130, 1008
OPS = NumpyOps()


def operand(values, encoding, rough=False):
    """Return the operand, and the float64 values that it holds."""
    if encoding is None:
        values = values.astype(numpy_dtype("bfloat16"))
        return Operand(values, DEPTH), values.astype(np.float64)
    codes = reference.to_codes(values, encoding)
    return Operand(codes, DEPTH, encoding, rough=rough), reference.code_values(encoding)[codes].astype(
        np.float64
    )


def draw(kind, rows):
    random = np.random.default_rng(rows)
    values = random.choice(reference.code_values("e2m1"), (rows, DEPTH)) / 256
    if kind == "outliers":
        values[::3, 5], values[1::7, 900] = 1.75, -0.4375
    if kind == "wide":  # one row, which sampling passes over, fits no two rows of integers
        values[1, :3] = 448, 2**-9, 1.875
    if kind == "zeros":
        values[::2] = 0
    if kind == "extremes":
        values[:] = np.where(random.random((rows, 1)) < 0.5, 127, -127.5)
    if kind == "normal":
        values = random.standard_normal((rows, DEPTH))
    return values


KINDS = ["codes", "outliers", "wide", "zeros", "extremes", "normal"]


@pytest.mark.parametrize("encoding", ["e4m3", None])
@pytest.mark.parametrize("left", KINDS)
@pytest.mark.parametrize("right", KINDS)
def test_products_are_exact_to_float32(encoding, left, right):
    (a, a_values), (b, b_values) = operand(draw(left, ROWS), encoding), operand(draw(right, COLS), encoding)
    error = np.abs(gemm(OPS, a, b, "float32") - a_values @ b_values.T)
    assert (error <= 2**-19 * np.abs(a_values) @ np.abs(b_values.T)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, 1e-30])
def test_values_beyond_the_integers_range(value):
    values = draw("codes", ROWS)
    values[3] = value
    (a, a_values), (b, b_values) = operand(values, None), operand(np.abs(draw("codes", COLS)) + 1, None)
    assert_allclose(gemm(OPS, a, b, "float32")[3], (a_values @ b_values.T)[3], rtol=1e-5)


@pytest.mark.parametrize("freedom", [100, 3, 1])
def test_a_rough_row_moves_by_at_most_a_64th_whole_or_in_chunks(freedom):
    a, values = operand(np.random.default_rng(0).standard_t(freedom, (ROWS, DEPTH)), "e5m2", rough=True)
    identity, _ = operand(np.eye(DEPTH), "e4m3")
    found = gemm(OPS, a, identity, "float32")
    assert (np.linalg.norm(found - values, axis=1) <= np.linalg.norm(values, axis=1) / 64).all()
    assert_array_equal(gemm(OPS, a.slice_rows(9, 10), identity, "float32"), found[9:10])
