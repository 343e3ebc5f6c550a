"""amax, evaluate and the FP8 cast give the CPU's bits."""

from itertools import product

import numpy as np
import pytest

from tests.gpu.samples import (
    FLOATS,
    SHAPES,
    TRANSFORMS,
    bits_of,
    factors,
    finite_patterns,
    hard_rows,
    normal,
    source,
)

BOTH_COPIES = {"untransposed": True, "transposed": True}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_every_shape_and_transform(anywhere, transform):
    # The dtypes take turns, so that each meets whole and ragged tiles.
    for index, (rows, cols) in enumerate(SHAPES + SHAPES[-4:] + SHAPES[-4:]):
        inputs, options = source(transform, rows, cols, FLOATS[index % 3])
        anywhere.run("amax", inputs, **options)
        anywhere.run("evaluate", inputs, sums=True, values=False, **options)
        anywhere.run("evaluate", inputs, dtype=FLOATS[index // 3 % 3], **options)
        anywhere.run("evaluate", inputs, transpose=True, sums=True, amaxes=True, **options)
        options |= BOTH_COPIES
        anywhere.run("cast_transpose", inputs, format="e5m2", scaling="sampled", sums=True, **options)
        anywhere.run("cast_transpose", inputs, format="e4m3", pad=False, **options)


@pytest.mark.parametrize(
    ("transform", "dtype"), list(product(("gelu", "swiglu", "gelu_backward"), FLOATS[:2]))
)
def test_activations_of_every_16_bit_value(both, transform, dtype):
    x = finite_patterns(dtype)
    both.run("evaluate", {"x": x, "saved": x if transform == "gelu_backward" else None}, transform=transform)


@pytest.mark.parametrize("dtype", FLOATS)
def test_extreme_and_non_finite_values(both, dtype):
    rows = hard_rows(150, dtype)
    for x in [*rows[:, None], rows]:
        both.run("amax", {"x": x})
        both.run("amax", {"x": x}, finite_only=True)
        both.run("amax", {"x": x}, finite_only=True, transform="hadamard")
        both.run("cast_transpose", {"x": x}, format="e4m3", **BOTH_COPIES)
    for wanted in FLOATS:
        both.run("evaluate", {"x": rows}, dtype=wanted, amaxes=True)


@pytest.mark.parametrize("layout", [("nvfp4", "block"), ("e4m3", "token")], ids="-".join)
def test_amaxes_of_expanded_rows(anywhere, layout):
    options = {"format": layout[0], "granularity": layout[1]}
    for x in [hard_rows(150, "float32"), *map(normal, SHAPES)]:
        packed = anywhere.run("quantize", {"x": x}, **options)
        for transpose in (False, True):
            anywhere.run("expand", packed, cols=x.shape[1], transpose=transpose, amaxes=True, **options)


def test_tokens_factors(anywhere):
    amaxes = bits_of(0, 1e-45, 1e-39, 3e38, np.nan, *np.exp(8 * normal([20])))
    of_inputs, of_gradients = (grid.flatten() for grid in np.meshgrid(amaxes, amaxes))
    for count in (0, 1, len(of_inputs)):
        anywhere.run("balance", {"input_amaxes": of_inputs[:count], "gradient_amaxes": of_gradients[:count]})


@pytest.mark.parametrize(
    ("dtype", "scaling"),
    list(zip(FLOATS * 2, ("sampled", "exact", "pow2", "pow2", "sampled", "exact"), strict=True)),
)
def test_factors(anywhere, dtype, scaling):
    x = normal([133, 150], dtype)
    by_column, by_row = factors(150), factors(133)
    spoilt = np.where(np.arange(133) == 132, np.float32("nan"), by_row)
    choices = [(by_column, by_row), (None, -by_row), (by_column[:1], None), (0 * by_column, spoilt)]
    options = {"format": "e5m2", "scaling": scaling}
    for columns, rows in choices:
        inputs = {"x": x, "column_factors": columns, "row_factors": rows}
        anywhere.run("cast_transpose", inputs, sums=True, **BOTH_COPIES, **options)
        anywhere.run("cast_transpose", inputs, untransposed=True, **options)
        anywhere.run("cast_transpose", inputs, transposed=True, **options)


@pytest.mark.parametrize("transform", ["none", "swiglu_backward"])
def test_gradients_that_the_sample_misses(both, transform):
    rows = np.arange(140)[:, None]
    is_sampled, is_last = rows % 32 == rows // 32, rows == 139
    inputs, options = source(transform, 140, 128, "bfloat16")
    options |= {"format": "e5m2", "scaling": "sampled", **BOTH_COPIES}
    # A factor spoils the guess of one copy, and leaves the other's.
    one_huge_factor = np.where(is_last[:, 0], 1e4, 1).astype(np.float32)
    cases = [
        (1, None),
        (0, None),
        (~is_sampled, None),
        (np.where(is_last, 1e4, 1), None),
        (np.where(is_last, np.nan, 1), None),
        (np.where(rows == 33, np.inf, 1), None),
        (1e37, None),
        (1, one_huge_factor),
    ]
    for size, row_factors in cases:
        x = (inputs["x"].astype(np.float32) * size).astype(inputs["x"].dtype)
        both.run("cast_transpose", inputs | {"x": x, "row_factors": row_factors}, **options)


@pytest.mark.parametrize("dtype", FLOATS)
def test_swiglu_gradients_in_tiles_of_gates_and_their_ups(both, dtype):
    inputs, options = source("swiglu_backward", 133, 192, dtype)
    inputs |= {"column_factors": factors(384), "row_factors": factors(133)}
    for scaling in ("sampled", "pow2"):
        both.run(
            "cast_transpose", inputs, format="e5m2", scaling=scaling, sums=True, **BOTH_COPIES, **options
        )


def test_a_sample_wider_than_one_block(both):
    x = normal([34, 2100], "bfloat16")
    x[33, -1] = 1000
    both.run("cast_transpose", {"x": x}, format="e5m2", scaling="sampled", untransposed=True)


@pytest.mark.parametrize("agreed", [False, True])
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("cast_transpose", {"format": "e5m2", "sums": True, "corrects": True, **BOTH_COPIES}),
        ("cast_transpose", {"format": "e4m3", "transposed": True, "margin": 2}),
        ("quantize", {"format": "e4m3", "granularity": "tensor", "transposed_operand": True}),
        ("quantize", {"format": "e2m1", "granularity": "tensor", "margin": 1, "corrects": True}),
    ],
)
def test_delayed_scaling(both, op, options, agreed):
    # Zeros fill the history without giving a scale; then it saturates, meets a NaN, is far too
    # large, and meets an empty batch.
    history = np.full(2, -1, np.int32)
    for step, size in enumerate([0, 0, 1, 2, 300, np.nan, 0.5, None, 1]):
        x = normal([0 if size is None else 140, 136], seed=step) * np.float32(size or 0)
        inputs = {"x": x.astype(np.float16), "history": history}
        if agreed:
            inputs["amax"] = bits_of(np.abs(x).max(initial=0) * 1.5)
        history = both.run(op, inputs, **options)["next_history"]
    assert (history >= 0).all()


def test_column_sums_repeat_bit_for_bit(both):
    inputs = {"x": normal([1500, 70])}
    both.run("evaluate", inputs, sums=True)
    sums = [both.run_on_device("evaluate", inputs, sums=True)["column_sums"].tobytes() for _ in range(4)]
    assert len(set(sums)) == 1
