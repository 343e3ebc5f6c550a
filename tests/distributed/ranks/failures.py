"""Ranks that disagree, stay away or die, and backends that fall back. Each error spoils a group."""

import contextlib
import inspect
import itertools
import logging
import os
import re
import resource
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest

import paddle_fp4 as fp4
from paddle_fp4 import comm
from paddle_fp4.comm import collective, peer
from paddle_fp4.core.operand import as_operand
from paddle_fp4.nn.function import connect
from tests.distributed.ranks.common import assert_equal, assert_within, run_checks, tensor

BACKENDS = ("collective", "pipelined", "peer")
RANK = paddle.distributed.get_rank()


def ones(*shape, dtype="float32"):
    return tensor(np.ones(shape), dtype)


def new_group():
    return paddle.distributed.new_group([0, 1])


def assert_reduces(group, backend, depth=4, dtype="float32"):
    x, w = ones(2, depth, dtype=dtype), ones(depth, 3, dtype=dtype)
    assert_equal(fp4.matmul_reduce_scatter(x, w, group, backend=backend), np.full([1, 3], 2 * depth))


def wait_for_file(name):
    deadline = time.monotonic() + 20
    while not Path(name).exists():
        assert time.monotonic() < deadline, f"the other rank never wrote {name}"
        time.sleep(0.01)


@contextlib.contextmanager
def one_fallback(words):
    collective.report_fallback.cache_clear()
    with mock.patch.object(logging.getLogger("paddle_fp4.comm"), "handle") as handle:
        yield
    (call,) = handle.call_args_list
    assert re.search(words, call.args[0].getMessage()), call.args[0].getMessage()


