"""The parallel layers' results under every recipe: on gloo as Paddle ships it, or on a device."""

import itertools
import sys

import numpy as np
import paddle
import pytest

import paddle_fp4 as fp4
from tests.distributed.ranks.common import (
    array,
    assert_equal,
    count_mc2_calls,
    tensor,
)
from tests.distributed.ranks.layer_parts import (
    KINDS,
    RECIPES,
    Problem,
    assert_close,
    compare_with_plain_layers,
    normal,
    parallel_layer,
    regathering,
    run_on_backends,
    step,
)


def check_loud_tokens_leave_nvfp4s_weight_gradient_alone(world):
    for kind, regather in [*((kind, False) for kind in KINDS), ("column_sequence", True)]:
        problem = Problem.draw(world, kind, lead=(32,))
        problem.x[::8] *= 64
        problem.grad[::8] /= 64
        problem.grad[::16] = 0
        with regathering(regather):
            found = problem.run(problem.layer(RECIPES["nvfp4"]))
        assert_close(found, {"dw": problem.exact()["dw"]}, 0.28, kind)


def check_each_layer_equals_plain_layers_on_its_shards(world):
    calls = count_mc2_calls()
    for kind, name in itertools.product(KINDS, RECIPES):
        compare_with_plain_layers(Problem.draw(world, kind, cols=112), name, steps=2)
        compare_with_plain_layers(Problem.draw(world, kind), name)
    assert bool(calls) == (world.name == "mc2" and world.size != 3)


def check_odd_shapes(world):
    for kind, name, lead in itertools.product(KINDS, RECIPES, [(0,), (1,), (3, 2), (129,)]):
        problem = Problem.draw(world, kind, lead, depth=17, cols=15)
        if lead != (0,):
            compare_with_plain_layers(problem, name)
            continue
        got = problem.run(problem.layer(RECIPES[name]))
        assert got["y"].shape == (0, 15) and got["dx"].shape == (0, 17)
        assert_equal(got["dw"], np.zeros([17, 15]))


def check_full_histories_stay_equal_on_all_ranks(world):
    for kind, scaler in (("column_sequence", "input"), ("row_sequence", "gradient")):
        problem = Problem.draw(world, kind, (2,), depth=32, cols=32)
        compare_with_plain_layers(problem, "fp8", steps=18)
        layer = problem.layer("fp8")
        problem.run(layer)
        whole = problem.x if scaler == "input" else problem.grad
        assert getattr(layer.fp4_state, scaler).amax_history == [np.abs(whole).max()]


def check_sequence_layers_take_two_or_three_axes(world):
    for kind, name in itertools.product(KINDS[2:], RECIPES):
        problem, results = Problem.draw(world, kind, (3, 2), depth=32, cols=16), []
        for shaped in (lambda m: m, lambda m: m.reshape(-1, m.shape[-1])):
            paddle.seed(0)
            results.append(
                step(problem.layer(RECIPES[name]), shaped(problem.own_x), shaped(problem.own_grad))
            )
        assert_equal(results[0]["dw"], results[1]["dw"], f"{kind}, {name}")


def check_a_zero_weight_leaves_the_bias_once(world):
    for kind, recipe in itertools.product(KINDS, RECIPES.values()):
        problem = Problem.draw(world, kind, (2,))
        problem.weight[:], problem.bias[:], problem.x[0] = 0, 1, 0
        got = problem.run(problem.layer(recipe))
        assert (got["y"] == 1).all() and all(np.isfinite(values).all() for values in got.values())


def check_ranks_of_ones_and_of_64s(world):
    for name, recipe in RECIPES.items():
        # What nvfp4's scales and fp4's weight scales hold exactly is 6 times a power of two.
        levels = np.array([64.0, 1.0, 1.0][: world.size]) * (6 if name.startswith("nvfp4") else 1)
        layer = parallel_layer(world, "column_sequence", 6 * np.eye(256), np.zeros(256), recipe)
        y = array(layer(tensor(np.full([4, 256], levels[world.rank]), world.dtype)))
        # FP8's scale serves all ranks' rows, and 448 / 64 is an e4m3 value, so only fp32 rounds.
        expected = np.repeat(levels, 4)[:, None] * np.full(256, 6)
        np.testing.assert_allclose(y, expected, rtol=1e-6, err_msg=name)


