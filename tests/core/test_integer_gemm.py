"""GEMMs large enough for the int8 path. On a CPU that has none, they check the floating-point one.

Each test runs on this CPU, and again on a stand-in for one with AVX-512 VNNI and BF16.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from harness.numpy_ops import NumpyOps, numpy_dtype
from paddle_fp4.core.devices import load_cpu
from tests import reference
from tests.core.onednn_stand_in import load_stand_in

# Ragged against every tile, with more than one block of each side.
ROWS, COLS, DEPTH = 71, 149, 1001
OPS = NumpyOps()


@pytest.fixture(autouse=True, params=["this CPU", "stand-in"])
def has_int8(request, monkeypatch):
    """Choose the device that `OPS` runs on, and return whether it multiplies in int8."""
    if request.param == "this CPU":
        return "int8" in load_cpu()
    monkeypatch.setitem(globals(), "OPS", load_stand_in().ops)
    return True


class Side:
    def __init__(self, values, encoding="e4m3", allows_rounding=False):
        self.encoding, self.allows_rounding = encoding, allows_rounding
        self.codes = reference.to_codes(values, encoding)
        self.values = reference.code_values(encoding)[self.codes].astype(np.float64)


def multiply(a, b, rows=slice(None), **options):
    options |= {
        "a_encoding": a.encoding,
        "b_encoding": b.encoding,
        "a_allows_rounding": a.allows_rounding,
        "b_allows_rounding": b.allows_rounding,
    }
    return OPS.run("gemm", {"a": a.codes[rows], "b": b.codes}, depth=a.codes.shape[1], **options)["out"]


def assert_exact(a, b):
    error = np.abs(multiply(a, b) - a.values @ b.values.T)
    assert (error <= 2**-19 * np.abs(a.values) @ np.abs(b.values.T)).all()


def draw(kind, rows):
    random = np.random.default_rng(rows)
    values = random.choice(reference.code_values("e2m1"), (rows, DEPTH)) / 256
    if kind == "outliers":  # 2% of the values, and all of one row
        chosen = (random.random(values.shape) < 0.02) | (np.arange(rows) == 4)[:, None]
        values[chosen] = random.standard_t(2, chosen.sum()) / 8
    if kind == "wide":  # a row that fits no two int8 rows, and that sampling passes over
        values[1] = random.standard_normal(DEPTH) * 2.0 ** random.integers(-9, 8, DEPTH)
    if kind == "zeros":
        values[::2] = 0
    if kind == "normal":
        values = random.standard_normal((rows, DEPTH))
    return values


KINDS = ["codes", "outliers", "wide", "zeros", "normal"]


@pytest.mark.parametrize("encoding", ["e4m3", "e5m2"])
@pytest.mark.parametrize("left", KINDS)
@pytest.mark.parametrize("right", KINDS)
def test_products_are_exact_to_float32(encoding, left, right):
    assert_exact(Side(draw(left, ROWS), encoding), Side(draw(right, COLS), encoding))


@pytest.mark.parametrize("allows_rounding", [False, True])
@pytest.mark.parametrize("left", [12, 16, 32, 64, 120])
@pytest.mark.parametrize("right", [12, 64, 120])
def test_products_of_one_sign_do_not_overflow(left, right, allows_rounding):
    def side(rows, size):
        values = np.where(np.arange(rows) % 2, size, -size)[:, None] * np.ones(DEPTH)
        values[:, 0] = 1  # so that `size` is the int8 value itself
        return values

    assert_exact(Side(side(ROWS, left)), Side(side(COLS, right), allows_rounding=allows_rounding))


def test_more_rows_than_one_block():
    assert_exact(Side(draw("outliers", 530)), Side(draw("outliers", 40)))


def test_remainders_and_sparse_values_in_every_tile():
    a, b = draw("outliers", 530), draw("outliers", 600)
    a[::9], b[::7] = draw("normal", 530)[::9], draw("normal", 600)[::7]
    assert_exact(Side(a), Side(b))


@pytest.mark.parametrize("encoding", ["e4m3", "e5m2"])
def test_every_code_at_every_step(encoding):
    """Each row has a run of consecutive codes of both signs, so the rows have all the steps."""
    values = reference.code_values(encoding)[:128]
    values = values[np.isfinite(values)]
    a = np.zeros((len(values), 512))
    for first in range(len(values)):
        run = values[first : first + 40]
        a[first, : 2 * len(run)] = [*run, *-run]
    left = Side(a, encoding)
    assert_array_equal(multiply(left, Side(np.eye(512))), left.values)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, 1e-30])
def test_bfloat16_values_beyond_the_integers_range(value):
    a, b = draw("codes", ROWS).astype(numpy_dtype("bfloat16")), Side(np.abs(draw("codes", COLS)) + 1)
    a[3] = value
    found = OPS.run("gemm", {"a": a, "b": b.codes}, b_encoding="e4m3", depth=DEPTH)["out"]
    assert_allclose(found[3], a[3].astype(np.float64) @ b.values.T, rtol=1e-5)


def gradient(freedom):
    return Side(np.random.default_rng(0).standard_t(freedom, (ROWS, DEPTH)), "e5m2", allows_rounding=True)


@pytest.mark.parametrize("freedom", [100, 3, 1])
def test_a_rounded_row_on_either_side_moves_by_at_most_a_64th(freedom, has_int8):
    grad, identity = gradient(freedom), Side(np.eye(DEPTH))
    for found in (multiply(grad, identity), multiply(identity, grad).T):
        moved = np.linalg.norm(found - grad.values, axis=1)
        assert (moved <= np.linalg.norm(grad.values, axis=1) / 64).all()
        assert moved.any() == has_int8


@pytest.mark.parametrize("size", [16, 1 / 16])
def test_an_input_gradient_rounds_all_channels_but_those_with_an_unusual_weight(size, has_int8):
    unusual = np.arange(DEPTH) % 100 == 0
    grad, weight = gradient(100), Side(np.diag(np.where(unusual, size, 1)))
    moved = (multiply(grad, weight) != grad.values @ weight.values.T).T
    assert not moved[unusual].any()
    assert moved.any() == has_int8


@pytest.mark.parametrize("size", [16, 1 / 16])
def test_a_weight_gradient_rounds_all_tokens_but_those_with_an_unusual_input(size, has_int8):
    unusual = np.arange(DEPTH) % 100 == 0
    grad, x = gradient(100), Side(np.diag(np.where(unusual, size, 1)))
    moved = multiply(x, grad, promote=True) != x.values @ grad.values.T
    assert not moved[unusual].any()
    assert moved[~unusual].any() == has_int8


def lopsided(kind, rows=256, depth=4096):
    """Rows whose many small values matter together."""
    random = np.random.default_rng(0)
    small = {
        "flat tail": np.full((rows, depth), 1 / depth),
        "softmax": np.exp(random.standard_normal((rows, depth))) / 1.65 / depth,
        "faint tail": np.full((rows, depth), 0.01 / depth),
        "both signs": random.choice([-1, 1], depth) * np.ones((rows, 1)) / depth,
        "lognormal": np.exp(3 * random.standard_normal((rows, depth))) / 1e5,
        "cauchy": np.abs(random.standard_cauchy((rows, depth))).clip(0, 1e4) / 1e4,
    }[kind]
    small[np.arange(rows), random.integers(depth, size=rows)] = -1
    return Side(1024 * small, "e5m2", allows_rounding=True)


LOPSIDED = ["flat tail", "softmax", "faint tail", "both signs", "lognormal", "cauchy"]


@pytest.mark.parametrize("on_left", [True, False], ids=["input gradient", "weight gradient"])
@pytest.mark.parametrize("kind", LOPSIDED)
def test_the_errors_of_a_rounded_row_do_not_add_up(kind, on_left):
    """The other side has the tail's signs, so any bias goes straight into the sum."""
    grad = lopsided(kind)
    other = Side(np.sign(grad.values.sum(0, where=grad.values > -1024)) * np.ones((8, 1)))
    found = multiply(grad, other) if on_left else multiply(other, grad).T
    errors = (found - grad.values @ other.values.T)[:, 0] / np.linalg.norm(grad.values, axis=1)
    assert np.sqrt(np.mean(errors**2)) < 1 / 64
    assert abs(errors.mean()) < 4 / 64 / np.sqrt(len(errors))


