import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer

from harness import device
from paddle_fp4.cli.memory import bytes_per_parameter
from paddle_fp4.optim import AdamW
from tests.optim.common import Reference, enabled_scaler, give_gradients, moment, parameter, relative_error
from tests.tensors import array, normal, tensor

CLIPS = {
    "none": lambda: None,
    "global": lambda: paddle.nn.ClipGradByGlobalNorm(2.0),
    "norm": lambda: paddle.nn.ClipGradByNorm(2.0),
    "value": lambda: paddle.nn.ClipGradByValue(0.3),
}


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("clip", CLIPS)
def test_small_tensors_follow_stock_adamw_under_all_its_arguments(kernels, clip, grouped):
    def train(cls):
        shapes = ([5, 7], [300], [1], [1, 2, 1, 2, 3], [4])
        weights = [parameter(normal(*shape)) for shape in shapes]
        weights[1].need_clip = False
        groups = [
            {"params": weights[:2], "learning_rate": 0.5, "beta1": 0.5, "weight_decay": 0.3},
            {"params": weights[2:], "epsilon": 0.1},
        ]
        schedule = paddle.optimizer.lr.ExponentialDecay(0.1, 0.8)
        optimizer = cls(
            schedule,
            0.8,
            0.95,
            parameters=groups if grouped else weights,
            weight_decay=0.1,
            apply_decay_param_fun=lambda name: name != weights[0].name,
            grad_clip=CLIPS[clip](),
        )
        for step, size in enumerate([1, 0.01, 3, 0]):
            # The last weight joins late, so it has a step count of its own.
            give_gradients(weights[: 4 + (step > 1)], step, size)
            optimizer.step()
            schedule.step()
        return np.concatenate([array(weight).ravel() for weight in weights])

    np.testing.assert_allclose(train(AdamW), train(paddle.optimizer.AdamW), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_matrices_follow_the_reference_and_vectors_keep_full_state(kernels, dtype):
    weights = [parameter(0.02 * normal(65, 67), dtype), parameter(np.ones(5000), dtype)]
    start = [array(weight) for weight in weights]
    references = [Reference(values) for values in start]
    optimizer = AdamW(1e-3, parameters=weights, lr_ratio=lambda weight: weight.ndim)
    for step in range(20):
        for reference, gradient in zip(references, give_gradients(weights, step), strict=True):
            reference.step(gradient, 1e-3 * gradient.ndim)
        optimizer.step()
    # Each rounding of the first moment is off by 3.6%, and it remembers about five.
    assert relative_error(array(weights[0]) - start[0], references[0].weight - start[0]) < 0.1
    masters = optimizer.state_dict().get("master_weights", {})
    assert list(masters) == [w.name for w in weights[{"float32": 2, "bfloat16": 1, "float16": 0}[dtype] :]]
    vector = array(masters.get(weights[1].name, weights[1]))
    np.testing.assert_allclose(vector, references[1].weight, atol=1e-6)
    np.testing.assert_array_equal(array(weights[1]), array(tensor(vector, dtype)))


def test_the_second_moment_follows_a_slow_rise_and_fall_without_stalling():
    # A step moves it by 0.1% at most, and half a bf16 step is 0.2% at least.
    weight = parameter(np.zeros((64, 64)), "bfloat16")
    optimizer, reference = AdamW(0.0, beta2=0.999, parameters=[weight]), Reference(np.zeros((64, 64)))
    gradient = np.geomspace(1e-3, 1, 4096).reshape(64, 64).astype(np.float32)
    for size in (1, 0.1):
        weight.main_grad = tensor(size * gradient)
        for _ in range(1500):
            optimizer.step()
            reference.step(size * gradient, 0)
        ratio = moment(optimizer, weight, 2) / reference.second
        # A step adds a relative variance of at most its change times a bf16 step.
        assert abs(ratio.mean() - 1) < 0.004 and ratio.std() < (1500 * 1e-3 * 2**-7) ** 0.5


@pytest.mark.parametrize(("gradient", "decay"), [(1, 0.0), (0, 1.0)])
def test_updates_far_below_a_bf16_step_move_a_weight_at_the_right_rate(gradient, decay):
    # 1/780 of the step at 1.5.
    weight, reference = parameter(np.full((256, 256), 1.5), "bfloat16"), Reference(1.5, decay=decay)
    optimizer = AdamW(1e-5, parameters=[weight], weight_decay=decay)
    weight.grad = tensor(np.full((256, 256), gradient), "bfloat16")
    for _ in range(400):
        optimizer.step()
        reference.step(gradient, 1e-5)
    assert 1.5 - array(weight).mean(dtype=np.float64) == pytest.approx(1.5 - reference.weight, rel=0.02)


def test_a_tiny_gradient_among_large_ones_never_gets_a_large_update():
    weight = parameter(np.zeros((256, 128)))
    optimizer = AdamW(1.0, epsilon=1e-15, parameters=[weight], weight_decay=0.0)
    weight.grad = tensor(np.tile([1] + [1e-8] * 127, (256, 1)))
    for _ in range(20):
        optimizer.step()
    assert array(weight).min() > -25


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("shape", [(64, 64), (4096,)])
@pytest.mark.parametrize("spike", [1e21, -3e38])
def test_a_finite_spike_whose_square_overflows_moves_the_weights_as_under_stock(kernels, clip, shape, spike):
    def moved(cls):
        weight, gradient = parameter(np.zeros(shape)), np.ones(4096)
        optimizer = cls(0.1, parameters=[weight], grad_clip=CLIPS[clip]())
        for gradient[0] in (spike, 1):
            weight.grad = tensor(gradient.reshape(shape))
            optimizer.step()
        # The spike's 127 neighbours share its scale, and lose their first moments to it.
        return np.delete(array(weight), range(1, 128))

    np.testing.assert_allclose(moved(AdamW), moved(paddle.optimizer.AdamW), rtol=0.04, equal_nan=False)


def test_a_wrapper_that_drops_a_groups_settings_is_reported_once(caplog):
    layer = paddle.nn.Linear(3, 2)
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "weight_decay": 0.0}]
    MixPrecisionLayer(layer, "bfloat16")
    optimizer = MixPrecisionOptimizer(AdamW(parameters=groups))
    optimizer.step(), optimizer.step()
    assert caplog.text.count("group's own weight_decay") == 1


