"""What the portable path would ask of an Ascend NPU, read from Paddle's log of the kernels that it picks."""

import re
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import paddle
import pytest
from numpy.testing import assert_array_equal

import paddle_fp4 as fp4
from paddle_fp4.ops.portable import PortableOps
from tests.tensors import RECIPES, array, normal, stride_kernels, tensor

HALVES, INTEGERS = {"float16", "bfloat16"}, {"int32", "int64"}
WIDE = {"float32", *HALVES, *INTEGERS}
ALL = {*WIDE, "bool", "uint8", "int16"}
# Registered in PaddleCustomDevice's backends/npu/kernels, or by Paddle for every device. This is a part of
# them. Any other kernel runs on the host, in silence.
NPU_KERNELS = {
    name: dtypes
    for names, dtypes in {
        "cast reshape unsqueeze view_dtype": ALL,
        "flatten": ALL - {"bool", "bfloat16"},
        "squeeze": ALL - {"int16"},
        "transpose": {*WIDE, "uint8"},
        "slice greater_equal greater_than less_equal less_than": ALL - {"uint8"},
        "assign concat expand full full_like max": {*WIDE, "bool"},
        "add multiply scale where": WIDE,
        "arange divide floor_divide index_select maximum minimum subtract topk": WIDE - {"bfloat16"},
        "sum": {"bool", "float16", "float32", *INTEGERS},
        "bitwise_and bitwise_or bitwise_xor": {"bool", "uint8", "int16", *INTEGERS},
        "matmul pow sigmoid": {"float32", *HALVES},
        "abs floor": {"float32", "float16"},
        "scatter_nd_add": {"float32", "float16", "int32"},
    }.items()
    for name in names.split()
}
TRANSFERS = [
    "numpy",
    "item",
    "tolist",
    "cpu",
    "_copy_to",
    "__array__",
    "__bool__",
    "__float__",
    "__index__",
    "__int__",
]


@pytest.fixture
def kernels_of(capfd, monkeypatch):
    """Counts the (kernel, dtype) pairs of a function's second call. An upload or a read fails."""
    monkeypatch.setenv("PADDLE_FP4_KERNELS", "portable")

    def count(call):
        call()
        capfd.readouterr()
        with ExitStack() as stack:
            stack.enter_context(
                mock.patch.object(paddle, "to_tensor", side_effect=AssertionError("an upload"))
            )
            for name in TRANSFERS:
                stack.enter_context(mock.patch.object(paddle.Tensor, name, side_effect=AssertionError(name)))
            stack.callback(paddle.base.core.set_vlog_level, 0)
            paddle.base.core.set_vlog_level(6)
            call()
        log = capfd.readouterr().err
        return Counter(re.findall(r"\] (\w+?)(?:_out)?_? API kernel key: \[\w+, [\w()]+, (\w+)\]", log))

    with stride_kernels(False):
        yield count


def on_the_host(kernels):
    assert kernels, "Paddle's log named no kernel"
    return {(name, dtype) for name, dtype in kernels if dtype not in NPU_KERNELS.get(name, ())}


def step_of(layer, rows, cols, dtype):
    """Return a function that runs forward and backward, and gives the output and the gradients."""
    layer.to(dtype=dtype)
    x = tensor(normal(rows, cols), dtype, grad=True)
    grad = tensor(normal(*layer(x).shape, seed=1), dtype)

    def step():
        for leaf in (x, *layer.parameters()):
            leaf.clear_gradient(False)
        y = layer(x)
        paddle.autograd.backward([y], [grad])
        return y, x.grad, *(parameter.grad for parameter in layer.parameters())

    return step


def test_the_log_shows_what_would_run_on_the_host(kernels_of):
    x = paddle.zeros([4], "uint8")
    assert on_the_host(kernels_of(lambda: paddle.concat([x[1:], x]))) == {
        ("slice", "uint8"),
        ("concat", "uint8"),
    }
    for transfer in (lambda: paddle.to_tensor([1]), lambda: bool(x[0])):
        with pytest.raises(AssertionError):
            kernels_of(transfer)


def test_an_fp4_step_takes_at_most_300_ops(kernels_of):
    kernels = kernels_of(step_of(fp4.Linear(256, 32, recipe="fp4"), 48, 256, "bfloat16"))
    assert kernels["topk", "float32"], "the input must be wide enough to clamp"
    assert kernels.total() <= 300, kernels


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_stays_on_the_device(kernels_of, recipe):
    assert not on_the_host(kernels_of(step_of(fp4.Linear(201, 19, recipe=recipe), 21, 201, "bfloat16")))


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_an_mlp_stays_on_the_device(kernels_of, activation):
    assert not on_the_host(kernels_of(step_of(fp4.MLP(16, 112, activation=activation), 5, 16, "float16")))


@pytest.mark.parametrize(
    "layout, clamp",
    [
        ({"format": "e2m1", "granularity": "token"}, {"below": 2, "above": 1, "compensate": True}),
        ({"format": "nvfp4", "granularity": "block"}, {}),
    ],
)
def test_records_stay_on_the_device(kernels_of, layout, clamp):
    ops, x = PortableOps(), tensor(normal(5, 37), "bfloat16")

    def round_trip():
        packed = ops.run("quantize", {"x": x}, joined=True, **layout, **clamp)
        told = {"cols": 37, "capacity": 3 if clamp else 0, "outlier_dtype": "bfloat16"}
        for expansion in ("values", "operand"):
            ops.run("expand", packed, expansion=expansion, **layout, **told)

    assert not on_the_host(kernels_of(round_trip))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_without_stride_kernels_gives_the_same_results(kernels, recipe):
    def results():
        paddle.seed(1)
        return [array(x) for x in step_of(fp4.Linear(201, 19, recipe=recipe), 21, 201, "float32")()]

    with stride_kernels(False):
        found = results()
    for x, expected in zip(found, results(), strict=True):
        assert_array_equal(x, expected)
