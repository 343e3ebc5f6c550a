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
    for step, size in enumerate([1, 5, 2, 30, np.inf, 1, 1, np.nan, 1, 1, 0]):
        x = normal(4, 9, seed=step) * np.float32(size)
        amax = max(past) if len(past) == 3 else np.abs(x).max()
        expected, packed = (
            reference.quantize(x, format, "tensor", amax=amax * 2**margin),
            cast(tensor(x), scaler),
        )
        assert_array_equal(packed.codes.numpy(), expected.codes)
        assert_array_equal(array(packed.dequantize()), expected.values)
        past = [np.abs(x).max(), *past][:3] if np.isfinite(size) else past
        assert scaler.amax_history == past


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
