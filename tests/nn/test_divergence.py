import numpy as np
import paddle
import pytest

from paddle_fp4.nn import divergence
from paddle_fp4.nn.divergence import mean_divergence
from paddle_fp4.paddle_api.memory import allocated_bytes, peak_bytes, reset_peak


def softmax(logits):
    powers = np.exp(logits - logits.max(1, keepdims=True), dtype=np.float64)
    return powers / powers.sum(1, keepdims=True)


@pytest.mark.parametrize("places", [[0, 2, 3, 5, 6], [4]])
def test_value_and_gradient_on_the_targets_alone(monkeypatch, places):
    monkeypatch.setattr(divergence, "_CHUNK_VALUES", 100)  # two rows
    ours, theirs = np.random.default_rng(0).normal(50, 4, (2, 7, 40)).astype("float32")
    logits = paddle.to_tensor(ours, stop_gradient=False)
    loss = mean_divergence(logits, paddle.to_tensor(places), paddle.to_tensor(theirs).gather)
    (3 * loss).backward()
    p, q, gradient = softmax(theirs)[places], softmax(ours)[places], np.zeros(ours.shape)
    gradient[places] = 3 * (q - p) / len(places)
    assert loss.item() == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-5)
    np.testing.assert_allclose(logits.grad.numpy(), gradient, atol=1e-6)


def test_a_batch_with_no_targets_teaches_nothing():
    logits = paddle.randn([3, 8]).requires_grad_()
    loss = mean_divergence(logits, paddle.zeros([0], "int64"), paddle.randn([3, 8]).gather)
    loss.backward()
    assert loss.item() == 0 and not logits.grad.numpy().any()


def test_it_takes_one_more_copy_of_the_logits_and_a_few_pieces(monkeypatch):
    monkeypatch.setattr(divergence, "_CHUNK_VALUES", 1 << 14)
    logits, hidden, head = (
        paddle.randn([512, 2048]).requires_grad_(),
        paddle.randn([512, 4]),
        paddle.randn([4, 2048]),
    )
    before = allocated_bytes()
    reset_peak()
    mean_divergence(logits, paddle.arange(512), lambda rows: hidden.gather(rows) @ head)
    assert 1 <= (peak_bytes() - before) / (4 * logits.size) < 1.2