@contextlib.contextmanager
def files_limited_to(size):
    """Shared memory counts as a file, so a larger buffer is refused."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def check_ranks_that_differ_in_backend():
    for pair in (("collective", "peer"), ("pipelined", "auto")):
        with pytest.raises(
            fp4.CommError, match=f"(?s)rank 0: .*backend {pair[0]}.*rank 1: .*backend {pair[1]}"
        ):
            assert_reduces(new_group(), pair[RANK])


def check_ranks_that_differ_in_wire():
    for backend, pair in zip(BACKENDS, [(8, 16), (16, "auto"), ("auto", 8)], strict=True):
        words = f"(?s)rank 0: .*wire {pair[0]}.*rank 1: .*wire {pair[1]}"
        with pytest.raises(fp4.CommError, match=words):
            fp4.matmul_all_reduce(ones(2, 4), ones(4, 3), new_group(), backend=backend, wire=pair[RANK])
        with pytest.raises(fp4.CommError, match=words):
            fp4.RowParallelLinear(8, 4, mp_group=new_group(), backend=backend, wire=pair[RANK])(ones(2, 8))


def check_one_rank_on_the_portable_path_makes_auto_16_for_all():
    with mock.patch.dict(os.environ, PADDLE_FP4_KERNELS=("native", "portable")[RANK]):
        assert comm.connect(new_group(), "collective", "a test", is_quantized=True).context.wire == 16


def check_ranks_that_differ_in_recipe():
    recipes = ("fp4", fp4.Recipe.preset("fp4", dge=False))
    for backend in BACKENDS:
        for earlier in ((), recipes[:1], recipes):  # the recipes that have been agreed on before
            group = new_group()
            *agreed, mixed = (
                fp4.ColumnSequenceParallelLinear(8, 8, mp_group=group, recipe=recipe, backend=backend)
                for recipe in (*earlier, recipes[RANK])
            )
            for layer in agreed:
                layer(ones(2, 8))
            with pytest.raises(fp4.CommError, match=r"(?s)rank 0: .*dge=True.*rank 1: .*dge=False"):
                mixed(ones(2, 8))


def check_ranks_that_differ_in_shape_format_or_operation():
    x, w = ones(2, 8), ones(8, 4)
    for backend in BACKENDS:
        for operation, own_x, words in (
            (fp4.all_gather_matmul, ones(2 + RANK, 8), r"float32\[2, 8\].*float32\[3, 8\]"),
            (fp4.all_gather_matmul, fp4.quantize(x, ("e2m1", "e1m2")[RANK]), "e2m1.*e1m2"),
            (fp4.matmul_all_reduce, ones(2 * RANK, 8), r"\[0, 4\].*\[2, 4\]"),
            ((fp4.matmul_all_reduce, fp4.matmul_reduce_scatter)[RANK], x, "all_reduce.*reduce_scatter"),
        ):
            group = new_group()
            with pytest.raises(fp4.CommError, match=f"(?s){words}"):
                operation(own_x, w, group, backend=backend)
            with pytest.raises(fp4.CommError, match=f"(?s){words}"):
                assert_reduces(group, backend)


def check_ranks_that_fold_other_shapes_into_as_many_rows():
    x, words = ones(*((6, 4), (4, 6))[RANK], 16), r"(?s)tokens \[6, 4\].*tokens \[4, 6\]"
    for backend in BACKENDS:
        with pytest.raises(fp4.CommError, match=words):
            fp4.all_gather_matmul(x, ones(16, 4), new_group(), backend=backend)
        with pytest.raises(fp4.CommError, match=words):
            fp4.RowSequenceParallelLinear(32, 4, mp_group=new_group(), backend=backend)(x)


def check_one_rank_that_turns_to_another_wire_later():
    for backend in BACKENDS:
        group = new_group()
        fp4.matmul_all_reduce(ones(2, 4), ones(4, 3), group, backend=backend, wire=16)
        with (
            mock.patch.dict(os.environ, FLAGS_FP4_COMM_TIMEOUT="20"),
            pytest.raises(fp4.CommError, match=r"(?s)rank 0: .*wire 16.*rank 1: .*wire 8"),
        ):
            fp4.matmul_all_reduce(ones(2, 4), ones(4, 3), group, backend=backend, wire=(16, 8)[RANK])


def check_one_rank_on_the_portable_path_cuts_the_same_chunks():
    x = fp4.quantize(ones(2048, 256), "e4m3", granularity="tensor")
    with mock.patch.dict(os.environ, PADDLE_FP4_KERNELS=("native", "portable")[RANK]):
        y, _ = fp4.all_gather_matmul(x, ones(256, 2), new_group(), backend="pipelined")
    assert_within(y, np.full([4096, 2], 256), 1e-3)


def check_ranks_that_would_cut_other_chunks():
    a = as_operand(ones(16, 2048), transpose=True) if RANK else as_operand(ones(2048, 16))
    b = as_operand(ones(128, 16))
    with pytest.raises(fp4.CommError, match=r"(?s)rank 0: 2 chunks of matmul_all.*rank 1: matmul_all"):
        comm.connect(new_group(), "pipelined", "a test").matmul_all_reduce(a, b, "float32")()


def check_layers_go_on_after_an_error_in_backward():
    def step(layer):
        x = tensor(np.ones([2, 8]), grad=True)
        layer(x).sum().backward()
        return x.grad.numpy()

    for backend in BACKENDS:
        options = {"mp_group": new_group(), "gather_output": False, "backend": backend}
        layer, other = (fp4.ColumnParallelLinear(8, 8, recipe=name, **options) for name in ("off", "fp4"))
        before = step(layer), step(other)
        # The weight's GEMM refuses this, while the input gradient's all-reduce is in flight.
        layer._fused_add, layer.weight.main_grad = True, paddle.zeros([3])
        for _ in range(9):
            with pytest.raises(Exception, match="addend"):
                step(layer)
        layer._fused_add = False
        del layer.weight.main_grad
        np.testing.assert_array_equal(step(other), before[1])
        np.testing.assert_array_equal(step(layer), before[0])


def check_a_destroyed_groups_peer_buffers_are_freed():
    def shared_bytes():
        lines = (line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:paddle" in line)
        spans = (line.split()[0].split("-") for line in lines)
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    group = new_group()
    fp4.matmul_all_reduce(ones(2048, 2), ones(2, 1024), group)
    in_use = shared_bytes()
    paddle.distributed.destroy_process_group(group)
    assert_reduces(new_group(), "auto")
    assert shared_bytes() < in_use - 2048 * 1024 * 4
    with pytest.raises(fp4.CommError, match="has been destroyed"):
        assert_reduces(group, "auto")


def check_a_forked_child_is_refused():
    group = new_group()
    assert_reduces(group, "auto")
    if (child := os.fork()) == 0:
        try:
            assert_reduces(group, "auto")
        finally:
            os._exit(0 if "is a fork of a rank" in str(sys.exc_info()[1]) else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert_reduces(group, "auto")


def check_ctrl_c_ends_a_wait_within_a_second():
    for backend in BACKENDS:
        layer = fp4.RowSequenceParallelLinear(8, 4, mp_group=new_group(), backend=backend)
        layer(ones(2, 4))
        if RANK == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a launcher may have it ignored
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            # Any wait that outlasts the second ends in a CommError instead.
            layer.fp4_config = layer.fp4_config.replace(timeout=1.2)
            with pytest.raises(KeyboardInterrupt):
                layer(ones(2, 4))
        paddle.distributed.barrier()


def check_a_rank_that_never_calls():
    for backend, has_called in [("peer", False), *((backend, True) for backend in BACKENDS)]:
        group = new_group()
        if has_called:
            assert_reduces(group, backend)
        if RANK == 0:
            with (
                mock.patch.dict(os.environ, FLAGS_FP4_COMM_TIMEOUT="0.3"),
                pytest.raises(
                    fp4.CommError, match=r"did not make this call within 0.3 s \(FLAGS_FP4_COMM_TIMEOUT\)"
                ),
            ):
                assert_reduces(group, backend)
        paddle.distributed.barrier()


def check_a_started_collective_does_not_hold_up_its_caller():
    a, b = as_operand(ones(2, 4)), as_operand(ones(3, 4))
    for name, wire in itertools.product(BACKENDS[:2], (8, 16)):
        ranks, backend = comm.connect(None, name, "a test", wire=wire), f"{name}-{wire}"
        if RANK == 1:
            wait_for_file(f"started-{backend}")
        waits = ranks.all_gather(ones(1, 3) * 8), ranks.matmul_all_reduce(a, b, "float32")
        Path(f"started-{backend}").touch()
        if RANK == 0:  # Rank 1 can finish only if this rank's collectives run while it does something else.
            wait_for_file(f"finished-{backend}")
        for wait in waits:
            assert_within(wait(), np.full([2, 3], 8.0), 0.1 if wire == 8 else 0)
        Path(f"finished-{backend}").touch()


def check_peer_falls_back_on_all_ranks_and_says_why():
    connect, gemm = peer.PeerGroup.connect, collective.gemm
    all_reduce, earlier = peer.PeerComm.matmul_all_reduce, {}

    def stale_when_large(own, *args):
        """As a kernel that reads a buffer before a long copy has replaced the last call's data."""
        result = all_reduce(own, *args)()
        return lambda: earlier.setdefault(own.context.wire, result) if result.size > 10**5 else result

    for words, fault in (
        ("native kernels are not in use", mock.patch.dict(os.environ, PADDLE_FP4_KERNELS="portable")),
        (
            "different hosts",
            mock.patch.object(
                peer.PeerGroup, "connect", lambda own, all: connect(own, [f"far-{a}" for a in all])
            ),
        ),
        ("self-test differs", mock.patch.object(collective, "gemm", lambda *a, **k: gemm(*a, **k) + 1)),
        ("self-test differs", mock.patch.object(peer.PeerComm, "matmul_all_reduce", stale_when_large)),
        ("shared memory", files_limited_to(1 << 20)),
    ):
        group = new_group()
        with one_fallback(words):
            with fault if RANK == 1 else contextlib.nullcontext():
                assert type(comm.connect(group, "peer", "a test")) is collective.Collective
            assert_reduces(group, "peer")
            assert_reduces(group, "auto")


