"""Packed gathers on the portable path, launched with FLAGS_use_stride_kernel=0 and some recipes."""

import os
import sys
from functools import partial

import numpy as np
import paddle
from numpy.testing import assert_array_equal

import paddle_fp4 as fp4
from paddle_fp4.comm.gloo_group import GlooGroup
from paddle_fp4.paddle_api.cpu_fleet import let_ranks_leave_in_any_order
from tests.distributed.ranks.common import split_small_problems
from tests.npu import count_kernels, on_the_host, step_of
from tests.tensors import array, normal, tensor


def check_a_gather(rank, backend, options):
    shards = [fp4.quantize(tensor(normal(12, 201, seed=i), "bfloat16"), **options) for i in range(2)]
    gather = partial(fp4.all_gather_matmul, shards[rank], tensor(normal(201, 3), "bfloat16"), backend=backend)
    assert_array_equal(
        array(gather()[1].dequantize()), np.concatenate([array(x.dequantize()) for x in shards])
    )
    assert not (found := on_the_host(count_kernels(gather))), (backend, options, found)


def check_a_step(layer):
    step = step_of(layer, 32, layer.weight.shape[0], "bfloat16")
    assert not (found := on_the_host(count_kernels(step))), (layer, found)


def main():
    os.environ["PADDLE_FP4_KERNELS"] = "portable"
    assert not paddle.get_flags("FLAGS_use_stride_kernel")["FLAGS_use_stride_kernel"]
    let_ranks_leave_in_any_order()
    paddle.distributed.init_parallel_env()
    split_small_problems()
    # Only on gloo do ranks compare each call's description, which they read on the host.
    launch = GlooGroup._launch
    GlooGroup._launch = lambda group, collective, call: launch(group, collective, None)
    group = paddle.distributed.get_group(0)
    for backend in ("collective", "pipelined"):
        for options in ({"clip": 0.97}, {"format": "e4m3", "granularity": "tensor"}, {"format": "nvfp4"}):
            check_a_gather(group.rank, backend, options)
        for recipe in sys.argv[1:]:
            common = {"mp_group": group, "recipe": recipe, "backend": backend}
            check_a_step(fp4.ColumnSequenceParallelLinear(208, 32, gather_output=False, **common))
            check_a_step(fp4.RowSequenceParallelLinear(416, 16, input_is_parallel=True, **common))
    print("all checks passed")


if __name__ == "__main__":
    main()
