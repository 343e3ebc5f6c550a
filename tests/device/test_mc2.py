"""When Ascend's fused ops are chosen, and that their stand-in is as strict as a card."""

import os

import numpy as np
import paddle
import pytest

import paddle_fp4 as fp4
from harness import device
from paddle_fp4 import comm
from paddle_fp4.compat import mc2
from paddle_fp4.nn.function import connect
from tests.device.test_training import assert_off_follows_stock, stock
from tests.distributed.ranks.common import assert_equal, count_mc2_calls
from tests.distributed.ranks.failures import assert_reduces, new_group, one_fallback, ones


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


def with_each_wire():
    os.environ["FLAGS_NPU_MC2"] = "1"
    group, calls = paddle.distributed.init_parallel_env(), count_mc2_calls()
    x = ones(2, 256, dtype="bfloat16")

    def run(**options):
        layer = fp4.RowSequenceParallelLinear(512, 32, mp_group=group, recipe="fp4", **options)
        layer.to(dtype="bfloat16")(x)
        ranks = connect(layer.fp4_config)
        return ranks.name, ranks.context.wire

    with one_fallback("MC2 sends its sums in 16 bits"):
        assert run(wire=8) == ("collective", 8)
    with pytest.raises(ValueError, match="wire=8 is set"):
        run(wire=8, backend="mc2")
    assert not calls
    assert run() == ("mc2", 16)
    return calls


def test_under_mc2_auto_is_16_bits_and_8_takes_standard_collectives():
    assert device.call(with_each_wire, nproc=2, kernels="native") == [{"reduce_scatter": 1}] * 2


def assert_all_reduces(group, backend):
    x, w = ones(2, 8, dtype="bfloat16"), ones(8, 3, dtype="bfloat16")
    assert_equal(fp4.matmul_all_reduce(x, w, group, backend=backend), np.full([2, 3], 8 * group.nranks))


def assert_falls_back(group, words):
    """It warns under `auto`, and raises under `mc2`. Returns the call that was not made."""
    from paddle_custom_device import npu

    calls = count_mc2_calls()
    with one_fallback(words):
        assert_all_reduces(group, "auto")
    with pytest.raises(ValueError, match=words):
        assert_all_reduces(group, "mc2")
    assert not calls
    x, hcom = ones(2, 2, dtype="bfloat16"), group.process_group.get_comm_name(paddle.distributed.get_rank())
    return lambda: npu.fused_mm_allreduce(x, x, None, hcom, "sum", 0)


def on_three_cards():
    os.environ["FLAGS_NPU_MC2"] = "1"
    on_the_card = assert_falls_back(paddle.distributed.init_parallel_env(), "2, 4 or 8 ranks, not 3")
    with pytest.raises(AssertionError):
        on_the_card()


def test_the_all_reduce_falls_back_on_three_cards():
    device.call(on_three_cards, nproc=3)


def on_each_chip():
    os.environ["FLAGS_NPU_MC2"] = "1"
    rank = paddle.distributed.init_parallel_env().rank
    calls, first = count_mc2_calls(), new_group()
    assert_all_reduces(first, "auto")
    assert calls == {"allreduce": 1}
    on_the_card = assert_falls_back(new_group(), "on an Atlas A2 all MC2 ops must share one communicator")
    with pytest.raises(AssertionError, match="one communicator"):
        on_the_card()
    assert_all_reduces(first, "mc2")
    assert calls == {"allreduce": 1}

    # One rank's chip decides for both. An A3 has the other two ops, for any number of groups.
    os.environ["NPU_SIM_CHIP"] = ("Ascend950PR_9572", "Ascend910_9391")[rank]
    assert_falls_back(new_group(), "not on the A3, and this one is Ascend910_9391")
    os.environ["NPU_SIM_CHIP"] = "Ascend910_9391"
    group = new_group()
    on_the_card = assert_falls_back(group, "not on the A3")
    with pytest.raises(AssertionError, match="A3 has no fused all-reduce"):
        on_the_card()
    calls.clear()
    assert_reduces(group, "auto", 256, "bfloat16")
    assert calls == {"reduce_scatter": 1}


def test_the_all_reduce_needs_its_chip_and_an_a2_has_one_communicator():
    device.call(on_each_chip, nproc=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "kinds"),
    [
        ("o2+mg+wide+tp+sp+mc2", ("MC2ColumnSeqParallelLinear", "MC2RowSeqParallelLinear")),
        ("o2+wide+lora+tp+sp+mc2", ("ColumnSequenceParallelLoRALinear", "RowSequenceParallelLoRALinear")),
        ("o2+wide+lora+tp+mc2", ("ColumnParallelLoRALinear", "RowParallelLoRALinear")),
    ],
)
def test_paddlenlps_own_mc2_layers_convert_and_follow_stock(case, kinds):
    off = assert_off_follows_stock(case, "native")
    assert "Converted 7 of 7" in off.log and all(f" {kind} " in off.log for kind in kinds)
    assert off.mc2_calls.keys() == stock(case).mc2_calls.keys() != set()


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
