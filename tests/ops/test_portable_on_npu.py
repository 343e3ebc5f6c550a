"""The portable path as an Ascend NPU would run it: no stride kernels, and nothing through the host."""

from pathlib import Path

import paddle
import pytest
from numpy.testing import assert_array_equal

import paddle_fp4 as fp4
from harness.launcher import launch
from paddle_fp4.ops.portable import PortableOps
from tests.npu import count_kernels, on_the_host, step_of
from tests.tensors import RECIPES, array, normal, stride_kernels, tensor


@pytest.fixture
def kernels_of(monkeypatch):
    monkeypatch.setenv("PADDLE_FP4_KERNELS", "portable")
    with stride_kernels(False):
        yield count_kernels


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
        ({"format": "nvfp4", "granularity": "block", "scaling": "mse"}, {}),
    ],
)
def test_records_stay_on_the_device(kernels_of, layout, clamp):
    ops, x = PortableOps(), tensor(normal(5, 37), "bfloat16")

    def round_trip():
        packed = ops.run("quantize", {"x": x}, as_records=True, **layout, **clamp)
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


@pytest.mark.parametrize("recipe", [recipe for recipe in RECIPES if recipe != "off"])
def test_a_frozen_layer_works_without_stride_kernels(kernels, recipe):
    layer, x = fp4.Linear(201, 19, recipe=recipe).eval(), tensor(normal(21, 201))
    expected = array(layer(x))
    layer.weight.stop_gradient = True
    with stride_kernels(False):
        fp4.freeze(layer)
        assert_array_equal(array(layer(x)), expected)


@pytest.mark.parametrize(
    "recipes", [["fp4"], pytest.param(RECIPES[1:], marks=pytest.mark.slow)], ids=" ".join
)
def test_two_ranks_gather(recipes):
    script = Path(__file__).parent / "ranks" / "npu_gather.py"
    result = launch(script, *recipes, nproc=2, env={"FLAGS_use_stride_kernel": "0"})
    assert all("all checks passed" in log for log in result.rank_logs), result.describe()