def test_rounded_rows_do_not_all_drop_the_same_columns():
    grad = lopsided("flat tail", depth=1024)
    tail, rounded = grad.values > 0, multiply(grad, Side(np.eye(1024)))
    assert_allclose(rounded.mean(0, where=tail), 1, rtol=0.5)


def test_a_rows_rounding_does_not_depend_on_its_scale():
    grad, other = gradient(3), Side(draw("codes", COLS))
    assert_array_equal(
        multiply(Side(grad.values * 8, "e5m2", allows_rounding=True), other), multiply(grad, other) * 8
    )


def test_outliers_multiply_a_gradient_as_it_was_rounded():
    x, grad = Side(draw("outliers", COLS)), gradient(3)
    rounded = multiply(Side(np.eye(DEPTH)), grad).astype(np.float64)
    error = np.abs(multiply(x, grad) - x.values @ rounded)
    assert (error <= 2**-19 * np.abs(x.values) @ np.abs(rounded)).all()


@pytest.mark.parametrize("right", ["codes", "outliers"])
@pytest.mark.parametrize("left", [*KINDS, "gradient"])
def test_a_rows_result_is_the_same_whole_and_in_chunks(left, right, has_int8):
    if not has_int8:
        pytest.skip("this CPU has no int8 GEMM")
    a, b = gradient(2) if left == "gradient" else Side(draw(left, ROWS)), Side(draw(right, COLS))
    chunks = [multiply(a, b, rows) for rows in (np.s_[:1], np.s_[1:2], np.s_[2:40], np.s_[40:])]
    assert_array_equal(np.concatenate(chunks), multiply(a, b))
