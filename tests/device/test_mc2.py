"""When Ascend's fused ops are chosen, and that their stand-in is as strict as a card."""

import os

import paddle
import pytest

from harness import device
from paddle_fp4 import comm
from paddle_fp4.compat import mc2
from tests.distributed.ranks.common import count_mc2_calls
from tests.distributed.ranks.failures import assert_reduces, new_group, one_fallback


def choose_call_by_call():
    paddle.distributed.init_parallel_env()
    group, calls = new_group(), count_mc2_calls()
    assert_reduces(group, "auto", 256, "bfloat16")
    assert not calls, "MC2 ran without its flag"
    os.environ["FLAGS_NPU_MC2"] = "1"
    for depth, dtype, words in ((255, "float16", "not 255"), (256, "float32", "not float32")):
        with one_fallback(words):
            assert_reduces(group, "auto", depth, dtype)
            assert_reduces(group, "auto", depth, dtype)
        with pytest.raises(ValueError, match=words):
            assert_reduces(group, "mc2", depth, dtype)
    assert not calls
    assert_reduces(group, "auto", 256, "bfloat16")
    del os.environ["FLAGS_NPU_MC2"]
    assert_reduces(group, "mc2", 256, "float16")
    return calls


@pytest.mark.parametrize("path", device.KERNELS)
def test_mc2_is_chosen_call_by_call(path):
    assert device.call(choose_call_by_call, nproc=2, kernels=path) == [{"reduce_scatter": 2}] * 2


def validity():
    from paddle_custom_device import npu

    answers = [mc2.is_mc2_valid()]
    os.environ["FLAGS_NPU_MC2"] = "1"
    answers.append(mc2.is_mc2_valid())
    del npu.fused_mm_allreduce
    return [*answers, mc2.is_mc2_valid()], dict(comm.describe())["mc2"]


def test_mc2_is_valid_only_with_its_flag_its_ops_and_its_device():
    ((answers, reason),) = device.call(validity)
    assert answers == [False, True, False] and "no fused_mm_allreduce" in reason
    os.environ["FLAGS_NPU_MC2"] = "1"
    assert not mc2.is_mc2_valid()


def break_each_rule():
    from paddle_custom_device import npu

    def scatter(change):
        valid = {"x1": ([2, 256], "bfloat16"), "x2": ([256, 3], "bfloat16"), "bias": None, "hcom": hcom}
        arguments = valid | {"world_size": 2, "reduce_op": "sum", "comm_turn": 0} | change
        return npu.fused_mm_reduce_scatter(
            **{name: paddle.ones(*v) if isinstance(v, tuple) else v for name, v in arguments.items()}
        )

    group = paddle.distributed.init_parallel_env()
    hcom = group.process_group.get_comm_name(group.rank)
    assert scatter({}).astype("float32").tolist() == [[512] * 3]
    for change in (
        {"x1": ([2, 256], "float32"), "x2": ([256, 3], "float32")},
        {"x1": ([2, 256], "float16")},
        {"x1": ([2, 255], "bfloat16"), "x2": ([255, 3], "bfloat16")},
        {"x1": ([3, 256], "bfloat16")},
        {"x1": ([1, 2, 256], "bfloat16")},
        {"bias": ([3], "bfloat16")},
        {"hcom": "unknown"},
        {"world_size": 4},
        {"reduce_op": "max"},
        {"comm_turn": 1},
    ):
        with pytest.raises(AssertionError):
            scatter(change)


def test_the_stand_in_refuses_what_a_card_would():
    device.call(break_each_rule, nproc=2)
