"""`reuse_weights`, and gradients that are added up inside the GEMM."""

import contextlib
import gc
import threading
import weakref
from functools import partial

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_fp4 as fp4
from paddle_fp4.cli.memory import measure_kept
from paddle_fp4.core import passes
from paddle_fp4.nn import reuse
from tests.tensors import RECIPES, array, normal, rounded, run_backward, tensor


@pytest.fixture
def prepared(monkeypatch):
    """The FlatTree of each weight that is prepared for reuse."""
    made, prepare = [], passes.prepare
    monkeypatch.setattr(passes, "prepare", lambda *args: made.append(prepare(*args)) or made[-1])
    return made


def train(recipe, scope, steps):
    paddle.seed(0)
    mlps = (fp4.MLP(112, 48, activation="swiglu", checkpoint_lvl=level, recipe=recipe) for level in (0, 2))
    model = paddle.nn.Sequential(fp4.Linear(112, 112, recipe=recipe), *mlps)
    optimizer, record = paddle.optimizer.SGD(0.1, parameters=model.parameters()), []
    for step in range(steps):
        with scope():
            for micro in range(2):
                x = tensor(normal(5 + micro, 112, seed=step), grad=True)
                loss = (recompute(model, x, use_reentrant=step % 2 == 0) - x).square().mean()
                loss.backward()
                record.append(array(loss))
        optimizer.step()
        optimizer.clear_grad()
    return record + [array(parameter) for parameter in model.parameters()]


@pytest.mark.parametrize("recipe", RECIPES)
def test_reuse_changes_nothing_and_prepares_each_weight_once_a_step(kernels, prepared, recipe):
    steps = 20 if kernels == "native" else 1
    expected = train(recipe, contextlib.nullcontext, steps)
    assert not prepared
    for keep in ("operands", "packed"):
        prepared.clear()
        for found, wanted in zip(
            train(recipe, partial(fp4.reuse_weights, keep), steps), expected, strict=True
        ):
            assert_array_equal(found, wanted)
        assert len(prepared) == (0 if recipe == "off" else 5 * steps)


SIZES = {
    "operands": {"fp4": 2, "fp8": 2, "mxfp4": 2, "nvfp4": 4},
    "packed": {"fp4": 0.5, "fp8": 1, "mxfp4": 0.53, "nvfp4": 0.5},
}


@pytest.mark.parametrize("keep, recipe", [(keep, recipe) for keep in SIZES for recipe in SIZES[keep]])
def test_its_cost_in_bytes_a_parameter_is_freed_on_exit(prepared, keep, recipe):
    layer, size = fp4.Linear(512, 512, recipe=recipe), SIZES[keep][recipe]
    with fp4.reuse_weights(keep):
        with fp4.reuse_weights(keep):
            layer(paddle.ones([1, 512]))
        layer(paddle.ones([1, 512]))
        arrays = {id(x): weakref.ref(x) for x in prepared.pop()[1] if x is not layer.weight}.values()
        assert not prepared
        assert size <= sum(x().size * x().element_size() for x in arrays) / 512**2 < size + 0.02
    gc.collect()
    assert all(x() is None for x in arrays)


def test_micro_batches_in_flight_share_one_packed_copy():
    layer, x = fp4.Linear(512, 512, bias_attr=False), tensor(normal(1, 512), grad=True)

    def kept(count):
        return measure_kept(layer, lambda: [layer(x) for _ in range(count)])[1] / 512**2

    assert kept(4) == pytest.approx(4 * 0.5, abs=0.05)
    with fp4.reuse_weights("packed"):
        assert kept(4) == pytest.approx(0.5, abs=0.02)


def copies_made(layer, prepared):
    """In two calls."""
    prepared.clear()
    layer(paddle.ones([3, 16]))
    layer(paddle.ones([3, 16]))
    return len(prepared)


def test_scopes_may_end_in_any_order(prepared):
    layer = fp4.Linear(16, 4)

    def stream():
        with fp4.reuse_weights():
            yield

    first, second = stream(), stream()
    next(first), next(second), list(first)
    assert copies_made(layer, prepared) == 1
    list(second)
    assert copies_made(fp4.Linear(16, 4), prepared) == 0


def test_a_scope_belongs_to_its_thread(prepared):
    layer, entered, leave = fp4.Linear(16, 4), threading.Event(), threading.Event()

    def hold():
        with fp4.reuse_weights():
            entered.set()
            leave.wait()

    thread = threading.Thread(target=hold, daemon=True)
    with fp4.reuse_weights():
        thread.start()
        entered.wait()
    assert copies_made(layer, prepared) == 0
    leave.set()
    thread.join()
    assert copies_made(layer, prepared) == 0


