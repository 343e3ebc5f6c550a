"""The kernels run on the current card, so the binding makes that the tensor's."""

import paddle

from harness import device
from paddle_fp4.ops import ops_for


def add_in_place_on_the_other_card():
    paddle.set_device("npu:1")
    x, total = paddle.ones([2, 16]), paddle.ones([2, 2])
    paddle.set_device("npu:0")
    paddle.ones([1])  # Paddle changes the card at its next op
    # It has no output, whose allocation would change the card.
    ops_for(x).runner.run("gemm", {"a": x, "b": x, "addend": total}, {"depth": 16, "in_place": True})
    return total.tolist(), str(paddle.ones([1]).place)


def test_an_op_on_another_cards_tensors_is_not_refused_and_leaves_the_default_card():
    assert device.call(add_in_place_on_the_other_card, kernels="native") == [([[17, 17]] * 2, "Place(npu:0)")]
