"""The 8-bit wire format's kernels give the CPU's bits."""

from itertools import product

import numpy as np
import pytest

from tests.gpu.samples import FLOATS, SHAPES, finite_patterns, hard_rows, normal


def encode(ops, values):
    return ops.run("wire_encode", {"values": values})["out"]


@pytest.mark.parametrize("dtype", FLOATS)
def test_any_shape(anywhere, dtype):
    for (rows, cols), count in zip((*SHAPES, (3, 2056)), (1, 2, 3) * 3, strict=True):
        parts = np.stack([encode(anywhere, normal([rows, cols], dtype, seed)) for seed in range(count)])
        terms = {"bias": normal([cols], dtype), "addend": normal([rows, cols], dtype, seed=9)}
        anywhere.run("wire_sum", {"parts": parts, **terms}, cols=cols, dtype=dtype)
        anywhere.run("wire_sum", {"parts": parts}, cols=cols, encode=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_zeros_nans_and_both_ends_of_the_range(anywhere, dtype):
    hard = [hard_rows(cols, dtype) for cols in (77, 256)]
    for values in hard if dtype == "float32" else [*hard, finite_patterns(dtype)[::5]]:
        encoded, cols = encode(anywhere, values), values.shape[1]
        for saturate in (False, True):
            anywhere.run("wire_sum", {"parts": encoded[None]}, cols=cols, dtype=dtype, saturate=saturate)
        parts = np.stack([encoded, encoded, encoded[::-1]])
        anywhere.run("wire_sum", {"parts": parts}, cols=cols, dtype=dtype)
        anywhere.run("wire_sum", {"parts": parts}, cols=cols, encode=True)


def test_many_parts_and_terms_of_other_dtypes(both):
    parts = np.stack([encode(both, normal([3, 40], seed=seed)) for seed in range(19)])
    for bias, addend, dtype in product(FLOATS, repeat=3):
        terms = {"bias": normal([40], bias), "addend": normal([3, 40], addend)}
        both.run("wire_sum", {"parts": parts, **terms}, cols=40, dtype=dtype)
