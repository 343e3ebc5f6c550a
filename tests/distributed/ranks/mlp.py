"""The tensor- and sequence-parallel MLP, on each backend."""

import itertools
import os
import sys
from unittest import mock

import numpy as np
import paddle

import paddle_fp4 as fp4
from paddle_fp4.cli.memory import measure_kept
from tests.distributed.ranks.common import array, tensor
from tests.distributed.ranks.layer_parts import (
    RECIPES,
    assert_close,
    assign,
    normal,
    rounding_limit,
    run_on_backends,
)

WIDTH, HIDDEN, TOKENS = 256, 512, 8
ACTIVATIONS = {
    "gelu": lambda h: paddle.nn.functional.gelu(h, approximate=True),
    "swiglu": lambda h: paddle.nn.functional.silu(h[..., : h.shape[-1] // 2]) * h[..., h.shape[-1] // 2 :],
}
X, GRAD, RESIDUAL_GRAD = (normal(seed, TOKENS, 2, WIDTH) for seed in range(3))


def whole_parameters(activation):
    columns = HIDDEN * (2 if activation == "swiglu" else 1)
    return normal(3, WIDTH, columns) / 16, normal(4, columns), normal(5, HIDDEN, WIDTH) / 16, normal(6, WIDTH)


def shards(world, activation, w1, b1, w2, b2):
    """A rank holds its part of the gate, followed by its part of the up projection."""
    halves = 2 if activation == "swiglu" else 1
    w1, b1 = (np.concatenate([world.own(h, -1) for h in np.split(p, halves, -1)], -1) for p in (w1, b1))
    return w1, b1, world.own(w2), b2


def build(world, activation, sequence, recipe, regather=False, **options):
    paddle.seed(0)
    with mock.patch.dict(os.environ, FLAGS_NPU_MC2_Recompute=str(int(regather))):
        shared = {"mp_group": world.group, "sequence_parallel": sequence, "backend": world.backend}
        shared["wire"] = 16  # wire.py has 8
        mlp = fp4.MLP(WIDTH, HIDDEN, activation=activation, recipe=recipe, **shared, **options)
    w1, b1, w2, b2 = shards(world, activation, *whole_parameters(activation))
    assign(mlp.fc1, w1, b1)
    assign(mlp.fc2, w2, b2)
    return mlp


def run(world, model, parameters, sequence, dtype):
    """`model` gives the output, or the output and the residual."""
    x, *grads = (tensor(world.own(m) if sequence else m, dtype) for m in (X, GRAD, RESIDUAL_GRAD))
    x.stop_gradient = False
    outputs = model(x)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    paddle.autograd.backward(outputs, grads[: len(outputs)])
    results = {"y": outputs[0], "dx": x.grad}
    results |= {name: p.grad for name, p in zip(("dw1", "db1", "dw2", "db2"), parameters, strict=True)}
    return {name: array(values) for name, values in results.items() if values is not None}


def run_mlp(world, mlp, sequence, dtype=None):
    return run(world, mlp, mlp.parameters(), sequence, dtype or world.dtype)


def two_plain_linears(world, activation, sequence, residual):
    """This rank's part of what Paddle's own ops give in one process."""
    w1, b1, w2, b2 = parameters = [tensor(p, grad=True) for p in whole_parameters(activation)]
    got = run(world, lambda x: ACTIVATIONS[activation](x @ w1 + b1) @ w2 + b2, parameters, False, "float32")
    got["dx"] += RESIDUAL_GRAD * residual
    names = ("dw1", "db1", "dw2", "db2")
    got |= zip(names, shards(world, activation, *(got[name] for name in names)), strict=True)
    if sequence:
        got |= {"y": world.own(got["y"]), "dx": world.own(got["dx"]), "db2": world.own(GRAD).sum((0, 1))}
    return got


def check_off_equals_two_plain_linears(world):
    for activation, sequence, residual in itertools.product(ACTIVATIONS, (False, True), (False, True)):
        expected = two_plain_linears(world, activation, sequence, residual)
        for level, regather in itertools.product(range(3), {False, sequence}):
            mlp = build(
                world, activation, sequence, "off", regather, checkpoint_lvl=level, return_residual=residual
            )
            what = (
                f"{activation}, level {level}, sequence={sequence}, residual={residual}, regather={regather}"
            )
            assert_close(run_mlp(world, mlp, sequence), expected, rounding_limit(world.dtype), what)


def kept_beside_input(mlp):
    x = tensor(np.ones([64, mlp.fc1.weight.shape[0]]), grad=True)
    return measure_kept(mlp, lambda: mlp(x))[1] - (not mlp.training) * 4 * x.size


def check_each_recipe_equals_its_unfused_layers_at_each_level(world):
    for (name, recipe), sequence in itertools.product(RECIPES.items(), (False, True)):
        activation = "swiglu" if sequence else "gelu"
        mlp = build(world, activation, sequence, recipe)
        unfused = paddle.nn.Sequential(mlp.fc1, _Activation(activation), mlp.fc2)
        expected = run(world, unfused, mlp.parameters(), sequence, "float32")
        saved, results = [], []
        for level in range(3):
            mlp = build(world, activation, sequence, recipe, regather=level == 2, checkpoint_lvl=level)
            results.append(run_mlp(world, mlp, sequence, "float32"))
            saved.append(kept_beside_input(mlp))
            assert_close(results[level], results[0], 1e-6, f"{name}, level {level}, sequence={sequence}")
        # The two activations differ in the last bit, which now and then moves a value to the next code.
        # Quantization itself changes these results by 4% or more.
        assert_close(results[0], expected, 1e-2, f"{name}, sequence={sequence}")
        assert saved[0] > saved[1] > saved[2], (name, saved)


def check_a_second_linear_rounds_as_it_does_alone_whatever_the_firsts_recipe(world):
    """Each rank has random bits of its own under nvfp4."""
    results = []
    for fused in (True, False):
        mlp = build(world, "gelu", True, "nvfp4")
        mlp.fc1 = build(world, "gelu", True, "off").fc1
        model = mlp if fused else paddle.nn.Sequential(mlp.fc1, _Activation("gelu"), mlp.fc2)
        results.append(run(world, model, mlp.parameters(), True, "float32"))
    assert_close(*results, 1e-2)


class _Activation(paddle.nn.Layer):
    def __init__(self, name):
        super().__init__()
        self.forward = ACTIVATIONS[name]


def check_frozen_weights_leave_their_biases_a_gradient(world):
    for sequence, level in itertools.product((False, True), range(3)):
        mlp = build(world, "gelu", sequence, "off", checkpoint_lvl=level)
        mlp.fc1.weight.stop_gradient = mlp.fc2.weight.stop_gradient = True
        got = run_mlp(world, mlp, sequence)
        assert sorted(got) == ["db1", "db2", "dx", "y"]
        assert_close(two_plain_linears(world, "gelu", sequence, False), got, rounding_limit(world.dtype))


def check_eval_mode_keeps_nothing(world):
    for sequence in (False, True):
        mlp = build(world, "swiglu", sequence, "fp4")
        expected = run_mlp(world, mlp, sequence)
        mlp.clear_gradients()
        mlp.eval()
        assert_close(run_mlp(world, mlp, sequence), expected, 0)
        assert kept_beside_input(mlp) == 0


if __name__ == "__main__":
    run_on_backends(globals(), sys.argv[1])
