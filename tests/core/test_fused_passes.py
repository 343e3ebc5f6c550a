"""What the CPU kernels do to save a pass over memory: records, operands, sampled scales and the like."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from harness.numpy_ops import NumpyOps, numpy_dtype
from tests import reference

OPS = NumpyOps()
E4M3, E5M2 = reference.code_values("e4m3"), reference.code_values("e5m2")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def unpadded(operand, depth):
    assert not operand[:, depth:].astype(np.float32).any()
    return operand[:, :depth]


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(
    "format, clip", [("e2m1", 0.99), ("e2m1", None), ("e4m3", 0.99), ("mxfp4", None), ("nvfp4", None)]
)
def test_records_hold_what_separate_arrays_do(format, clip, transpose):
    x = normal(70, 301)
    x[3], x[5, 7] = 0, np.nan
    layout = {"format": format, "granularity": "block" if "fp4" in format else "token"}
    options = layout | {"scaling": "floor" if format == "mxfp4" else "exact"}
    options |= {"below": 3, "above": 3, "compensate": True} if clip else {}
    arrays, records = (
        OPS.run("quantize", {"x": x}, as_records=as_records, **options) for as_records in (False, True)
    )
    layout |= {"cols": 301, "transpose": transpose}
    record_layout = layout | ({"capacity": 6} if clip else {})

    expected = reference.quantize(x, format, clip=clip).values
    assert_array_equal(
        OPS.run("expand", records, **record_layout)["out"], expected.T if transpose else expected
    )
    if format == "e4m3":
        return
    dense = OPS.run("expand", arrays, expansion="operand", **layout)
    found = OPS.run("expand", records, expansion="operand", **record_layout)
    assert found["out"].tobytes() == dense["out"].tobytes()
    if format != "nvfp4":
        scales = dense.get("out_scales", arrays.get("folded_scales", arrays["scales"]))
        assert_array_equal(found["out_scales"], scales)
        alone = OPS.run("expand", records, expansion="operand", values=False, **record_layout)
        assert list(alone) == ["out_scales"]
        assert_array_equal(alone["out_scales"], scales)


def test_a_rows_outliers_are_in_column_order_before_the_unused_slots():
    x = np.round(normal(9, 700) * 2)  # ties at the bounds leave slots unused
    out = OPS.run("quantize", {"x": x}, granularity="token", below=7, above=6, compensate=True)
    assert (out["outlier_index"] < 0).any()
    for row, index, values in zip(x, out["outlier_index"], out["outlier_value"], strict=True):
        columns = np.flatnonzero((row < np.sort(row)[7]) | (row > np.sort(row)[-7]))
        assert_array_equal(index, np.pad(columns, (0, 13 - len(columns)), constant_values=-1))
        assert_array_equal(values, np.pad(row[columns], (0, 13 - len(columns))))


@pytest.mark.parametrize("with_codes", [False, True])
@pytest.mark.parametrize("format", ["e2m1", "e1m2", "e4m3"])
@pytest.mark.parametrize("granularity", ["tensor", "token", "channel"])
def test_quantize_gives_both_operands(format, granularity, with_codes):
    x = normal(70, 301)
    wanted = {"operand": True, "transposed_operand": True, "with_codes": with_codes}
    out = OPS.run("quantize", {"x": x}, format=format, granularity=granularity, **wanted)
    expected = reference.quantize(x, format, granularity)
    scales = expected.scales[:, None] if granularity == "token" else expected.scales
    assert_array_equal(out["scales"], expected.scales)
    assert_array_equal(out.get("codes"), expected.codes if with_codes else None)
    assert_array_equal(E4M3[unpadded(out["operand"], 301)] * scales, expected.values)
    assert_array_equal(E4M3[unpadded(out["transposed_operand"], 70)].T * scales, expected.values)


def mxfp4_operands(x):
    options = {"format": "mxfp4", "granularity": "block", "scaling": "floor"}
    out = OPS.run("quantize", {"x": x}, operand=True, transposed_operand=True, **options)
    untransposed, transposed = (
        E5M2[unpadded(out[name], depth)] * out[f"{name}_scales"][:, None]
        for name, depth in (("operand", x.shape[1]), ("transposed_operand", x.shape[0]))
    )
    return untransposed, transposed.T


@pytest.mark.parametrize("top", [-120, -98, 0, 120])
def test_mxfp4_operands_are_exact_for_28_binades(top):
    every_code = np.tile(reference.code_values("e2m1"), 2)
    binades = (np.arange(30)[:, None] + np.arange(30)) % 30  # below the largest block, both down and across
    x = np.kron(2.0 ** (top - binades), every_code).astype(np.float32)
    expected, near = reference.quantize(x, "mxfp4").values, np.repeat(binades <= 28, 32, axis=1)
    for found in mxfp4_operands(x):
        assert_array_equal(found[near], expected[near])
        assert_allclose(found, expected, rtol=0, atol=2.0 ** (top - 30))


def test_a_non_finite_mxfp4_block_spoils_the_operand_rows_that_hold_it():
    x = normal(5, 70)
    x[2, 40] = np.inf
    untransposed, transposed = mxfp4_operands(x)
    assert_array_equal(np.isnan(untransposed).all(1), np.arange(5) == 2)
    assert_array_equal(np.isnan(transposed).all(0), np.arange(70) // 32 == 1)
    assert np.isfinite(untransposed[:2]).all() and np.isfinite(transposed[:, :32]).all()


GRADIENTS = {
    "usual": (np.s_[:0], 0),
    "a large row that still fits": (np.s_[5], 100),
    "a huge row": (np.s_[5], 1e6),
    "a huge sampled row": (np.s_[33], 1e37),
    "zero in the sampled rows": (np.s_[::33], 0),
    "zero": (np.s_[:], 0),
    "a NaN": (np.s_[5, 7], np.nan),
    "a sampled Inf": (np.s_[33, 7], np.inf),
}


@pytest.mark.parametrize("rows", [70, 99])  # row 99 would be the fourth sample
@pytest.mark.parametrize("case", GRADIENTS)
def test_a_sampled_scale(case, rows):
    x, (where, value) = normal(rows, 301), GRADIENTS[case]
    x[where] = value
    inputs = {"x": x, "column_factors": np.abs(normal(301)), "row_factors": np.abs(normal(rows))}
    wanted = {"untransposed": True, "transposed": True, "sums": True}
    out = OPS.run("cast_transpose", inputs, format="e5m2", scaling="sampled", **wanted)
    codes, scale = reference.sampled_cast(x * inputs["column_factors"], "e5m2")
    assert_array_equal(unpadded(out["untransposed"], 301), codes)
    assert_array_equal(out["untransposed_scale"], [scale])
    codes, scale = reference.sampled_cast(x * inputs["row_factors"][:, None], "e5m2")
    assert_array_equal(unpadded(out["transposed"], rows), codes.T)
    assert_array_equal(out["transposed_scale"], [scale])
    assert_allclose(out["column_sums"], x.sum(0, np.float64), rtol=1e-5, atol=1e-4)


def test_swiglu_and_its_gradients_from_a_separate_gate_and_up():
    gate, up, grad = (normal(5, 1100, seed=seed) for seed in range(3))
    silu, slope = reference.silu_and_slope(gate)
    cases = {
        "swiglu": ({"x": gate, "up": up}, silu * up),
        "gate_backward": ({"x": grad, "saved": gate, "up": up}, grad * up * slope),
        "up_backward": ({"x": grad, "saved": gate}, grad * silu),
        "swiglu_backward": (
            {"x": grad, "saved": np.hstack([gate, up])},
            np.hstack([grad * up * slope, grad * silu]),
        ),
    }
    for transform, (inputs, expected) in cases.items():
        found = OPS.run("evaluate", inputs, transform=transform)["out"]
        assert_allclose(found, expected, rtol=1e-5, atol=1e-6, err_msg=transform)


def delayed_scale(op, x, history, **options):
    """Return the scale and the next history, from either op that takes a history."""
    options |= {"untransposed": True} if op == "cast_transpose" else {}
    out = OPS.run(op, {"x": x, "history": history.view(np.int32)}, format="e4m3", **options)
    return out.get("scales", out.get("untransposed_scale"))[0], out["next_history"].view(np.float32)


@pytest.mark.parametrize("op", ["quantize", "cast_transpose"])
@pytest.mark.parametrize(
    "current, margin, corrected",
    [(8, 0, 8), (9, 0, 9), (9, 1, 16), (17, 1, 34), (0.5, 0, 8), (0.25, 0, 0.25), (0, 0, 8)],
)
def test_a_past_amax_that_misfits_is_replaced(op, current, margin, corrected):
    x, history = np.full((2, 3), current, np.float32), np.float32([1, 8, 2])
    for corrects, amax in ((True, corrected), (False, 8 * 2**margin)):
        scale, after = delayed_scale(op, x, history, margin=margin, corrects=corrects)
        assert scale == np.float32(amax) / np.float32(448)
        assert_array_equal(after, [current, 1, 8])


@pytest.mark.parametrize("op", ["quantize", "cast_transpose"])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_an_empty_source_leaves_the_history_alone(op, shape):
    assert_array_equal(delayed_scale(op, np.zeros(shape, np.float32), np.float32([1, 8, 2]))[1], [1, 8, 2])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("depth", [0, 16, 400])
def test_a_gemm_adds_into_its_addend(dtype, depth):
    a, b = (reference.to_codes(np.round(normal(rows, depth)), "e4m3") for rows in (7, 90))
    total = np.round(normal(7, 90)).astype(numpy_dtype(dtype))
    expected = (E4M3[a] @ E4M3[b].T + total.astype(np.float32)).astype(total.dtype)
    options = {"a_encoding": "e4m3", "b_encoding": "e4m3", "depth": depth, "in_place": True}
    OPS.run("gemm", {"a": a, "b": b, "addend": total}, **options)
    assert_array_equal(total, expected)
