"""Each portable op against the native one, with and without stride kernels."""

import itertools

import ml_dtypes
import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from paddle_fp4.core.tensor import BUFFERS
from paddle_fp4.ops import ops_for
from paddle_fp4.ops.portable import PortableOps, join_records, pieces, reinterpret, split_records
from tests.tensors import array, normal, stride_kernels, tensor

NAN_ROW = 6
SHAPES = [(37, 101), (100, 128), (32, 64), (1, 5), (0, 40), (3, 0)]
KINDS = {
    "clamped": {"format": "e2m1", "granularity": "token", "below": 2, "above": 1, "compensate": True},
    "clamped_fp8": {"format": "e4m3", "granularity": "token", "below": 0, "above": 2, "compensate": True},
    "token": {"format": "e1m2", "granularity": "token"},
    "channel": {"format": "e2m1", "granularity": "channel"},
    "rounded_up": {"format": "e2m1", "granularity": "channel", "scaling": "rounded_up"},
    "tile-pow2": {"format": "nvfp4", "granularity": "tile", "scaling": "pow2"},
    "tensor": {"format": "e5m2", "granularity": "tensor"},
    "mxfp4": {"format": "mxfp4", "granularity": "block", "scaling": "floor"},
    "nvfp4": {"format": "nvfp4", "granularity": "block"},
    "tile": {"format": "nvfp4", "granularity": "tile"},
    "nvfp4-pow2": {"format": "nvfp4", "granularity": "block", "scaling": "pow2"},
    "nvfp4-mse": {"format": "nvfp4", "granularity": "block", "scaling": "mse"},
}


@pytest.fixture(autouse=True, params=[True, False], ids=["strides", "no_strides"])
def strides(request):
    with stride_kernels(request.param):
        yield


@pytest.fixture(autouse=True, params=[pieces.PIECE, 1], ids=["whole", "in_pieces"])
def piece(request, monkeypatch):
    """The smallest pieces have 32 rows or columns."""
    monkeypatch.setattr(pieces, "PIECE", request.param)


def awkward(rows, cols):
    """Values over many binades, with a zero row, a NaN, and an outlier that widens a folded scale."""
    x = normal(rows, cols) * 2.0 ** np.linspace(-20, 20, cols).round()
    if rows > 8:
        x[1], x[2], x[3], x[4], x[5] = 0, x[2] * 1e-30, normal(cols), normal(cols), normal(cols) * 1e-40
        x[4, 7], x[NAN_ROW, 3] = 1e7, np.nan
    return x


def both(op, inputs, **options):
    native = ops_for(paddle.ones([1])).run(op, inputs, **options)
    portable = PortableOps().run(op, inputs, **options)
    assert set(portable) == set(native)
    return portable, native


