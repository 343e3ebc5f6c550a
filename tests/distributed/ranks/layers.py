"""The parallel layers under every recipe, on one backend: on gloo as Paddle ships it, or on a device."""

import contextlib
import gc
import itertools
import logging
import os
import sys
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import paddle_fp4 as fp4
from paddle_fp4 import comm
from paddle_fp4.compat import mc2
from paddle_fp4.core import linear
from paddle_fp4.core.meter import meter
from paddle_fp4.nn.function import connect
from paddle_fp4.ops import ops_for
from paddle_fp4.paddle_api.cpu_fleet import let_ranks_leave_in_any_order
from tests import reference
from tests.distributed.ranks.common import (
    array,
    assert_equal,
    count_mc2_calls,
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
    normal,
    parallel_layer,
    relative_error,
    rounding_limit,
    step,
)
from tests.tensors import stride_kernels

# From this size on a CPU multiplies in int8, and may move a freshly cast gradient by this share of its norm.
# Whether a gradient is fresh depends on the layout, so only smaller weights pin dx down to rounding.
INT8_WEIGHTS, INT8_ROUNDING = 1 << 15, 2.0**-6


@contextlib.contextmanager
def regathering(on=True):
    """Not `mock.patch.dict`, which is slow: it rewrites the whole environment."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLAGS_NPU_MC2_Recompute", str(int(on)))
        yield


def compare_with_plain_layers(problem, name, steps=1):
    world, what = problem.world, f"{problem.kind}, {name}, x {problem.x.shape}"
    layer = problem.layer(RECIPES[name])
    plain = problem.plain_layer(RECIPES[name], layer)
    for _ in range(steps):
        got, expected = problem.run(layer), problem.combine(step(plain, problem.x, problem.grad, world.dtype))
        if problem.kind == "row_sequence" and name == "nvfp4":
            # Each rank rounds its own rows at random, so only the size of the noise can be compared,
            # and only where there are enough values to measure it.
            exact = problem.exact()
            for part in ("dx", "dw"):
                noise = relative_error(expected.pop(part), exact[part])
                assert problem.x.size < 1000 or relative_error(got[part], exact[part]) <= 1.5 * noise, what
        if problem.kind == "row_sequence" and world.name == "mc2" and name in ("fp4", "w4a8", "w8a4"):
            # MC2 multiplies the gathered gradient as it is, with no cast to FP8.
            weight = reference.recipe_operands("fp4", problem.weight, problem.weight, name != "w8a4")[1]
            if problem.grad.shape[-1] >= 256 and world.size != 3:
                expected["dx"] = problem.grad @ weight.T
        if problem.weight.size >= INT8_WEIGHTS and name != "off" and "dx" in expected:
            assert_close(got, {"dx": expected.pop("dx")}, rounding_limit(world.dtype) + INT8_ROUNDING, what)
        assert_close(got, expected, rounding_limit(world.dtype), what)
        problem.x *= 0.5
        problem.grad *= 2
    if name == "off":
        assert_close(problem.run(layer), problem.exact(), rounding_limit(world.dtype), what)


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


def check_every_stop_gradient_pattern(world):
    for kind, name in itertools.product(KINDS, RECIPES):
        problem = Problem.draw(world, kind, (2,), depth=32, cols=16)
        paddle.seed(0)
        expected = problem.run(problem.layer(RECIPES[name]))
        patterns = itertools.product((False, True), repeat=3)
        for wanted, mode in itertools.product(patterns, ("keep", "recompute", "regather")):
            if mode == "regather" and kind != "column_sequence":
                continue
            paddle.seed(0)
            with regathering(mode == "regather"):
                layer = problem.layer(RECIPES[name])
            leaves = {"dx": tensor(problem.own_x, world.dtype), "dw": layer.weight, "db": layer.bias}
            for leaf, is_wanted in zip(leaves.values(), wanted, strict=True):
                leaf.stop_gradient = not is_wanted
            again = mode == "recompute" and any(wanted)
            if again:
                y = recompute(layer, leaves["dx"], use_reentrant=wanted[0])
            else:
                y, kept = saved_activations(layer, leaves["dx"])
            what = f"{kind}, {name}, {mode}, gradients for x, weight and bias: {wanted}"
            assert y.stop_gradient != any(wanted), what
            if any(wanted):
                y.backward(tensor(problem.own_grad, world.dtype))
            assert again or (kept > 0) == wanted[1], what
            assert [leaf.grad is not None for leaf in leaves.values()] == list(wanted), what
            got = {part: array(leaf.grad) for part, leaf in leaves.items() if leaf.grad is not None}
            assert_close(expected, got, 0, what)


def saved_activations(layer, x):
    """Return the output, and the bytes of saved matrices beyond those that are saved for no tokens."""

    def run(x):
        sizes = []

        def measure(t):
            sizes.append(t.size * t.element_size() * (t.ndim == 2))
            return t

        with paddle.autograd.saved_tensors_hooks(measure, lambda t: t):
            return layer(x), sum(sizes)

    (_, fixed), (y, total) = run(x[:0]), run(x)
    return y, total - fixed


def check_regathering_saves_one_shard_and_changes_nothing(world):
    for name, recipe in RECIPES.items():
        problem, results, counts = Problem.draw(world, "column_sequence", (16,), cols=112), [], []
        for on in (False, True):
            paddle.seed(0)
            with regathering(on):
                layer = problem.layer(recipe)
            meter.reset()
            results.append(problem.run(layer))
            gathered = meter.gathered_bytes
            counts.append((saved_activations(layer, tensor(problem.own_x, world.dtype))[1], gathered))
        assert_close(*results, 0, name)
        assert counts[1][0] * world.size == counts[0][0] > 0, name
        assert counts[1][1] == 2 * counts[0][1], name


def check_regathering_at_a_size_that_mc2_takes_both_ways(world):
    problem = Problem.draw(world, "column_sequence")
    with regathering():
        compare_with_plain_layers(problem, "fp4")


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


def check_memory_is_flat_while_outputs_are_kept(world):
    def resident_bytes():
        gc.collect()
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    layer = parallel_layer(world, "column_sequence", np.ones([2048, 1]), np.zeros(1), "off")
    values, kept = np.ones([32, 2048], "float32"), []
    for number in range(220):
        if number == 20:
            before = resident_bytes()
        kept.append(layer(tensor(values, world.dtype)))
        kept[-1].backward(tensor(np.ones(kept[-1].shape), world.dtype))
    # Keeping the gathered inputs would take at least 50 MB.
    assert resident_bytes() - before < 12e6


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


def main():
    let_ranks_leave_in_any_order()
    paddle.distributed.init_parallel_env()
    paddle.seed(0)
    logging.disable(logging.WARNING)  # recompute warns at each call without an input gradient
    split_small_problems()
    group = comm.backends.resolve_group(None)
    name, *only = sys.argv[1:]
    checks = {key: check for key, check in globals().items() if key in only or not only}
    with using(name) as backend:
        run_checks(checks, name, World(group, name, backend))
    paddle.distributed.barrier()


if __name__ == "__main__":
    main()
