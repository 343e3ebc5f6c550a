import copy
import gc
import weakref

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer
from paddle.nn.utils import clip_grad_norm_, clip_grad_value_

import paddle_fp4 as fp4
from paddle_fp4.cli.memory import bytes_per_parameter
from paddle_fp4.optim import AdamW
from tests.optim.common import enabled_scaler, moment, relative_error
from tests.tensors import array, normal, run_backward, tensor


def build(scaler=None, size=64, dtype="float32", **options):
    """With beta1=0 the first moment is the gradient that the step used."""
    layer = fp4.Linear(size, size, recipe="off")
    layer.to(dtype=dtype)
    optimizer = AdamW(1e-3, beta1=0.0, parameters=layer.parameters(), **options)
    optimizer.use_fp8_gradients(layer, scaler=scaler)
    return layer, optimizer


def backward(layer, seed, size=1.0, forward=lambda layer, x: layer(x)):
    """Return the exact gradients of the weight and the bias."""
    x, grad = normal(8, 64, seed=seed), size * normal(8, 64, seed=seed + 1000)
    run_backward(forward(layer, tensor(x, grad=True)), grad)
    return x.T.astype(np.float64) @ grad, grad.sum(0)


def test_micro_batches_add_up_without_bias_however_small(kernels):
    layer, optimizer = build()
    backward(layer, 0)
    start = layer.weight._fp8_gradient.total.values([64, 64]).numpy()
    # Each is about 1/20 of a code's step, which rounding to nearest would lose.
    added = sum(backward(layer, 1, 0.005)[0] for _ in range(100))
    assert layer.weight.grad is None and layer.bias.grad is not None
    optimizer.step()
    assert np.vdot(moment(optimizer, layer.weight, 1) - start, added) / np.vdot(
        added, added
    ) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("main_grad", [False, True])
