"""The layers on fleet's tensor-parallel groups: ranks 0 and 1, and ranks 2 and 3."""

import sys
from unittest import mock

import numpy as np
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import mix_precision_utils
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

import paddle_fp4 as fp4
from paddle_fp4 import comm
from paddle_fp4.core.meter import meter
from tests.distributed.ranks.common import (
    array,
    assert_equal,
    run_checks,
    split_small_problems,
    tensor,
    using,
)
from tests.distributed.ranks.layer_parts import (
    KINDS,
    RECIPES,
    Problem,
    World,
    assert_close,
    assign,
    compare_with_plain_layers,
    normal,
    relative_error,
    step,
)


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


def check_replicas_round_alike_whatever_their_generators(world):
    paddle.seed(paddle.distributed.get_rank())
    layer = assign(fp4.Linear(32, 16, recipe="nvfp4"), normal(0, 32, 16), np.zeros(16))
    gradient = step(layer, normal(1, 8, 32), normal(2, 8, 16))["dw"]
    first, second = np.split(array(comm.gather_last_axis(tensor(gradient), world.group)), 2, axis=1)
    assert_equal(first, second)


def check_fleets_switches_are_honoured(world):
    problem, configs = (
        draw(world, "column_sequence"),
        fleet.fleet._user_defined_strategy.hybrid_configs["mp_configs"],
    )
    expected = problem.run(problem.layer("fp4"))
    configs.recompute_allgather = configs.mp_fused_linear_param_grad_add = True
    layer, returned = problem.layer("fp4"), []
    configs.recompute_allgather = configs.mp_fused_linear_param_grad_add = False
    layer.weight._register_grad_hook(
        lambda grad: returned.append(grad is not None and grad._is_initialized())
    )
    for _ in range(2):
        meter.reset()
        y = layer(tensor(problem.own_x))
        in_forward = meter.gathered_bytes
        y.backward(tensor(problem.own_grad))
        assert meter.gathered_bytes == 2 * in_forward > 0
    assert sum(returned) == 1, "the second gradient was not added inside its GEMM"
    assert_close(expected, {"dw": array(layer.weight.grad) / 2}, 1e-6)


def check_a_swiglu_checkpoint_loads_under_another_degree(world):
    x = tensor(normal(0, 4, 16))

    def build(seed, degree):
        paddle.seed(seed)
        mlp = fp4.MLP(
            16, 24, activation="swiglu", recipe="off", mp_group=world.group if degree == 2 else None
        )
        for parameter in mlp.fc1.parameters():
            parameter.set_value(normal(seed + world.rank % degree, *parameter.shape).astype("float32"))
        mlp.fc2.weight.set_value(normal(seed + world.rank % degree, *mlp.fc2.weight.shape).astype("float32"))
        return mlp

    for saved, loaded in ((2, 1), (1, 2), (2, 2)):
        folder, source, target = f"{world.name}{saved}{loaded}", build(10, saved), build(20, loaded)
        # Paddle's own entries, as the first release saved them, and this release's.
        state = (paddle.nn.Layer if saved == 2 else fp4.MLP).sharded_state_dict(source)
        paddle.distributed.save_state_dict(state, folder)
        paddle.distributed.barrier()
        # Paddle's load on several ranks moves each CPU tensor to a GPU and back.
        with mock.patch.object(paddle.Tensor, "cuda", lambda tensor: tensor.clone()):
            paddle.distributed.load_state_dict(target.sharded_state_dict(), folder)
        for _ in range(2):
            assert relative_error(array(target(x)), array(source(x))) < 1e-6, (saved, loaded)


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
