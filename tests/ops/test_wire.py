"""The 8-bit wire format's two ops, native and portable, against the reference and its promises."""

import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal

from paddle_fp4.ops import ops_for
from paddle_fp4.ops.portable import PortableOps, pieces
from tests import reference
from tests.gpu.samples import hard_rows
from tests.npu import count_kernels, on_the_host
from tests.tensors import DTYPES, array, normal, rounded, stride_kernels, tensor

pytestmark = pytest.mark.usefixtures("kernels")


def encode(values, dtype="float32"):
    x = tensor(values, dtype)
    return ops_for(x).run("wire_encode", {"values": x})["out"].numpy()


def add(parts, cols, bias=None, addend=None, **options):
    parts = paddle.to_tensor(np.stack(parts))
    inputs = {"parts": parts, "bias": bias, "addend": addend}
    out = ops_for(parts).run("wire_sum", inputs, cols=cols, **options)["out"]
    return out.numpy() if options.get("encode") else array(out)


def assert_as_the_reference(products, dtype):
    products = [rounded(product, dtype) for product in products]
    rows, cols = products[0].shape
    parts, expected = [encode(x, dtype) for x in products], [reference.wire_encode(x) for x in products]
    for part, (codes, scales) in zip(parts, expected, strict=True):
        assert_array_equal(part, reference.wire_words(codes, scales))
    total = reference.wire_add(expected)
    assert_array_equal(add(parts, cols, encode=True), reference.wire_words(*reference.wire_round(total)))
    bias, addend = rounded(normal(cols), dtype), rounded(normal(rows, cols, seed=9), dtype)
    values = reference.wire_decode(total, cols)
    assert_array_equal(add(parts, cols, dtype=dtype), rounded(values, dtype))
    found = add(parts, cols, tensor(bias, dtype), tensor(addend, dtype), dtype=dtype)
    assert_array_equal(found, rounded(values + bias + addend, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "rows, cols, count", [(0, 5, 2), (3, 0, 2), (1, 1, 1), (5, 17, 3), (4, 256, 2), (2, 33, 19), (3, 2090, 4)]
)
def test_any_shape_gives_the_references_bits(rows, cols, count, dtype):
    assert_as_the_reference([normal(rows, cols, seed=rank) * (1 + rank) for rank in range(count)], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_hard_rows_give_the_references_bits(dtype):
    hard = hard_rows(300, dtype).astype("float32")
    assert_as_the_reference([hard], dtype)
    assert_as_the_reference([hard, -hard / 2, hard[::-1]], dtype)


def test_a_matrix_of_several_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 32 * 40)
    assert_as_the_reference([normal(70, 40, seed=rank) for rank in range(2)], "bfloat16")


def test_a_row_takes_eight_and_a_half_bits_a_value():
    assert encode(normal(1, 4096)).nbytes == 4096 * 8.5 / 8


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_massive_channel_leaves_the_others_accurate(ranks):
    products = normal(ranks, 8, 4096)
    products[..., 5] *= 100
    once = [encode(x, "bfloat16") for x in products]
    for parts in (once, [add(once, 4096, encode=True)]):
        found, exact = (np.delete(x, 5, axis=1) for x in (add(parts, 4096), products.sum(0)))
        assert reference.relative_error(found, exact) < 0.015


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_its_block_and_no_other(bad):
    values, expected = normal(3, 70), np.zeros([3, 70], bool)
    values[1, 40], expected[1, 32:64] = bad, True
    once = [encode(normal(3, 70, seed=1)), encode(values)]
    for parts in (once, [add(once, 70, encode=True)]):
        for saturate in (False, True):
            assert_array_equal(np.isnan(add(parts, 70, dtype="float16", saturate=saturate)), expected)


def test_a_block_of_zeros_stays_zero():
    values = normal(2, 96) * 1e6
    values[0, 32:64] = values[1] = 0
    found = add([add([encode(values)] * 3, 96, encode=True)], 96)
    assert_array_equal(found == 0, values == 0)


@pytest.mark.parametrize(
    "dtype, size", [("float16", 2.0**-20), ("float16", 65504), ("bfloat16", 1e-34), ("bfloat16", 3.3e38)]
)
def test_tiny_and_huge_values_survive(dtype, size):
    values = rounded(np.tanh(3 * normal(4, 128)) * size, dtype)
    found = add([encode(values, dtype)], 128, dtype=dtype, saturate=True)
    assert reference.relative_error(found / size, values / size) < 0.01


def test_a_sum_that_overflows_float16_is_infinite():
    assert np.isposinf(add([encode(np.full([1, 32], 4e4))] * 2, 32, dtype="float16")).all()


def test_the_portable_ops_stay_on_an_npu():
    ops, x = PortableOps(), tensor(normal(6, 70), "bfloat16")
    bias = x[0].clone()

    def all_reduce():
        parts = ops.run("wire_encode", {"values": x})["out"].reshape([2, 3, -1])
        total = ops.run("wire_sum", {"parts": parts}, cols=70, encode=True)["out"].unsqueeze(0)
        ops.run("wire_sum", {"parts": total, "bias": bias}, cols=70, dtype="bfloat16", saturate=True)

    with stride_kernels(False):
        assert not on_the_host(count_kernels(all_reduce))
