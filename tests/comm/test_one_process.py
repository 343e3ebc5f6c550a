"""What can be checked with no second rank."""

import os
from functools import partial
from itertools import pairwise
from unittest import mock

import numpy as np
import paddle
import pytest

import paddle_fp4 as fp4
from paddle_fp4 import comm
from paddle_fp4.comm import collective, pipelined
from paddle_fp4.compat import mc2
from paddle_fp4.config.options import BACKENDS
from paddle_fp4.core.settings import Settings

X = np.arange(24, dtype="float32").reshape(2, 3, 4)
W = np.arange(20, dtype="float32").reshape(4, 5) - 9
OPERATIONS = (fp4.all_gather_matmul, fp4.matmul_reduce_scatter, fp4.matmul_all_reduce)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_rank_multiplies(backend):
    x, w, bias = paddle.to_tensor(X), paddle.to_tensor(W), paddle.ones([5])
    y, gathered = fp4.all_gather_matmul(x, w, bias=bias, backend=backend)
    np.testing.assert_array_equal(gathered, X)
    for result in (y, *(operation(x, w, bias=bias, backend=backend) for operation in OPERATIONS[1:])):
        np.testing.assert_array_equal(result, X @ W + 1)
    assert fp4.all_gather_matmul(x, w, gather_output=False, backend=backend)[1] is None


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"backend": "nccl"}, ValueError, "backend='nccl' .* auto, collective, pipelined, peer, mc2"),
        ({"group": [0, 1]}, TypeError, r"group=\[0, 1\] is not a group"),
        ({"bias": [1.0] * 5}, TypeError, "bias is a list"),
    ],
)
def test_bad_arguments_are_named(operation, options, error, words):
    with pytest.raises(error, match=words):
        operation(paddle.to_tensor(X), paddle.to_tensor(W), **options)


@pytest.mark.parametrize(
    "flag", ["FLAGS_FP4_COMM", "FLAGS_FP4_COMM_TIMEOUT", "FLAGS_FP4_WIRE", "FLAGS_NPU_MC2"]
)
def test_a_bad_flag_is_refused_when_a_layer_is_built(flag):
    os.environ[flag] = "soon"
    with pytest.raises(ValueError, match=f"{flag}='soon'"):
        fp4.RowParallelLinear(4, 4)


def test_the_argument_beats_the_flag():
    settings = Settings.from_env()
    assert (comm.resolve_backend(None, settings), comm.resolve_wire(None, settings)) == ("auto", "auto")
    os.environ.update(FLAGS_FP4_COMM="Peer", FLAGS_FP4_WIRE="8")
    settings = Settings.from_env()
    assert [comm.resolve_backend(given, settings) for given in (None, "auto")] == ["peer", "auto"]
    assert [comm.resolve_wire(given, settings) for given in (None, "auto", 16)] == [8, "auto", 16]


@pytest.mark.parametrize("wire", [4, 32, "fp8", True, 8.5])
def test_a_bad_wire_is_refused_wherever_it_is_taken(wire):
    x, w = paddle.to_tensor(X), paddle.to_tensor(W)
    for call in (
        partial(fp4.matmul_reduce_scatter, x, w),
        partial(fp4.matmul_all_reduce, x, w),
        partial(fp4.ColumnParallelLinear, 4, 4),
        partial(fp4.RowSequenceParallelLinear, 4, 4),
        partial(fp4.MLP, 4, 4),
        partial(fp4.convert, paddle.nn.Sequential(paddle.nn.Linear(4, 4))),
    ):
        with pytest.raises(ValueError, match=r"wire=.* 8, 16, auto"):
            call(wire=wire)


def test_launched_ranks_are_told_to_make_their_group():
    with (
        mock.patch("paddle.distributed.get_world_size", return_value=2),
        pytest.raises(RuntimeError, match="init_parallel_env"),
    ):
        fp4.matmul_all_reduce(paddle.to_tensor(X), paddle.to_tensor(W))


def test_describe_says_why_not(kernels):
    reasons = dict(comm.describe())
    assert reasons.pop("mc2") == "the device is cpu, not an Ascend NPU"
    assert reasons.pop("peer") == (None if kernels == "native" else "the native kernels are not in use")
    assert reasons == {"collective": None, "pipelined": None}


def test_paddlenlps_mc2_names_work_on_one_rank_and_quantize_only_if_asked():
    x, w = paddle.to_tensor(X), paddle.to_tensor(W)
    for name in (name for name in mc2.__all__ if "Core" in name):
        np.testing.assert_array_equal(getattr(mc2, name).apply(x, w, None), X @ W)
    assert mc2.MC2RowSeqParallelLinear(4, 4).recipe.name == "off"
    os.environ["FLAGS_FP4_DGE"] = "0"
    assert mc2.MC2ColumnSeqParallelLinear(4, 4).recipe == fp4.Recipe.preset("fp4", dge=False)


@pytest.mark.parametrize(
    "rows, copies, sent_bytes, count",
    [
        (0, 2, 0, 1),
        (64, 2, 1 << 30, 1),
        (1 << 20, 2, 100_000, 1),
        (4001, 1, 1 << 30, 3),
        (8191, 8, 1 << 30, 8),
    ],
)
def test_pipelined_chunks_only_what_is_large_enough(rows, copies, sent_bytes, count):
    chunks = pipelined.split(rows, copies, sent_bytes)
    assert len(chunks) == count and chunks[0][0] == 0 and chunks[-1][1] == rows
    assert all(first[1] == second[0] for first, second in pairwise(chunks))


def test_more_parts_than_one_sum_takes():
    parts = np.arange(35 * 6, dtype="float32").reshape(35, 2, 3)
    total = collective.add_parts(paddle.to_tensor(parts), "float32", paddle.ones([3]), paddle.ones([2, 3]))
    np.testing.assert_array_equal(total, parts.sum(0) + 2)
