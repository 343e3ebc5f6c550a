import numpy as np
import paddle
import pytest
from numpy.testing import assert_array_equal

import paddle_fp4 as fp4
from tests import reference
from tests.tensors import array, normal, tensor

pytestmark = pytest.mark.usefixtures("kernels")
CASTS = {
    "quantize": lambda x, scaler: fp4.quantize(x, scaler=scaler),
    "cast_transpose": lambda x, scaler: fp4.cast_transpose(x, scaler=scaler)[0],
}


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
@pytest.mark.parametrize("format, margin", [("e4m3", 0), ("e5m2", 2)])
def test_the_scale_follows_the_history(cast, format, margin):
    scaler, past = fp4.DelayedScaler(format, history=3, margin=margin), []
    for step, size in enumerate([1, 5, 2, 30, np.inf, 4, 1, np.nan, 1, 1, 3, 0]):
        x = normal(4, 9, seed=step) * np.float32(size)
        amax = np.abs(x).max()
        if len(past) == 3 and (max(past) / 16 <= amax <= max(past) * 2**margin or amax == 0):
            amax = max(past)
        expected, packed = (
            reference.quantize(x, format, "tensor", amax=amax * 2**margin),
            cast(tensor(x), scaler),
        )
        assert_array_equal(packed.codes.numpy(), expected.codes)
        assert_array_equal(array(packed.dequantize()), expected.values)
        past = [np.abs(x).max(), *past][:3] if np.isfinite(size) else past
        assert scaler.amax_history == past


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "margin, current, used",
    [(0, 8, 8), (0, 8.5, 8.5), (1, 16, 8), (1, 17, 17), (0, 0.5, 8), (0, 0.49, 0.49), (1, 0.5, 8), (0, 0, 8)],
)
def test_a_scale_that_saturates_or_is_over_16_times_too_large_is_replaced(
    cast, training, margin, current, used
):
    scaler = fp4.DelayedScaler("e4m3", history=1, margin=margin)
    cast(tensor([[8]]), scaler)
    scaler.train() if training else scaler.eval()
    packed = cast(tensor([[-current, current / 2]]), scaler)
    assert packed.scales.item() == np.float32(used * 2**margin) / np.float32(448)
    assert array(packed.dequantize())[0, 0] == pytest.approx(-current, rel=1e-6)
    assert scaler.amax_history == [np.float32(current if training else 8)]


@pytest.mark.parametrize("cast", CASTS.values(), ids=CASTS)
@pytest.mark.parametrize("shape", [[0, 3], [3, 0]])
def test_an_empty_tensor_leaves_the_history(cast, shape):
    scaler = fp4.DelayedScaler("e4m3", history=2)
    for x in (paddle.zeros(shape), tensor([[5]]), paddle.zeros(shape), paddle.zeros(shape)):
        assert cast(x, scaler).shape == x.shape
    assert scaler.amax_history == [5]


@pytest.mark.parametrize("recipe, clips", [("fp8", False), ("msamp", True)])
def test_only_an_msamp_layer_clips_an_input_that_outgrows_its_history(recipe, clips):
    paddle.seed(0)
    layer, x = fp4.Linear(16, 4, bias_attr=False, recipe=recipe), normal(3, 16)
    for _ in range(16):
        usual = array(layer(tensor(x)))
    grown = array(layer(tensor(x * 64)))
    if clips:
        assert np.abs(grown).max() < 16 * np.abs(usual).max()
    else:
        assert_array_equal(grown, usual * 64)


def test_a_history_of_zeros_does_not_wipe_out_the_next_tensor():
    scaler = fp4.DelayedScaler("e4m3", history=2)
    for _ in range(2):
        fp4.quantize(paddle.zeros([3]), scaler=scaler)
    assert fp4.quantize(tensor([448, 1]), scaler=scaler).dequantize().tolist() == [448, 1]


def test_eval_mode_and_casts_of_the_model_leave_the_history():
    scaler = fp4.DelayedScaler("e4m3")
    fp4.quantize(tensor([1.2345]), scaler=scaler)
    scaler.eval()
    fp4.quantize(tensor([7]), scaler=scaler)
    scaler.to(dtype="bfloat16")
    assert scaler.amax_history == [np.float32(1.2345)]


def test_bad_arguments_are_named():
    scaler, x = fp4.DelayedScaler("e4m3"), tensor([1])
    for call, message in [
        (lambda: fp4.DelayedScaler("e2m1"), "format='e2m1'.*e4m3, e5m2"),
        (lambda: fp4.DelayedScaler("e4m3", history=0), "history=0"),
        (lambda: fp4.DelayedScaler("e4m3", margin=-1), "margin=-1"),
        (lambda: fp4.quantize(x, "e5m2", scaler=scaler), "differs from the scaler's"),
        (lambda: fp4.quantize(x, "e4m3", "token", scaler=scaler), "needs granularity='tensor'"),
        (lambda: fp4.cast_transpose(x, "e2m1"), "format='e2m1'.*e4m3, e5m2"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert scaler.amax_history == []
