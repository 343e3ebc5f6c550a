"""The classes that have PaddleNLP's MC2 names give the parallel layers' results."""

import itertools
import os
import sys
from unittest import mock

import paddle

from paddle_fp4.compat import mc2
from tests.distributed.ranks.common import (
    array,
    tensor,
)
from tests.distributed.ranks.layer_parts import (
    KINDS,
    Problem,
    assert_close,
    run_on_backends,
)


def check_paddlenlps_mc2_names(world):
    cores = (
        mc2.MC2ColumnParallelCoreLinear,
        mc2.MC2RowParallelCoreLinear,
        mc2.MC2ColumnSeqParallelCoreLinear,
        mc2.MC2RowSeqParallelCoreLinear,
    )
    assert mc2.is_mc2_valid() == (world.name == "mc2")
    for (kind, core), flag in itertools.product(zip(KINDS, cores, strict=True), ("", "fp4")):
        problem = Problem.draw(world, kind, (2, 2))
        problem.bias[:] = 0
        expected = problem.run(problem.layer(flag or "off"))
        with mock.patch.dict(
            os.environ, FLAGS_FP4_COMM=world.backend, FLAGS_FP4_RECIPE=flag, FLAGS_FP4_WIRE="16"
        ):
            x, weight = tensor(problem.own_x, world.dtype, grad=True), tensor(problem.weight, grad=True)
            y = core.apply(x, weight, world.group)
            y.backward(tensor(problem.own_grad, world.dtype))
            assert_close(expected, {"y": array(y), "dx": array(x.grad), "dw": array(weight.grad)}, 0, kind)
            if kind.endswith("sequence"):
                is_column = kind.startswith("column")
                build = mc2.MC2ColumnSeqParallelLinear if is_column else mc2.MC2RowSeqParallelLinear
                sizes = (256, 256 * world.size) if is_column else (256 * world.size, 256)
                layer = build(*sizes, has_bias=True, mp_group=world.group)
                layer.weight.set_value(weight)
                assert_close(problem.run(layer), expected, 0, kind)


if __name__ == "__main__":
    paddle.seed(0)
    run_on_backends(globals(), sys.argv[1])