def test_an_unknown_form_is_refused():
    with pytest.raises(ValueError, match=r"keep='both'.*operands, packed"), fp4.reuse_weights("both"):
        pass


def test_no_change_outside_the_scope_is_missed():
    layer, x = fp4.Linear(16, 4), tensor(normal(3, 16))
    with pytest.raises(ZeroDivisionError), fp4.reuse_weights():
        before = layer(x)
        raise ZeroDivisionError
    layer.weight.set_value(2 * layer.weight)
    assert_array_equal(array(layer(x)), 2 * array(before))
    with fp4.reuse_weights():
        assert_array_equal(array(layer(x)), 2 * array(before))
        with paddle.no_grad():
            layer.weight.scale_(2)
        assert_array_equal(array(layer(x)), 4 * array(before))
        fp4.convert(layer, "off")
        assert_allclose(array(layer(x)), array(x) @ array(layer.weight), atol=1e-5)


@pytest.mark.parametrize("in_forward", [True, False])
@pytest.mark.parametrize("ever_entered", [True, False])
def test_a_scope_may_hold_only_the_forward_or_only_the_recomputation(monkeypatch, in_forward, ever_entered):
    monkeypatch.setattr(reuse, "_ever_entered", ever_entered)
    mlp, scopes, gradients = fp4.MLP(112, 48), (fp4.reuse_weights, contextlib.nullcontext), []
    for first, second in (scopes if in_forward else scopes[::-1], [contextlib.nullcontext] * 2):
        x = tensor(normal(5, 112), grad=True)
        with first():
            y = recompute(mlp, x, use_reentrant=False)
        with second():
            y.sum().backward()
        gradients.append(array(x.grad))
    assert_array_equal(*gradients)


def test_computed_and_stage_3_weights_are_not_held(prepared):
    computed, sharded = paddle.nn.utils.weight_norm(fp4.Linear(8, 8)), fp4.Linear(8, 8)
    sharded.weight.fw_storage = None  # stage 3's mark
    with fp4.reuse_weights():
        sharded(computed(paddle.ones([2, 8])))
    assert not prepared


def layer_of(recipe):
    paddle.seed(0)
    layer = fp4.Linear(120, 24, bias_attr=False, recipe=recipe)
    layer.weight.set_value(rounded(normal(120, 24), "bfloat16"))
    return layer


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "nvfp4"])
def test_main_grad_is_summed_in_float32_and_reduced_once_a_backward(kernels, recipe):
    exact, layer, reductions = layer_of(recipe), layer_of(recipe).to(dtype="bfloat16"), []
    MixPrecisionLayer(layer, "bfloat16")
    layer.weight._register_backward_hook(lambda: reductions.append(array(layer.weight.main_grad)))
    for step in range(3):
        x, grad = (rounded(normal(20, width, seed=step), "bfloat16") for width in (120, 24))
        run_backward(exact(tensor(x)), grad)
        run_backward(layer(tensor(x, "bfloat16")), grad)
        # A gradient that had been rounded to bf16 on its way would be off by 2^-9.
        assert_allclose(reductions[step], array(exact.weight.grad), atol=1e-4)
    assert len(reductions) == 3 and layer.weight.grad is None


def test_another_hook_still_sees_the_gradient():
    layer, seen, x = fp4.Linear(8, 4, recipe="off"), [], normal(5, 8)
    MixPrecisionLayer(layer, "bfloat16")
    layer(tensor(x)).sum().backward()
    layer.weight.register_hook(lambda grad: seen.append(grad))
    layer(tensor(x)).sum().backward()
    assert len(seen) == 1
    assert_allclose(array(layer.weight.main_grad), 2 * x.T @ np.ones([5, 4]), atol=1e-5)


def test_a_main_grad_that_is_not_fleets_is_left_to_its_own_hook():
    layer, x = fp4.Linear(8, 4, recipe="off"), normal(5, 8)
    layer.weight.main_grad = paddle.zeros([8, 4])
    layer.weight._register_grad_hook(lambda grad: layer.weight.main_grad.add_(3 * grad) * 0)
    layer(tensor(x)).sum().backward()
    assert_allclose(array(layer.weight.main_grad), 3 * x.T @ np.ones([5, 4]), atol=1e-5)


@pytest.mark.parametrize("fused_add", [False, True])
def test_paddle_grad_leaves_main_grad_alone(fused_add):
    layer, x = fp4.Linear(8, 4, bias_attr=False, recipe="off"), tensor(normal(5, 8), grad=True)
    layer._fused_add = fused_add
    MixPrecisionLayer(layer, "bfloat16")
    layer(x).sum().backward()
    before = array(layer.weight.main_grad)
    with pytest.raises(ValueError, match="should return None"):
        paddle.grad(layer(x).sum(), [x])
    assert_array_equal(array(layer.weight.main_grad), before)
