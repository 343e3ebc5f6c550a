"""Parallel layers with float32 parameters under Paddle's `auto_cast`, which does nothing on a CPU."""

import itertools

import paddle
import pytest
from paddle.distributed import fleet

from harness import device
from paddle_fp4.nn.function import connect
from tests.distributed.ranks import layer_parts as parts
from tests.distributed.ranks.common import split_small_problems, using
from tests.distributed.ranks.under_fleet import stock_layer
from tests.tensors import array, tensor


def parallel_layers(name):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    fleet.meta_parallel.model_parallel_random_seed(1)
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    split_small_problems()
    cases = itertools.product(parts.KINDS, parts.RECIPES.items(), [("O1", "float16"), ("O2", "bfloat16")])
    with using(name) as backend:
        world = parts.World(group, name, backend)
        for kind, (label, recipe), (level, dtype) in cases:
            problem = parts.Problem.draw(world, kind, (4,), depth=32, cols=16)
            paddle.seed(0)
            expected = problem.run(problem.layer(recipe), "float32")
            paddle.seed(0)
            layer, x = problem.layer(recipe), tensor(problem.own_x, grad=True)
            stock = stock_layer(problem)
            with paddle.amp.auto_cast(level=level, dtype=dtype, use_promote=False):
                y = layer(x)
                assert y.dtype == stock(x).dtype, (kind, label, level)
            assert level == "O1" or y.dtype == getattr(paddle, dtype)
            y.backward(tensor(problem.own_grad, dtype).astype(y.dtype))
            grads = {"dx": x.grad, "dw": layer.weight.grad, "db": layer.bias.grad}
            assert {grad.dtype for grad in grads.values()} == {paddle.float32}
            got = {part: array(values) for part, values in (grads | {"y": y}).items()}
            if (kind, label) == ("row_sequence", "nvfp4"):
                # The gathered gradient is unpacked to its own dtype and rounded at random again.
                del expected["dw"]
            parts.assert_close(got, expected, parts.rounding_limit(dtype), f"{kind}, {label}, {dtype}")
    return type(connect(layer.fp4_config)).__name__.lower()


@pytest.mark.parametrize(
    ("backend", "path"),
    [
        *((backend, "native") for backend in ("collective", "pipelined", "peer", "mc2")),
        pytest.param("collective", "portable", marks=pytest.mark.slow),
    ],
)
def test_parallel_layers_give_each_gradient_its_tensors_dtype(backend, path):
    assert device.call(parallel_layers, backend, nproc=2, kernels=path) == [backend] * 2