def same(op, inputs, **options):
    portable, native = both(op, inputs, **options)
    for name in set(native) - {"records"}:
        found, expected = array(portable[name]), array(native[name])
        if (portable[name].dtype, native[name].dtype) == (paddle.bfloat16, paddle.uint8):
            assert options.get("with_codes", True) and options.get("pad", True), f"{name} must stay in bytes"
            fp8 = ml_dtypes.float8_e5m2 if options["format"] in ("e5m2", "mxfp4") else ml_dtypes.float8_e4m3fn
            expected = native[name].numpy().view(fp8).astype(np.float32)
            # Under a NaN scale an operand may hold anything.
            if op == "cast_transpose" and native[f"{name}_scale"].isnan():
                continue
            if len(found) > NAN_ROW and options.get("granularity") == "token":
                transposed = options.get("transpose") or name == "transposed_operand"
                (found.T if transposed else found)[NAN_ROW : NAN_ROW + 1] = 0
        else:
            assert portable[name].dtype == native[name].dtype, name
        assert_array_equal(found, expected, name, strict=True)
    return portable, native


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_quantize_and_expand(kind, shape):
    options = KINDS[kind] if shape[1] else {**KINDS[kind], "below": 0, "above": 0}
    x = {"x": tensor(awkward(*shape), "bfloat16")}
    format, granularity, cols = options["format"], options["granularity"], shape[1]
    operands = dict.fromkeys(["operand", "transposed_operand"], kind != "clamped_fp8")
    out, _ = same("quantize", x, **options, **operands)
    buffers = {name: out[name] for name in BUFFERS if name in out}
    capacity = options.get("below", 0) + options.get("above", 0)
    forms = [buffers]
    if not capacity:
        same("quantize", x, **options, **operands, with_codes=False)
    if granularity in ("token", "block"):
        # Padding may hold anything, so records are compared by what is read from them.
        for out in same("quantize", x, **options, **operands, as_records=True):
            forms.append({"records": out["records"], "tensor_scale": out.get("tensor_scale")})
            for name, found in split_records(
                format, granularity, cols, out["records"], capacity, "bfloat16"
            ).items():
                assert_array_equal(array(found), array(buffers[name]), name)
    if kind == "nvfp4":
        own = {**buffers, "tensor_scale": tensor(np.abs(normal(shape[0], 1)))}
        forms += [own, {"records": join_records(format, granularity, cols, own)}]
    layout = {"format": format, "granularity": granularity, "cols": cols}
    for form, transpose in itertools.product(forms, [False, True]):
        told = {"capacity": capacity, "outlier_dtype": "bfloat16"} if "records" in form else {}
        same(
            "expand",
            form,
            **layout,
            **told,
            transpose=transpose,
            expansion="values",
            dtype="float16",
            amaxes=not capacity,
        )
        for values in (True, False) if operands["operand"] else ():
            same("expand", form, **layout, **told, transpose=transpose, expansion="operand", values=values)


@pytest.mark.parametrize("shape", [(70, 9), (70, 75), (33, 16), (0, 4), (4, 0)], ids=str)
@pytest.mark.parametrize("unsampled", [1, 50, 1e4, np.inf])
@pytest.mark.parametrize("sampled", [1, 0, 1e37])
def test_a_sampled_scale(shape, unsampled, sampled):
    x = normal(*shape)
    x[5:6] *= unsampled
    x[::33] *= sampled
    factors = {"column_factors": np.abs(normal(shape[1])), "row_factors": np.abs(normal(shape[0]))}
    inputs = {name: tensor(values) for name, values in {"x": x, **factors}.items()}
    for pad in (True, False):
        same(
            "cast_transpose",
            inputs,
            format="e5m2",
            scaling="sampled",
            untransposed=True,
            transposed=True,
            pad=pad,
        )


