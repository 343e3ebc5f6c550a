"""A pass over all experts gives on a GPU what a loop gives on the CPU, in a fixed number of launches."""

import re

import numpy as np
import pytest

from harness.numpy_ops import numpy_dtype
from paddle_fp4.core import passes
from paddle_fp4.core.layer import BackwardArgs, ForwardArgs, LayerConfig
from paddle_fp4.core.quantize import Noise
from paddle_fp4.core.recipe import PRESETS
from tests.gpu.devices import EmulatorOps, count_launches, fresh_gpu_ops, journal, last_gemm, pose
from tests.gpu.samples import normal
from tests.gpu.test_packed import ExactOps
from tests.reference import relative_error

COUNTS = [37, 0, 1, 130, 0, 24]
LOUDNESS = [1, 1, 1e-3, 1, 1, 1e3]
WIDTH, HIDDEN = 112, 48


def problem(counts, dtype, is_mlp=False, width=WIDTH, hidden=HIDDEN):
    """The input, the output's gradient, and the weights."""
    loudness = np.repeat(np.resize(LOUDNESS, len(counts)), counts)[:, None]
    rows = [normal([sum(counts), n], seed=1) * loudness for n in (width, hidden)]
    shapes = [(width, 2 * width), (width, hidden)][not is_mlp :]
    return [x.astype(numpy_dtype(dtype)) for x in (*rows, *(normal([len(counts), *s]) / 8 for s in shapes))]


def step(ops, recipe, x, grad, *weights, counts=None, main_grad=False):
    """The output, and the gradients of the input and the weights."""
    up, down = (getattr(ops, name, np.copy) for name in ("upload", "download"))
    config, experts = LayerConfig(PRESETS[recipe]).shared(), weights[0].shape[:-2]
    configs = [config, config.replace(activation="swiglu")][: len(weights)]
    history = up(np.full([*experts, 1], -1 if config.recipe.scheme.gradient else 0, np.int32))
    noise = Noise(up(np.full([*experts, 1], 5, np.int64)))
    totals = [up(np.zeros(weight.shape, "float32")) if main_grad else None for weight in weights]
    linears = [
        ForwardArgs(own, up(weight), history=history) for own, weight in zip(configs, weights, strict=True)
    ]
    (y,), saved, _ = passes.forward(ops, up(x), linears, x.dtype.name, counts)
    grads = [None] * (len(weights) - 1) + [up(grad)]
    linears = [
        BackwardArgs(own, grad_output, history=history, noise=noise, main_grad=total)
        for own, grad_output, total in zip(configs, grads, totals, strict=True)
    ]
    result = passes.backward(ops, saved, linears, counts=counts)
    grad_weights = totals if main_grad else result.grad_weights
    return [down(part).astype("float32") for part in (y, result.grad_input, *grad_weights)]


def assert_equals_a_loop(
    ops, recipe, dtype, limit, is_mlp=False, counts=COUNTS, shape=(WIDTH, HIDDEN), **options
):
    x, grad, *weights = problem(counts, dtype, is_mlp, *shape)
    y, dx, *dws = step(ops, recipe, x, grad, *weights, counts=counts, **options)
    ops.check_margins()
    for expert, (end, count) in enumerate(zip(np.cumsum(counts), counts, strict=True)):
        own = slice(end - count, end)
        if not count:
            assert not any(dw[expert].any() for dw in dws)
            continue
        wanted = step(ExactOps(), recipe, x[own], grad[own], *(w[expert] for w in weights), **options)
        for got, part in zip((y[own], dx[own], *(dw[expert] for dw in dws)), wanted, strict=True):
            assert part.any() and relative_error(got, part) < limit


@pytest.fixture(params=["emulator", "real_gpu"])
def ops(request, no_fall_back):
    return EmulatorOps() if request.param == "emulator" else fresh_gpu_ops()


@pytest.fixture(autouse=True)
def processors_of_an_h100(monkeypatch):
    monkeypatch.setenv("EMULATED_PROCESSORS", "132")


@pytest.mark.parametrize("main_grad", [False, True])
@pytest.mark.parametrize("recipe", PRESETS)
def test_each_expert_gets_what_it_gets_alone_on_the_cpu(ops, recipe, main_grad):
    # Hopper's short sums move some results by a step of bf16.
    assert_equals_a_loop(ops, recipe, "bfloat16", 2**-8, main_grad=main_grad)


@pytest.mark.parametrize("recipe", PRESETS)
def test_the_mlp_on_the_emulator(monkeypatch, recipe):
    """With exact sums, since a moved value could take another 4-bit code in the second linear."""
    monkeypatch.setenv("EMULATED_EXACT_SUMS", "1")
    assert_equals_a_loop(EmulatorOps(), recipe, "bfloat16", 2**-8, is_mlp=True)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_dtypes(ops, dtype):
    assert_equals_a_loop(ops, "fp8", dtype, 2**-8, main_grad=True)