def test_a_grad_scaler_unscales_and_skips():
    weight, reference = parameter(np.ones(8)), Reference(np.ones(8), epsilon=1.0)
    optimizer = AdamW(0.1, epsilon=1.0, parameters=[weight])
    scaler = enabled_scaler(1024.0)
    for value in (2.0, np.inf, 3.0):
        (weight * value * scaler._scale).sum().backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        if np.isfinite(value):
            reference.step(np.full(8, value), 0.1)
    np.testing.assert_allclose(array(weight), reference.weight, atol=1e-5)
    assert scaler._scale.item() == 512


@pytest.mark.parametrize("way", ["step", "wrapper", "minimize"])
def test_main_grad_and_minimize(way):
    layer = paddle.nn.Linear(3, 2, bias_attr=False)
    reference = Reference(array(layer.weight), epsilon=1.0)
    optimizer = AdamW(0.1, epsilon=1.0, parameters=layer.parameters())
    if way != "minimize":
        MixPrecisionLayer(layer, "bfloat16")
    for _ in range(2):
        (loss := layer(paddle.ones([1, 3])).sum()).backward()
    if way == "minimize":
        optimizer.minimize(loss)
    else:
        (optimizer if way == "step" else MixPrecisionOptimizer(optimizer)).step()
    reference.step(np.full((3, 2), 2), 0.1)
    np.testing.assert_allclose(array(layer.weight), reference.weight, atol=1e-5)


def test_strided_and_scalar_weights_and_gradients():
    strided, plain, scalar = parameter(np.zeros((3, 5))), parameter(np.zeros((5, 3))), parameter([0])
    with paddle.no_grad():
        strided.t_(), scalar.squeeze_()
    (gradient,) = give_gradients([strided], 0)
    plain.main_grad, scalar.main_grad = tensor(gradient.T).t(), paddle.ones([])
    assert not strided.is_contiguous() and not plain.main_grad.is_contiguous() and scalar.ndim == 0
    AdamW(0.1, parameters=[strided, plain, scalar], grad_clip=CLIPS["global"]()).step()
    for weight, sign in ((strided, np.sign(gradient)), (plain, np.sign(gradient)), (scalar, 1)):
        np.testing.assert_allclose(array(weight), -0.1 * sign, atol=1e-5)


def test_stock_adamw_holds_16_bytes_a_parameter_and_ours_11_with_float32_weights():
    for cls, expected in ((paddle.optimizer.AdamW, 16), (AdamW, 11.03)):
        weights = [parameter(np.ones((128, 128)))]
        optimizer = cls(parameters=weights)
        give_gradients(weights, 0)
        optimizer.step()
        assert bytes_per_parameter(weights, optimizer) == pytest.approx(expected, abs=0.01)


def peak_of_a_step():
    weight = parameter(np.zeros((4096, 2048)), "bfloat16")
    weight.main_grad = paddle.ones(weight.shape)
    AdamW(parameters=[weight], grad_clip=CLIPS["global"]()).step()
    return paddle.device.max_memory_allocated() - 9.03 * weight.size


@pytest.mark.slow
def test_the_portable_steps_temporaries_stay_under_256_mib():
    print(peak := device.call(peak_of_a_step)[0] / 2**20)
    assert peak < 256


def test_unsupported_options_are_refused_by_name():
    weights = [parameter(np.ones(3))]
    for option in ("amsgrad", "lazy_mode"):
        with pytest.raises(ValueError, match=option):
            AdamW(parameters=weights, **{option: True})
    with pytest.raises(TypeError, match="is float64"):
        AdamW(parameters=[paddle.create_parameter([3], "float64")])
    weights[0].regularizer = paddle.regularizer.L1Decay(0.1)
    with pytest.raises(ValueError, match="has a regularizer"):
        AdamW(parameters=weights)
    table = paddle.nn.Embedding(4, 4, sparse=True)
    table(paddle.to_tensor([1])).sum().backward()
    with pytest.raises(TypeError, match="is sparse"):
        AdamW(parameters=table.parameters()).step()