@pytest.mark.parametrize("recomputed", [False, True])
def test_the_clipping_norm_includes_fp8_gradients_and_each_counts_once(main_grad, recomputed):
    layer, optimizer = build(grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
    stepper = optimizer
    if main_grad:
        MixPrecisionLayer(layer, "bfloat16")
        stepper = MixPrecisionOptimizer(optimizer)
    for seed in range(2):
        weight, bias = backward(layer, seed, **({"forward": recompute} if recomputed else {}))
        stepper.step()
        stepper.clear_grad()
        norm = np.hypot(np.linalg.norm(weight), np.linalg.norm(bias))
        assert relative_error(moment(optimizer, layer.weight, 1), weight / norm) < 0.06
        np.testing.assert_allclose(moment(optimizer, layer.bias, 1), bias / norm, rtol=3e-3, atol=1e-8)


@pytest.mark.parametrize("clearer", ["model", "optimizer"])
def test_clearing_drops_the_fp8_gradients(clearer):
    layer, optimizer = build()
    backward(layer, 0)
    layer.clear_gradients() if clearer == "model" else optimizer.clear_grad()
    weight, _ = backward(layer, 1)
    optimizer.step()
    assert relative_error(moment(optimizer, layer.weight, 1), weight) < 0.04


@pytest.mark.parametrize("scaled", [False, True])
def test_a_loss_scale_is_undone_and_an_overflow_in_them_alone_skips_the_step(scaled, caplog):
    scaler = enabled_scaler(1024.0) if scaled else None
    layer, optimizer = build(scaler, grad_clip=paddle.nn.ClipGradByGlobalNorm(1000.0))

    def step():
        (scaler.step(optimizer), scaler.update()) if scaled else optimizer.step()
        optimizer.clear_grad()

    before = [array(weight) for weight in layer.parameters()]
    run_backward(layer(tensor(np.full((1, 64), np.inf))), np.ones((1, 64)))
    assert layer.bias.grad.isfinite().all()
    step()
    np.testing.assert_equal([array(weight) for weight in layer.parameters()], before)
    assert scaler._scale.item() == 512 if scaled else "skips a step" in caplog.text

    size = 512 if scaled else 1
    weight, _ = backward(layer, 0, size)
    step()
    assert relative_error(moment(optimizer, layer.weight, 1), weight / size) < 0.04


def test_a_resumed_run_rounds_them_as_the_uninterrupted_one_does():
    def run(steps, saved=None):
        with paddle.utils.unique_name.guard():
            paddle.seed(0)
            layer, optimizer = build()
        if saved:
            layer.set_state_dict(saved[0]), optimizer.set_state_dict(saved[1])
        for step in steps:
            backward(layer, step), backward(layer, step + 50)
            optimizer.step(), optimizer.clear_grad()
        return layer.state_dict(), optimizer.state_dict()

    np.testing.assert_array_equal(
        array(run([2, 3], run([0, 1]))[0]["weight"]), array(run(range(4))[0]["weight"])
    )


def test_a_bf16_linear_of_4096_by_4096_holds_6_06_bytes_a_parameter():
    layer, optimizer = build(size=4096, dtype="bfloat16")
    run_backward(layer(tensor(normal(1, 4096), "bfloat16")), normal(1, 4096))
    held = [*layer.weight._fp8_gradient.total, layer.bias.grad, *layer.parameters()]
    assert layer.weight.grad is None
    optimizer.step()
    entries = optimizer.state_dict()
    held += [*entries.pop("master_weights").values(), *entries.values()]
    measured = sum(x.numpy().nbytes for x in held) / (4096 * 4097)
    assert measured < 6.07 and bytes_per_parameter(layer.parameters(), optimizer) == pytest.approx(measured)


def test_a_copy_of_the_model_has_ordinary_gradients():
    layer, _ = build()
    twin = copy.deepcopy(layer)
    weight, _ = backward(twin, 0)
    np.testing.assert_allclose(array(twin.weight.grad), weight, atol=1e-4)
    AdamW(parameters=twin.parameters()).step()


def test_a_copy_of_the_model_and_its_optimizer_goes_on_as_they_do():
    layer, optimizer = build(dtype="bfloat16")

    def train(layer, optimizer, seeds):
        for seed in seeds:
            run_backward(layer(tensor(normal(8, 64, seed=seed), "bfloat16")), normal(8, 64))
            assert layer.weight.grad is None
            optimizer.step(), optimizer.clear_grad()
        return [array(weight) for weight in layer.parameters()]

    train(layer, optimizer, [0, 1])
    twins = copy.deepcopy((layer, optimizer))
    np.testing.assert_equal(train(*twins, [2, 3]), train(layer, optimizer, [2, 3]))


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_paddles_clips_in_place_are_refused_since_they_cannot_see_them(clip):
    layer, _ = build()
    backward(layer, 0)
    with pytest.raises(
        RuntimeError, match=f"{clip.__name__} can't see the FP8 gradient of {layer.weight.name}"
    ):
        clip(layer.parameters(), 1.0)
    clip([layer.bias], 1e-3)
    assert layer.bias.grad.abs().max() < 1.01e-3


def test_fp8_gradients_last_until_they_are_cleared():
    layer, optimizer = build()
    first, _ = backward(layer, 0)
    optimizer.step()
    used, before = moment(optimizer, layer.weight, 1), array(layer.weight)
    optimizer.step()
    np.testing.assert_array_equal(moment(optimizer, layer.weight, 1), used)
    assert np.abs(array(layer.weight) - before).mean() == pytest.approx(1e-3, rel=0.05)

    second, _ = backward(layer, 1)
    optimizer.step()
    assert relative_error(moment(optimizer, layer.weight, 1), first + second) < 0.06
    held = weakref.ref(layer.weight._fp8_gradient.total.codes)
    optimizer.clear_grad()
    assert held() is None


def test_a_further_backward_adds_to_what_the_scaler_and_the_clip_left():
    scaler = enabled_scaler(1024.0)
    layer, optimizer = build(scaler, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
    weight = bias = 0
    # The second gradient, which is not scaled, is as large as the first is after the step.
    for seed, size in enumerate([1024, 0.005]):
        added = backward(layer, seed, size)
        weight, bias = (weight + added[0]) / 1024, (bias + added[1]) / 1024
        norm = max(1, np.hypot(np.linalg.norm(weight), np.linalg.norm(bias)))
        weight, bias = weight / norm, bias / norm
        scaler.step(optimizer), scaler.update()
        assert relative_error(moment(optimizer, layer.weight, 1), weight) < 0.07
        assert relative_error(array(layer.bias.grad), bias) < 5e-3


def test_a_dropped_model_is_freed():
    layer, optimizer = build()
    backward(layer, 0)
    held = weakref.ref(layer.weight), weakref.ref(layer.weight._fp8_gradient)
    del layer, optimizer
    gc.collect()
    assert [reference() for reference in held] == [None, None]


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="has none of those"):
        build(size=8)
    with pytest.raises(ValueError, match="do not go with ClipGradByValue"):
        build(grad_clip=paddle.nn.ClipGradByValue(1.0))
    wrapped = MixPrecisionLayer(fp4.Linear(64, 64), "bfloat16")
    with pytest.raises(ValueError, match="before MixPrecisionLayer"):
        AdamW(parameters=wrapped.parameters()).use_fp8_gradients(wrapped)

    layer, optimizer = build()
    backward(layer, 0)
    with pytest.raises(RuntimeError, match="on this optimizer too"):
        AdamW(parameters=layer.parameters()).step()
    with pytest.raises(RuntimeError, match="Pass it to use_fp8_gradients"):
        enabled_scaler(2.0).step(optimizer)
    layer.weight.grad = paddle.zeros([64, 64])
    with pytest.raises(RuntimeError, match="a full gradient beside"):
        optimizer.step()