@pytest.mark.parametrize(
    ("experts", "shape"), [(40, (1024, 1024)), (6, (1024, 2304))], ids=["grouped", "looped"]
)
@pytest.mark.parametrize("recipe", ["fp4", "fp8", "off"])
@pytest.mark.parametrize("ops", ["real_gpu"], indirect=True)
def test_more_tiles_than_multiprocessors(ops, recipe, experts, shape):
    """In the second case, each expert's weight gradient has that many by itself."""
    counts = np.resize(COUNTS, experts).tolist()
    assert_equals_a_loop(ops, recipe, "bfloat16", 2**-8, counts=counts, shape=shape)


@pytest.mark.parametrize(
    ("recipe", "dtype", "main_grad", "processors", "kernel"),
    [
        ("fp4", "bfloat16", False, 2, "promoted on"),
        ("fp4", "bfloat16", True, 2, "into_fp32"),
        ("off", "bfloat16", False, 2, "wide"),
        ("fp4", "bfloat16", False, 4, "promoted groups"),
        ("off", "float16", False, 2, "groups"),  # no TMA kernel takes f16 operands
    ],
)
def test_on_the_emulator_weight_gradients_that_each_fill_the_gpu_take_the_tma_kernels(
    monkeypatch, recipe, dtype, main_grad, processors, kernel
):
    monkeypatch.setenv("EMULATED_PROCESSORS", str(processors))
    two_tiles = {"counts": [9, 0, 20], "shape": (144, 48)}
    assert_equals_a_loop(EmulatorOps(), recipe, dtype, 2**-8, main_grad=main_grad, **two_tiles)
    assert last_gemm().startswith(kernel)


@pytest.mark.parametrize("sm", [80, 90, 100])
def test_on_the_emulator_a_graphs_capture_is_refused_before_any_launch(monkeypatch, sm):
    ops, (x, grad, weight) = pose(monkeypatch, sm), problem([5, 3], "bfloat16")
    monkeypatch.setenv("EMULATED_CAPTURE", "1")

    def refused():
        with pytest.raises(RuntimeError, match="A CUDA graph can't capture stacked experts"):
            step(ops, "fp4", x, grad, weight, counts=[5, 3])

    assert count_launches(refused) == 0
    assert all(part.any() for part in step(ops, "fp4", x, grad, weight[0]))


def test_on_the_emulator_cublaslt_applies_every_experts_scales_itself(monkeypatch):
    """The finishing pass would round again, and take `main_grad`'s addition from the library."""
    ops, counts = pose(monkeypatch, 89), [8, 3, 17, 5, 9]
    x, grad, weight = problem(counts, "bfloat16")
    journal()
    y, dx, dw = step(ops, "fp8", x, grad, weight, counts=counts, main_grad=True)
    assert journal().count("e4m3 e5m2 f32 addend") == len(counts)
    for expert, own in enumerate(np.split(np.arange(len(x)), np.cumsum(counts)[:-1])):
        alone = step(ops, "fp8", x[own], grad[own], weight[expert], main_grad=True)
        assert all(map(np.array_equal, (y[own], dx[own], dw[expert]), alone))


def launches(recipe, counts, is_mlp):
    ops = EmulatorOps()
    return count_launches(lambda: step(ops, recipe, *problem(counts, "bfloat16", is_mlp), counts=counts))


@pytest.mark.parametrize("is_mlp", [False, True])
@pytest.mark.parametrize("recipe", PRESETS)
def test_the_emulator_counts_as_many_launches_for_more_experts(recipe, is_mlp):
    few = [5, 0, 17]
    launches(recipe, few, is_mlp)  # the self-checks
    assert launches(recipe, [*few, 3, 9, 0, 20], is_mlp) == launches(recipe, few, is_mlp)
    promotes = recipe in ("fp4", "fp8", "msamp", "mxfp4")
    assert last_gemm().startswith("promoted groups" if promotes else "groups")


def test_under_off_the_emulator_counts_a_launch_for_each_product():
    launches("off", [8, 16, 24], False)
    # The other three transpose an operand each.
    assert launches("off", [8, 16, 24], False) == 6


@pytest.mark.parametrize("kernel", ["groups", "promoted groups", "deep groups", "deep promoted groups"])
def test_on_the_emulator_a_loop_replaces_a_broken_grouped_gemm(monkeypatch, caplog, kernel):
    monkeypatch.setenv("EMULATED_BROKEN_GEMM", kernel)
    assert_equals_a_loop(EmulatorOps(), "fp4", "bfloat16", 2**-8)
    assert re.search("grouped GEMM.* is off by", caplog.text) and "groups" not in last_gemm()


@pytest.mark.parametrize(("sm", "recipe"), [(80, "fp4"), (89, "fp8"), (100, "nvfp4"), (120, "nvfp4_qat")])
def test_the_emulator_as_other_cards(monkeypatch, sm, recipe):
    assert_equals_a_loop(pose(monkeypatch, sm), recipe, "bfloat16", 2**-8)
