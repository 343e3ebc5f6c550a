"""GEMMs large enough for the bf16 matmul, on this CPU and on a stand-in for one with bf16 instructions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness.numpy_ops import NumpyOps, numpy_dtype
from paddle_fp4.core import devices
from paddle_fp4.core.library import library_path, load_device
from tests import reference
from tests.core.onednn_stand_in import StandIn, load_stand_in

ROWS, COLS, DEPTH = 45, 131, 301
BF16 = numpy_dtype("bfloat16")


@pytest.fixture(params=["this CPU", "stand-in"])
def ops(request):
    return NumpyOps() if request.param == "this CPU" else load_stand_in().ops


def operand(side, kind, rows):
    """Return the op's inputs and options for one side, and its values."""
    values = np.random.default_rng(rows).standard_normal((rows, DEPTH))
    if kind in ("e4m3", "e5m2"):
        codes = reference.to_codes(values * 2.0 ** (np.arange(DEPTH) % 14 - 8), kind)
        padded = np.pad(codes, ((0, 0), (0, -DEPTH % 16)))
        return {side: padded}, {f"{side}_encoding": kind}, reference.code_values(kind)[codes]
    dtype, _, transposed = kind.partition(" ")
    values = values.astype(numpy_dtype(dtype))
    return {side: values.T.copy() if transposed else values}, {f"{side}_transposed": bool(transposed)}, values


def assert_exact_to_float32(ops, left, right):
    (a_inputs, a_options, a), (b_inputs, b_options, b) = operand("a", left, ROWS), operand("b", right, COLS)
    found = ops.run("gemm", a_inputs | b_inputs, depth=DEPTH, **a_options, **b_options)["out"]
    a, b = a.astype(np.float64), b.astype(np.float64)
    assert (np.abs(found - a @ b.T) <= 2**-19 * np.abs(a) @ np.abs(b.T)).all()


NARROW = ["bfloat16", "bfloat16 transposed", "e4m3", "e5m2"]
KINDS = [*NARROW, "float16", "float32", "float32 transposed"]


@pytest.mark.parametrize("left", KINDS)
def test_no_operand_is_rounded(ops, left):
    for right in KINDS:
        assert_exact_to_float32(ops, left, right)


@pytest.mark.parametrize("left", KINDS)
def test_bf16_is_used_where_both_operands_are_exact_in_it(left):
    device = load_stand_in()
    for right in KINDS:
        before = device.products("bf16")
        assert_exact_to_float32(device.ops, left, right)
        assert device.products("bf16") - before == (left in NARROW and right in NARROW), right


@pytest.mark.parametrize(
    "a_values, b_values",
    [
        ([2**-130], [2**100]),
        ([2**100], [2**-133]),
        ([2**-70], [2**-70]),
        ([2**-60 * (1 + 2**-7), -(2**-60)], [2**-60, 2**-60]),
    ],
    ids=["subnormal on the left", "subnormal on the right", "subnormal product", "subnormal sum"],
)
def test_subnormal_numbers_are_not_flushed(ops, a_values, b_values):
    a, b = np.zeros((ROWS, DEPTH), BF16), np.zeros((COLS, DEPTH), BF16)
    a[-1, -len(a_values) :], b[-1, -len(b_values) :] = np.float32(a_values), np.float32(b_values)
    found = ops.run("gemm", {"a": a, "b": b}, depth=DEPTH)["out"]
    assert found[-1, -1] == np.dot(a_values, b_values) != 0


def test_the_epilogue_follows_a_bf16_product(ops):
    random = np.random.default_rng(0)
    a, b, bias, addend = (
        random.integers(-9, 9, shape).astype(np.float32)
        for shape in ((ROWS, DEPTH), (COLS, DEPTH), COLS, (ROWS, COLS))
    )
    expected = 0.5 * a @ b.T + bias + addend
    inputs = {"a": a.astype(BF16), "b": b.astype(BF16), "bias": bias, "addend": addend}
    found = ops.run("gemm", inputs, depth=DEPTH, alpha=0.5, dtype="bfloat16")["out"]
    assert_array_equal(found, expected.astype(BF16))
    ops.run("gemm", inputs, depth=DEPTH, alpha=0.5, in_place=True)
    assert_array_equal(addend, expected)


def multiply_codes(ops):
    ones = reference.to_codes(np.ones((COLS, DEPTH)), "e4m3")
    return ops.run("gemm", {"a": ones, "b": ones}, a_encoding="e4m3", b_encoding="e4m3", depth=DEPTH)["out"]


def test_the_primitive_takes_int8_too():
    device = load_stand_in()
    assert device.description.endswith("oneDNN GEMM in int8, bf16 and float32")
    before = device.products("int8")
    assert_array_equal(multiply_codes(device.ops), DEPTH)
    assert device.products("int8") > before


@pytest.mark.parametrize(
    "fault, reason",
    [("wrong", "self-test differs"), ("reference", "slow reference kernel"), ("unimplemented", "status 3")],
)
def test_a_faulty_primitive_warns_and_is_not_used(fault, reason, caplog):
    device = StandIn(fault)
    int8_warning, bf16_warning = caplog.messages
    assert "int8 matmul is not used" in int8_warning and reason in int8_warning
    assert "bf16 matmul is not used" in bf16_warning and reason in bf16_warning
    assert device.description.endswith("AVX2 GEMM in int8, oneDNN GEMM in float32")
    before = device.products("bf16"), device.products("int8")
    assert_exact_to_float32(device.ops, "bfloat16", "bfloat16")
    assert_array_equal(multiply_codes(device.ops), DEPTH)
    assert (device.products("bf16"), device.products("int8")) == before


def test_the_real_library_passes_its_self_test_on_this_cpu(caplog):
    kernels = library_path(f"cpu_{devices.supported_instruction_sets()[-1]}")
    load_device("self-test", kernels, devices.find_onednn())
    assert caplog.messages == []