def check_a_non_finite_value_on_one_rank_stops_every_rank(world):
    for sequence, name, poison, place in itertools.product(
        (False, True), RECIPES, (np.nan, np.inf), ("x", "grad")
    ):
        suffix = "_sequence" if sequence else ""
        first, second = (Problem.draw(world, kind + suffix, (2,), 32, 32) for kind in ("column", "row"))
        if world.rank == world.size - 1:
            (first.own_x if place == "x" else second.own_grad)[1, 7] = poison
        model = paddle.nn.Sequential(first.layer(RECIPES[name]), second.layer(RECIPES[name]))
        x = tensor(first.own_x, world.dtype, grad=True)
        y = model(x)
        # A loss carries a bad output into the gradient.
        y.backward(tensor(second.own_grad + 0 * array(y), world.dtype))
        what = f"{name}, sequence={sequence}, {poison} in {place}"
        if place == "x":
            assert not np.isfinite(world.of_all(array(y))).all(), what
        if sequence or place == "x":
            assert not np.isfinite(array(model[1].weight.grad)).all(), what
            assert not np.isfinite(array(model[0].weight.grad)).all(), what
        else:
            assert not np.isfinite(array(x.grad)).all(), what
        scalers = [layer for layer in model.sublayers() if isinstance(layer, fp4.DelayedScaler)]
        assert all(np.isfinite(scaler.amax_history).all() for scaler in scalers), what


def check_whole_inputs_and_outputs(world):
    width = 8 * world.size
    x, weight, bias, grad = (
        normal(0, 3, 2, width),
        normal(1, width, width),
        normal(2, width),
        normal(3, 3, 2, width),
    )
    whole = {"y": x @ weight + bias, "dx": grad @ weight.T}
    dw, db = x.reshape(6, -1).T @ grad.reshape(6, -1), grad.sum((0, 1))
    column = parallel_layer(world, "column", world.own(weight, 1), world.own(bias), "off", gather_output=True)
    assert_close(step(column, x, grad), whole | {"dw": world.own(dw, 1), "db": world.own(db)}, 1e-5)
    row = parallel_layer(world, "row", world.own(weight), bias, "off", input_is_parallel=False)
    assert_close(step(row, x, grad), whole | {"dw": world.own(dw), "db": db}, 1e-5)


def check_frozen_layers_pass_the_same_gradient(world):
    for kind, name in itertools.product(KINDS, ("fp4", "fp8", "mxfp4", "nvfp4")):
        problem, results = Problem.draw(world, kind, (2,)), []
        for frozen in (False, True):
            paddle.seed(0)
            layer, x = problem.layer(name), tensor(problem.own_x, world.dtype, grad=True)
            layer.weight.stop_gradient = True
            if frozen:
                fp4.freeze(layer)
            y = layer(x)
            y.backward(tensor(problem.own_grad, world.dtype))
            results.append({"y": array(y), "dx": array(x.grad)})
        assert_close(*results, 0, f"{kind}, {name}")


def check_a_resumed_run_equals_the_unbroken_one(world):
    first, second = (Problem.draw(world, kind, (2,), 32, 32) for kind in KINDS[2:])

    def train(model, steps):
        optimizer, outputs = paddle.optimizer.SGD(0.01, parameters=model.parameters()), []
        for number in steps:
            y = model(tensor(first.own_x * (1 + number % 3), world.dtype))
            y.backward(tensor(array(y) / 64, world.dtype))
            optimizer.step()
            optimizer.clear_grad()
            outputs.append(array(y))
        return np.array(outputs)

    for name in ("fp4", "fp8", "nvfp4"):
        unbroken, resumed = (paddle.nn.Sequential(first.layer(name), second.layer(name)) for _ in range(2))
        before = train(unbroken, range(20))
        assert not np.array_equal(before[0], before[18]), "the optimizer's changes had no effect"
        path = f"rank{paddle.distributed.get_rank()}.pdparams"
        paddle.save(unbroken.state_dict(), path)
        resumed.set_state_dict(paddle.load(path))
        assert_equal(train(resumed, range(20, 24)), train(unbroken, range(20, 24)), name)


def check_bad_sizes_are_refused_before_any_collective(world):
    problem = Problem.draw(world, "row_sequence", (1,), 8, 8)
    layer = problem.layer("fp4")
    if world.rank == 0:
        for error, x in (
            (ValueError, tensor(np.ones([world.size + 1, 8]))),
            (ValueError, tensor(np.ones([world.size, 9]))),
            (TypeError, paddle.ones([world.size, 8], "int32")),
        ):
            with pytest.raises(error, match="x has"):
                layer(x)
        with pytest.raises(ValueError, match="does not divide"):
            fp4.ColumnParallelLinear(8, 7, mp_group=world.group)
    assert problem.run(layer)["y"].shape == (1, 8)


if __name__ == "__main__":
    paddle.seed(0)
    backend, *only = sys.argv[1:]
    run_on_backends({name: globals()[name] for name in only} or globals(), backend)