def check_auto_is_peer_for_cpus_on_one_host_and_waits_as_long_as_paddle():
    layer = fp4.RowParallelLinear(8, 4, mp_group=new_group())
    layer(ones(2, 8))
    ranks = connect(layer.fp4_config)
    assert type(ranks) is peer.Peer and ranks.peer_group.bytes_sent > 0
    assert (
        ranks.context.timeout
        == inspect.signature(paddle.distributed.new_group).parameters["timeout"].default.total_seconds()
    )


def check_a_buffer_that_cannot_grow_makes_all_ranks_fall_back():
    def step(mlp, rows, limit_in):
        x = tensor(np.random.default_rng(RANK).integers(-2, 3, [rows, 512]), grad=True)
        mlp.clear_gradients(set_to_zero=False)
        with files_limited_to(1 << 20) if limit_in == "forward" else contextlib.nullcontext():
            y = mlp(x)
        with files_limited_to(1 << 20) if limit_in == "backward" else contextlib.nullcontext():
            y.backward(paddle.ones_like(y))
        return [part.numpy() for part in (y, x.grad, mlp.fc1.weight.grad, mlp.fc2.weight.grad)]

    # With the input gathered again, backward needs a second buffer while the first is in flight.
    for rows, limit_in in ((1024, "forward"), (8, "backward")):
        with mock.patch.dict(os.environ, FLAGS_NPU_MC2_Recompute="1"):
            options = {"mp_group": new_group(), "sequence_parallel": True, "recipe": "off"}
            fused, plain = (fp4.MLP(512, 16, backend=name, **options) for name in ("peer", "collective"))
        fused.set_state_dict(plain.state_dict())
        fused(ones(2, 512))
        with one_fallback("there is no buffer for .* on rank 1: can't reserve"):
            results = [step(fused, rows, limit_in if RANK == 1 else None), step(fused, rows, None)]
        for result in results:
            for found, expected in zip(result, step(plain, rows, None), strict=True):
                np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def check_the_mc2_flag_without_an_npu_logs_one_line():
    with mock.patch.dict(os.environ, FLAGS_NPU_MC2="1"), one_fallback("the device is cpu, not an Ascend NPU"):
        for _ in range(2):
            assert_reduces(new_group(), "auto")
    with pytest.raises(ValueError, match="backend='mc2' can't run here: the device is cpu"):
        assert_reduces(None, "mc2")


def lose_a_rank():
    groups = {backend: new_group() for backend in BACKENDS}
    for backend, group in groups.items():
        assert_reduces(group, backend)
    # The launcher ends the other ranks when one dies. This one has to see the death for itself.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    paddle.distributed.barrier()
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    for backend, group in groups.items():
        with pytest.raises(fp4.CommError, match="has died"):
            assert_reduces(group, backend)
        print(f"saw the death on {backend}", flush=True)


if __name__ == "__main__":
    fp4.enable_cpu_fleet()  # Without it, making several gloo groups races.
    paddle.distributed.init_parallel_env()
    if sys.argv[1:] == ["kill"]:
        lose_a_rank()
    else:
        run_checks(globals(), "2 ranks")
        paddle.distributed.barrier()
