"""`quantize` against the NumPy reference, bit for bit."""

from pathlib import Path

import numpy as np
import paddle
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import paddle_fp4 as fp4
from tests import reference
from tests.tensors import DTYPES, array, normal, rounded, tensor

pytestmark = pytest.mark.usefixtures("kernels")
FORMATS = ("e2m1", "e1m2", "e4m3", "e5m2")
GRANULARITIES = ("tensor", "token", "channel")
seeded = settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def check(x, dtype="float32", **options):
    x = rounded(x, dtype)
    packed, expected = fp4.quantize(tensor(x, dtype), **options), reference.quantize(x, **options)
    assert packed.codes.dtype == paddle.uint8
    assert_array_equal(packed.codes.numpy(), expected.codes)
    assert_array_equal(packed.scales.numpy(), expected.scales)
    assert_array_equal(array(packed.dequantize("float32")), expected.values)
    return packed


@st.composite
def matrices(draw):
    shape = draw(st.sampled_from([1, 2, 17, 70])), draw(st.sampled_from([1, 15, 32, 101, 300, 1031]))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    x = {
        "normal": lambda: random.standard_normal(shape),
        "heavy": lambda: random.standard_t(1.5, shape),
        "ties": lambda: random.integers(-24, 25, shape) / 4,
        "sorted": lambda: np.sort(random.standard_normal(shape)),
        "sparse": lambda: random.standard_normal(shape) * (random.random(shape) < 0.008),
        "positive": lambda: random.random(shape) + 1,
        "constant": lambda: np.full(shape, -3.0),
    }[draw(st.sampled_from(["normal", "heavy", "ties", "sorted", "sparse", "positive", "constant"]))]()
    x = x * draw(st.sampled_from([1, 1, 1, 1e-3, 1e-20, 1e-39, 1e25]))
    if special := draw(st.sampled_from([None, None, None, np.nan, -np.inf, 3e38])):
        x.flat[random.integers(x.size)] = special
    return x


@seeded
@given(
    x=matrices(),
    dtype=st.sampled_from(list(DTYPES)),
    format=st.sampled_from(FORMATS),
    granularity=st.sampled_from(GRANULARITIES),
    scaling=st.sampled_from(["exact", "pow2"]),
    rounding=st.sampled_from(["nearest_even", "nearest_up"]),
    clip=st.sampled_from([None, 1, 0.99, 0.97, 0.51]),
    compensate=st.booleans(),
)
def test_codes_scales_and_values_equal_the_reference(x, dtype, **options):
    check(x, dtype, **options)


@seeded
@given(
    x=matrices(),
    dtype=st.sampled_from(list(DTYPES)),
    kind=st.sampled_from(
        [
            ("mxfp4", "block", "floor"),
            ("mxfp4", "block", "rceil"),
            ("nvfp4", "block", None),
            ("nvfp4", "tile", None),
            ("nvfp4", "block", "pow2"),
            ("nvfp4", "tile", "pow2"),
            ("nvfp4", "block", "mse"),
        ]
    ),
    rounding=st.sampled_from(["nearest_even", "nearest_up"]),
)
def test_block_formats_equal_the_reference(x, dtype, kind, rounding):
    check(x, dtype, format=kind[0], granularity=kind[1], scaling=kind[2], rounding=rounding)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rounding", ["nearest_even", "nearest_up"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_16_bit_pattern(format, rounding, dtype):
    patterns = np.arange(65536, dtype=np.uint16).view(DTYPES[dtype]).astype(np.float32)
    # Beside the format's largest value the scale is 1, so each pattern is rounded as it is.
    inside = patterns[np.abs(patterns) <= reference.MAX[format]]
    packed = check([[*inside, reference.MAX[format]]], dtype, format=format, rounding=rounding)
    assert packed.scales.item() == 1
    check(patterns.reshape(-1, 32), dtype, format=format, rounding=rounding)


@pytest.mark.parametrize("name", ["mxfp4_floor", "mxfp4_rceil", "nvfp4"])
def test_block_formats_equal_torchao(name):
    vectors = np.load(Path(__file__).parents[1] / "vectors" / "blocks.npz")
    format, _, scaling = name.partition("_")
    packed = fp4.quantize(tensor(vectors["x"]), format, scaling=scaling or None)
    assert_array_equal(packed.codes.numpy(), vectors[f"{name}_codes"])
    assert_array_equal(packed.scales.numpy(), vectors[f"{name}_scales"])
    if format == "nvfp4":
        assert packed.tensor_scale.item() == vectors["nvfp4_tensor_scale"]


def test_packing_order_and_the_sign_of_zero():
    assert fp4.quantize(tensor([0.5, -6, -0.01])).codes.tolist() == [0xF1, 0x08]


@pytest.mark.parametrize("width, clamped", [(4096, 80), (99, 0)])
def test_how_many_values_are_clamped(width, clamped):
    x = normal(3, width)
    packed = fp4.quantize(tensor(x), clip=0.99, compensate=False)
    assert (np.abs(x) > 6.00001 * packed.scales.numpy()[:, None]).sum(1).max() <= clamped
    kept = fp4.quantize(tensor(x), clip=0.99).buffers.get("outlier_index", paddle.zeros([3, 0]))
    assert (kept.numpy() >= 0).sum(1).tolist() == [clamped] * 3


def test_a_sparse_row_survives_the_clamp():
    x = np.zeros((1, 4096), np.float32)
    x[0, ::103] = normal(40)
    assert_array_equal(array(fp4.quantize(tensor(x), clip=0.99).dequantize()), x)