@pytest.mark.parametrize("corrects", [False, True])
@pytest.mark.parametrize("values", [[0], [0.4], [0.5], [8], [16], [16.5], [np.nan], []], ids=str)
def test_a_history(corrects, values):
    history = paddle.to_tensor(np.float32([2, 8, 1]).view(np.int32))
    inputs = {"x": tensor(np.reshape(values, (-1, 1))), "history": history}
    options = {"format": "e4m3", "margin": 1, "corrects": corrects}
    same("quantize", inputs, granularity="tensor", **options)
    for pad in (True, False):
        same("cast_transpose", inputs, untransposed=True, transposed=True, pad=pad, **options)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(
    "transform, widths",
    [
        ("gelu", {"x": 75}),
        ("gelu_backward", {"x": 75, "saved": 75}),
        ("swiglu", {"x": 150}),
        ("swiglu", {"x": 75, "up": 75}),
        ("swiglu_backward", {"x": 75, "saved": 150}),
        ("gate_backward", {"x": 75, "saved": 75, "up": 75}),
        ("up_backward", {"x": 75, "saved": 75}),
        ("hadamard", {"x": 75}),
    ],
)
def test_each_transform(transform, widths, transpose):
    inputs = {name: tensor(normal(70, width, seed=i)) for i, (name, width) in enumerate(widths.items())}
    portable, native = both("evaluate", inputs, transform=transform, transpose=transpose, sums=True)
    assert_allclose(array(portable["out"]), array(native["out"]), rtol=1e-5, atol=1e-6)
    assert_allclose(array(portable["column_sums"]), array(native["column_sums"]), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_amaxes_of_rows_and_factors_ahead_of_the_hadamard_transform(shape):
    x = {"x": tensor(awkward(*shape), "bfloat16")}
    same("evaluate", x, transpose=True, amaxes=True)
    x["factors"] = tensor(np.exp2(normal(shape[1]).round()) * (np.arange(shape[1]) % 5 > 0))
    for kind in ("nvfp4-pow2", "tensor"):
        same("quantize", x, **KINDS[kind], transform="hadamard", signs=0x6A3D)
    same("evaluate", x, transform="hadamard", transpose=True)


def test_stochastic_rounding_and_a_tensors_amax():
    x = {"x": tensor(awkward(70, 75))}
    seed = {"seed": paddle.to_tensor([12345], "int64")}
    same("quantize", x | seed, **KINDS["nvfp4"], rounding="stochastic", salt=3)
    same("amax", x, finite_only=True)


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_product_with_all_its_terms(by_row, in_place):
    def fp8(*shape):
        return paddle.to_tensor(normal(*shape).astype(ml_dtypes.float8_e4m3fn).view(np.uint8))

    floats = {"a_scales": [70], "b_scales": [75], "dge_scales": [70 if by_row else 75], "bias": [75]}
    inputs = {name: tensor(np.abs(normal(*shape)) + 0.1) for name, shape in floats.items()}
    inputs |= {"a": fp8(70, 48), "b": fp8(75, 48), "dge_weight": tensor(normal(70, 75))}
    options = {"depth": 48, "alpha": 2.0, "a_encoding": "e4m3", "b_encoding": "e4m3", "dtype": "float32"}
    results = []
    for ops in (PortableOps(), ops_for(inputs["a"])):
        addend = tensor(normal(70, 75, seed=1))
        out = ops.run("gemm", inputs | {"addend": addend}, dge_by_row=by_row, in_place=in_place, **options)
        results.append(array(out.get("out", addend)))
    assert_allclose(*results, rtol=1e-4, atol=1e-4)


def test_a_sum_of_parts():
    shapes = {"parts": (3, 70, 9), "bias": (9,), "addend": (70, 9)}
    same("sum", {name: tensor(normal(*shape)) for name, shape in shapes.items()}, dtype="bfloat16")


def test_a_negative_zero_on_a_bound_keeps_its_sign():
    x = tensor([[-1, -0.0, 0.0, -0.0, 2, 3], [1, -0.0, 0.0, -0.0, -2, -3]])
    same("quantize", {"x": x}, format="e2m1", granularity="token", below=1, above=1, compensate=True)


def test_tiny_values_become_float16_zeros():
    portable, _ = same("evaluate", {"x": tensor([2.0 ** np.arange(-149, -20) * 1.3])}, dtype="float16")
    assert not array(portable["out"])[:, :100].any()


def test_a_product_added_in_place():
    a, b, start = normal(3, 20), normal(5, 20), normal(3, 5)
    inputs = {"a": tensor(a), "b": tensor(b), "addend": tensor(start)}
    assert PortableOps().run("gemm", inputs, depth=20, in_place=True, promote=True, spare_processors=8) == {}
    assert_allclose(array(inputs["addend"]), start + a @ b.T, atol=1e-5)


@pytest.mark.parametrize("dtype", ["int32", "int16", "uint8"])
def test_reinterpret_reads_a_slices_own_bytes(dtype):
    values = normal(6, 4)
    x = tensor(values)
    parts = [(x[2:5], values[2:5]), (x[1:, 3:], values[1:, 3:]), (x[:1].T, values[:1].T), (x[:0], values[:0])]
    for part, expected in [*parts, (x._slice(2, 5), values[2:5])]:
        found = reinterpret(part, dtype)
        assert_array_equal(found.numpy(), expected.flatten().view(dtype).reshape(found.shape))
        assert_array_equal(reinterpret(found, "float32").numpy(), expected)
    with pytest.raises(ValueError, match=r"uint8 tensor of shape \[2, 3\]"):
        reinterpret(paddle.zeros([2, 3], "uint8"), "int32")
