"""The GEMM agrees with the CPU's within rounding; DGE and the sum bit for bit."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

from harness.mirror import FAST_DGE_ERROR
from tests.gpu.samples import FLOATS, SHAPES, factors, finite_patterns, normal

FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
KINDS = (*FP8, *FLOATS)


@pytest.fixture(params=["default", "no_fp8"])
def any_gemm(request, anywhere, monkeypatch):
    if request.param == "no_fp8":
        monkeypatch.setenv("PADDLE_FP4_NO_FP8", "1")
        anywhere.other.has_fp8_sums = False
    return anywhere


def operand(side, kind, rows, depth, layout="dense"):
    values = normal([rows, depth], seed=ord(side))
    if layout == "padded":
        values = np.pad(values, [(0, 0), (0, -depth % 16)])
    if kind in FP8:
        return {side: values.astype(FP8[kind]).view(np.uint8)}, {f"{side}_encoding": kind}
    transposed = layout == "transposed"
    return {side: (values.T if transposed else values).astype(kind)}, {f"{side}_transposed": transposed}


def multiply(ops, kinds, shape, layouts=("dense", "dense"), inputs=None, **options):
    rows, cols, depth = shape
    a, a_options = operand("a", kinds[0], rows, depth, layouts[0])
    b, b_options = operand("b", kinds[1], cols, depth, layouts[1])
    return ops.run("gemm", a | b | (inputs or {}), depth=depth, **a_options, **b_options, **options).get(
        "out"
    )


def test_every_pair_of_dtypes_in_every_layout(any_gemm):
    layouts = [("dense", "padded"), ("padded", "transposed"), ("transposed", "dense")]
    for kinds, layout, depth in product(product(KINDS, KINDS), layouts, (17, 24)):
        # Rows of 16 values can be stored by TMA.
        multiply(any_gemm, kinds, (9, 15 if depth == 17 else 16, depth), layout)


@pytest.mark.parametrize("kinds", [("e4m3", "e4m3"), ("e5m2", "e4m3"), ("bfloat16",) * 2, ("float32",) * 2])
def test_sizes(any_gemm, kinds):
    shapes = [(0, 4, 8), (4, 0, 8), (3, 5, 0), (1, 1, 1), (128, 128, 32), (131, 260, 150), (1160, 130, 3)]
    for shape in shapes:
        multiply(any_gemm, kinds, shape, inputs={"bias": normal([shape[1]])})


@pytest.mark.parametrize("kinds", list(product(FP8, FP8)))
def test_depths_on_both_sides_of_fast_accumulation(both, kinds):
    for depth, (cols, dtype) in product((8192, 16400), [(9, "float32"), (8, "bfloat16")]):
        multiply(both, kinds, (2, cols, depth), dtype=dtype)


def error_of_sums(ops, a, b, **options):
    """`a` and `b` hold FP8 values."""
    a_encoding, b_encoding = (next(name for name in FP8 if x.dtype == FP8[name]) for x in (a, b))
    options |= {"depth": a.shape[1], "a_encoding": a_encoding, "b_encoding": b_encoding}
    got = ops.run_on_device("gemm", {"a": a.view(np.uint8), "b": b.view(np.uint8)}, **options)["out"]
    ops.calls += 1
    wanted = a.astype(np.float64) @ b.astype(np.float64).T
    return np.linalg.norm(got.astype(np.float64) - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("depth", [1024, 2048, 4096, 8192, 65536])
@pytest.mark.parametrize("left", FP8)
@pytest.mark.parametrize(("cols", "dtype"), [(512, "bfloat16"), (512, "float32"), (511, "float32")])
def test_a_weight_gradient_of_one_sign_keeps_its_sum(both, depth, left, cols, dtype):
    """Truncated sums lose most where no product cancels another: 6% at a depth of 8192."""
    rows, cols = (4, cols - 496) if both.other.device == "emulator" else (256, cols)
    a, b = (np.abs(normal([count, depth]) + 1) for count in (rows, cols))
    assert error_of_sums(both, a.astype(FP8[left]), b.astype(FP8["e5m2"]), promote=True, dtype=dtype) < 0.005


@pytest.mark.parametrize("kinds", [("e4m3", "e5m2"), ("e5m2", "e4m3"), ("bfloat16",) * 2, ("float32",) * 2])
def test_epilogue(any_gemm, kinds, monkeypatch):
    if any_gemm.other.device == "emulator":
        monkeypatch.setenv("EMULATED_EXACT_SUMS", "1")
        any_gemm.other.has_fp8_sums = False
    shapes = [(140, 264), (24, 8), (13, 136), (11, 141)]
    for (rows, cols), dtype in zip(shapes, (*FLOATS, "bfloat16"), strict=True):
        weight, narrow = normal([rows, cols], dtype, seed=3), normal([rows, cols], "bfloat16", seed=3)
        scales = {"a_scales": factors(rows), "b_scales": factors(cols, seed=1)}
        dge = {"dge_weight": weight, "dge_scales": factors(cols)}
        choices = [
            (scales | {"bias": normal([cols], dtype)}, {"alpha": 256.0}),
            ({"a_scales": factors(1), "b_scales": factors(1, seed=1)}, {}),
            ({"bias": normal([cols]), "addend": weight}, {}),
            ({"dge_weight": weight}, {"dge_k": 3.0, "dge_limit": 2.0}),
            (dge | {"dge_scales": factors(rows)}, {"dge_by_row": True}),
            (scales | dge | {"bias": normal([cols], dtype), "addend": normal([rows, cols], seed=2)}, {}),
        ]
        for inputs, options in choices:
            multiply(any_gemm, kinds, (rows, cols, 4), inputs=inputs, dtype=dtype, **options)
        for inputs in ({}, dge | {"dge_weight": narrow}):
            inputs = scales | inputs | {"addend": normal([rows, cols], dtype)}
            multiply(any_gemm, kinds, (rows, cols, 4), inputs=inputs, promote=True, in_place=True)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_the_gemms_dge_of_every_16_bit_weight(both, dtype):
    special = np.resize(np.array([np.nan, np.inf, -np.inf], dtype), [1, 256])
    weight = np.concatenate([finite_patterns(dtype), special])
    scales = np.resize(np.array([0, 1, 0.37, 3e-5, np.nan, 1 / 6, 9e3], np.float32), 256)
    dge = {"dge_weight": weight, "dge_scales": scales}
    ones = {"a": np.ones([len(weight), 1], FP8["e4m3"]), "b": np.ones([256, 1], FP8["e5m2"])}
    inputs = {side: values.view(np.uint8) for side, values in ones.items()} | dge
    options = {"depth": 1, "a_encoding": "e4m3", "b_encoding": "e5m2", "dtype": "float32"}
    got = both.run_on_device("gemm", inputs, **options)["out"]
    wanted = both.run("dge", dge | {"dge_weight": weight.astype(np.float32)})["out"]
    np.testing.assert_allclose(got, wanted, rtol=FAST_DGE_ERROR)


def test_a_nan_scale_spoils_its_own_row_only(any_gemm):
    scales = np.array([1, np.nan, 2], np.float32)
    out = multiply(any_gemm, ("e4m3", "e4m3"), (3, 20, 32), inputs={"a_scales": scales})
    assert np.isnan(out).all(axis=1).tolist() == [False, True, False]


def test_a_misspelt_switch_is_an_error(both, monkeypatch):
    multiply(both, ("e4m3", "e4m3"), (3, 3, 16))
    monkeypatch.setenv("PADDLE_FP4_NO_FP8", "maybe")
    with pytest.raises(ValueError, match="PADDLE_FP4_NO_FP8=maybe is not a boolean"):
        multiply(both, ("e4m3", "e4m3"), (3, 3, 16))


@pytest.mark.parametrize("dtype", FLOATS)
def test_dge(anywhere, dtype):
    for (rows, cols), by_row in product(SHAPES, (False, True)):
        inputs = {
            "dge_weight": normal([rows, cols], dtype),
            "dge_scales": factors(rows if by_row else cols),
            "values": normal([rows, cols], seed=1),
        }
        anywhere.run("dge", inputs, dge_by_row=by_row)
    anywhere.run("dge", {"dge_weight": finite_patterns("bfloat16").astype(np.float32)})


@pytest.mark.parametrize("dtype", FLOATS)
def test_sum(anywhere, dtype):
    for (rows, cols), count in zip(SHAPES, (2, 2, 1, 16, 3, 2, 4, 1), strict=True):
        parts = normal([count, rows, cols], dtype)
        anywhere.run("sum", {"parts": parts})
        terms = {"bias": normal([cols]), "addend": normal([rows, cols], "bfloat16")}
        anywhere.run("sum", {"parts": parts, **terms}, dtype="float32")