def test_outlier_positions_beyond_int16():
    x = normal(2, 40000)
    x[:, -1] = 500
    assert check(x, clip=0.999).buffers["outlier_index"].dtype == paddle.int32


@pytest.mark.parametrize("size", [1e-38, 3e38])
@pytest.mark.parametrize(
    "options", [{}, {"scaling": "pow2"}, {"format": "e5m2"}, {"format": "mxfp4"}, {"format": "nvfp4"}]
)
def test_extreme_ranges_stay_finite(size, options):
    for dtype in ("float32", "bfloat16"):
        assert np.isfinite(
            array(fp4.quantize(tensor([size, -size / 3, 0], dtype), **options).dequantize())
        ).all()


@pytest.mark.parametrize("format", [*FORMATS, "mxfp4", "nvfp4"])
def test_a_small_fp16_value_survives(format):
    assert array(fp4.quantize(tensor([2.0**-17], "float16"), format).dequantize()) == 2.0**-17


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_spoils_its_own_group_only(bad):
    x = normal(3, 256)
    x[1, 200] = bad
    for options, spoiled in [
        ({"clip": 0.99}, np.s_[1]),
        ({"clip": 0.9, "compensate": False}, np.s_[1]),
        ({"granularity": "channel"}, np.s_[:, 200]),
        ({"format": "mxfp4"}, np.s_[1, 192:224]),
        ({"format": "nvfp4"}, np.s_[1, 192:208]),
    ]:
        expected = np.zeros(x.shape, bool)
        expected[spoiled] = True
        assert_array_equal(np.isnan(array(fp4.quantize(tensor(x), **options).dequantize())), expected)


@pytest.mark.parametrize("shape", [(0, 200), (3, 0), (200,), (2, 0, 17), (2, 3, 17), (2, 1, 3, 201)])
@pytest.mark.parametrize(
    "options",
    [{"clip": 0.99}, {"granularity": "channel", "clip": 0.7}, {"granularity": "tensor"}, {"format": "nvfp4"}],
)
def test_any_shape_acts_as_its_matrix(shape, options):
    x = normal(*shape)
    packed = fp4.quantize(tensor(x), **options)
    assert packed.shape == list(shape) == list(packed.dequantize().shape)
    assert list(packed.codes.shape) == [*shape[:-1], (shape[-1] + 1) // 2]
    if x.size:
        expected = reference.quantize(x.reshape(-1, shape[-1]), **options).values
        assert_array_equal(array(packed.dequantize()), expected.reshape(shape))


def test_views_act_as_their_copies():
    x = normal(40, 60)
    for view, copy in [(tensor(x).T, x.T), (tensor(x)[7:20], x[7:20]), (tensor(x)[3:, 5::2], x[3:, 5::2])]:
        assert_array_equal(fp4.quantize(view).codes.numpy(), reference.quantize(copy).codes)


def test_a_bf16_activation_takes_at_most_0_6_bytes_a_value():
    assert 0.5 < fp4.quantize(tensor(normal(8, 4096), "bfloat16"), clip=0.99).nbytes / (8 * 4096) <= 0.6


def test_a_quantized_tensor_is_an_input():
    x = normal(2, 5, 40)
    again = fp4.quantize(fp4.quantize(tensor(x)), "e4m3", "channel")
    expected = reference.quantize(reference.quantize(x.reshape(10, 40)).values, "e4m3", "channel")
    assert again.shape == [2, 5, 40]
    assert_array_equal(again.scales.numpy(), expected.scales)
    assert_array_equal(array(again.dequantize()).reshape(10, 40), expected.values)


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
@pytest.mark.parametrize("packed_first", [False, True])
def test_cast_transpose(format, packed_first):
    x = normal(70, 301)
    given_x, x = (fp4.quantize(tensor(x)), reference.quantize(x).values) if packed_first else (tensor(x), x)
    untransposed, transposed = fp4.cast_transpose(given_x, format)
    expected = reference.quantize(x, format, "tensor")
    assert_array_equal(untransposed.codes.numpy(), expected.codes)
    assert_array_equal(array(untransposed.dequantize()), expected.values)
    assert_array_equal(array(transposed.dequantize()), expected.values.T)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"format": "int4"}, "format='int4'.*e2m1, e1m2"),
        ({"granularity": "row"}, "granularity='row'.*token, tensor, channel"),
        ({"format": "mxfp4", "granularity": "channel"}, "granularity='channel'.*mxfp4"),
        ({"scaling": "floor"}, "scaling='floor'.*exact, pow2"),
        ({"rounding": "up"}, "rounding='up'.*nearest_even"),
        ({"clip": 0.3}, r"clip=0.3 is outside \(0.5, 1\]"),
        ({"clip": float("nan")}, "clip=nan is outside"),
        ({"clip": "0.99"}, "clip='0.99' is not a number"),
        ({"format": "nvfp4", "clip": 0.99}, "clip=0.99 does not apply to nvfp4"),
        ({"compensate": "no"}, "compensate='no'"),
        ({"seed": 1.5}, "seed=1.5"),
        ({"scaler": "delayed"}, "scaler is a str"),
        ({"x": paddle.ones([2], "int32")}, "x has dtype int32"),
        ({"x": paddle.ones([])}, "x is a scalar"),
        ({"x": np.ones(2)}, "x is a ndarray"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fp4.quantize(**{"x": paddle.ones([2, 4]), **options})
