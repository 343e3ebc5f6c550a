"""The layers on fleet's tensor-parallel groups: ranks 0 and 1, and ranks 2 and 3."""

import sys

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import mix_precision_utils
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

import paddle_fp4 as fp4
from tests.distributed.ranks.common import (
    array,
    assert_equal,
    run_checks,
    split_small_problems,
    tensor,
    using,
)
from tests.distributed.ranks.layer_parts import KINDS, RECIPES, Problem, World, assert_close, assign, step
from tests.distributed.ranks.layers import compare_with_plain_layers


def draw(world, kind):
    # Each pair of ranks has other data, which must not reach the other pair.
    return Problem.draw(world, kind, (3, 2), depth=32, cols=16, seed=world.group.ranks[0])


def stock_layer(problem):
    depth, cols = problem.weight.shape
    layer = {
        "column": lambda: fleet.meta_parallel.ColumnParallelLinear(
            depth, 2 * cols, has_bias=True, gather_output=False
        ),
        "row": lambda: fleet.meta_parallel.RowParallelLinear(2 * depth, cols, input_is_parallel=True),
        "column_sequence": lambda: sequence.ColumnSequenceParallelLinear(
            depth, 2 * cols, has_bias=True, gather_output=False
        ),
        "row_sequence": lambda: sequence.RowSequenceParallelLinear(2 * depth, cols, input_is_parallel=True),
    }[problem.kind]()
    return assign(layer, problem.weight, problem.bias)


def check_off_equals_fleets_own_layers(world):
    for kind in KINDS:
        problem = draw(world, kind)
        assert_close(problem.run(problem.layer("off")), problem.run(stock_layer(problem)), 1e-5, kind)


def check_each_recipe_on_a_sub_group(world):
    for kind in KINDS:
        # A plain layer draws nvfp4's random bits by its group under fleet, so it is no reference for them.
        for name in (name for name in RECIPES if name != "nvfp4"):
            compare_with_plain_layers(draw(world, kind), name)


def check_converted_layers_equal_built_ones_and_load_back(world):
    for kind in KINDS:
        problem = draw(world, kind)
        model = paddle.nn.Sequential(stock_layer(problem))
        fp4.convert(model, "fp4")
        assert_close(problem.run(model[0]), problem.run(problem.layer("fp4")), 1e-6, kind)
        stock = stock_layer(problem)
        stock.weight.set_value(np.zeros_like(problem.weight, "float32"))
        assert stock.set_state_dict(model[0].state_dict()) == ([], [])
        assert_equal(stock.weight, problem.weight)


def check_fleets_hook_sums_the_row_bias_gradient_once(world):
    for recipe in RECIPES.values():
        options = {"recipe": recipe, "backend": world.backend, "input_is_parallel": True}
        for build, rows in ((fp4.RowSequenceParallelLinear, 3), (fp4.RowParallelLinear, 6)):
            layer = assign(build(16, 4, **options), np.zeros([8, 4]), np.ones(4))
            sequence.register_sequence_parallel_allreduce_hooks(layer, 1, False)
            got = step(layer, np.ones([6, 8]), np.ones([rows, 4]))
            assert_equal(got["y"], np.ones([rows, 4]))
            assert_equal(got["db"], np.full(4, 6))


def check_main_grad_counts_each_step_once(world):
    for kind in KINDS:
        problem = draw(world, kind)
        expected = problem.run(problem.layer("fp4"))
        layer = problem.layer("fp4")
        mix_precision_utils.MixPrecisionLayer(layer, dtype="bfloat16")
        for _ in range(2):
            layer(tensor(problem.own_x)).backward(tensor(problem.own_grad))
        got = {"dw": array(layer.weight.main_grad) / 2, "db": array(layer.bias.main_grad) / 2}
        assert_close(expected, got, 1e-6, kind)


def main():
    fp4.enable_cpu_fleet()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 2, "mp_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    fleet.meta_parallel.model_parallel_random_seed(0)
    split_small_problems()
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    for name in sys.argv[1].split(","):
        with using(name) as backend:
            run_checks(globals(), name, World(group, name, backend))
    paddle.distributed.barrier()


if __name__ == "__main__":
    main()
