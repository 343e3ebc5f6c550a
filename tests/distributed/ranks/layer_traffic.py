"""What the parallel layers send, and what they compute meanwhile."""

import os
import sys
from unittest import mock

import numpy as np
import paddle

import paddle_fp4 as fp4
from paddle_fp4.core import linear
from paddle_fp4.nn.function import connect
from paddle_fp4.ops import ops_for
from tests.distributed.ranks.common import (
    array,
    assert_equal,
    tensor,
)
from tests.distributed.ranks.layer_parts import (
    Problem,
    assert_close,
    normal,
    parallel_layer,
    regathering,
    run_on_backends,
)
from tests.tensors import stride_kernels


def check_backward_computes_while_collectives_are_in_flight(world):
    events = []

    def logged(name, method):
        def start(*args, **named):
            events.append(f"start {name}")
            wait = method(*args, **named)
            return lambda: (events.append(f"wait {name}"), wait())[1]

        return start

    problem = Problem.draw(world, "column_sequence")
    with regathering():
        layer = problem.layer("fp4")
    x = tensor(problem.own_x, world.dtype, grad=True)
    y, gemm, bind_comm = layer(x), linear.gemm, linear.bind_comm

    def logging_comm(ops, args):
        comm = bind_comm(ops, args)
        comm.all_gather = logged("gather", comm.all_gather)
        comm.matmul_reduce_scatter = logged("dx", comm.matmul_reduce_scatter)
        return comm

    def logged_gemm(*args, **named):
        events.append(f"dw with {named['spare_processors']} spare")
        return gemm(*args, **named)

    # A replay keeps the order of its recording.
    ops_for(x).programs.clear()
    with mock.patch.object(linear, "bind_comm", logging_comm), mock.patch.object(linear, "gemm", logged_gemm):
        y.backward(tensor(problem.grad, world.dtype))
    spare = 0 if world.name == "peer" else 32
    assert events == ["start gather", "start dx", "wait gather", f"dw with {spare} spare", "wait dx"]


def check_a_gathered_value_takes_at_most_0_6_bytes(world):
    x = tensor(normal(0, 8, 4096), "bfloat16", grad=True)
    for name, limit in (("fp4", 0.6), ("mxfp4", 0.6), ("nvfp4", 0.6), ("fp8", 1.0)):
        layer = parallel_layer(world, "column_sequence", np.ones([4096, 8]), np.zeros(8), name)
        ranks = connect(layer.fp4_config)
        ops_for(x).programs.clear()
        # Under MC2 this is the copy kept for backward. Its own op moves dequantized values as well.
        if world.name == "peer":
            before = ranks.peer_group.bytes_sent
            layer(x)
            # The amax that the ranks agree on takes 4 bytes.
            sent = (ranks.peer_group.bytes_sent - before) / (world.size - 1) - 4 * (name in ("fp8", "nvfp4"))
        else:
            with mock.patch.object(ranks.group, "all_gather", wraps=ranks.group.all_gather) as gathers:
                layer(x)
            sent = sum(call.args[0].size * call.args[0].element_size() for call in gathers.call_args_list)
            assert world.name == "pipelined" or gathers.call_count == 1
        assert 0.5 <= sent / x.size <= limit, (name, sent / x.size)


def check_a_packed_gather_needs_no_stride_kernels(world):
    problem = Problem.draw(world, "column_sequence", (4,), cols=16)
    for kernels in ("native", "portable") if world.name == "collective" else ("native",):
        with mock.patch.dict(os.environ, PADDLE_FP4_KERNELS=kernels):
            packed, w = (
                fp4.quantize(tensor(problem.own_x, world.dtype), clip=0.97),
                tensor(problem.weight, world.dtype),
            )
            expected = problem.run(problem.layer("fp4"))
            whole = fp4.all_gather_matmul(packed, w, world.group, backend=world.backend)[1]
            with stride_kernels(False):
                assert_close(expected, problem.run(problem.layer("fp4")), 0, kernels)
                again = fp4.all_gather_matmul(packed, w, world.group, backend=world.backend)[1]
                assert_equal(again.dequantize(), array(whole.dequantize()))


if __name__ == "__main__":
    paddle.seed(0)
    run_on_backends(globals(), sys.argv[1])
