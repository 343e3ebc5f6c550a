"""Partial sums and gradients in 8 bits, on one backend, and the rules of wire="auto"."""

import itertools
import os
import sys
from unittest import mock

import numpy as np
import paddle
from numpy.testing import assert_array_equal

import paddle_fp4 as fp4
from paddle_fp4 import comm
from paddle_fp4.core.meter import meter
from paddle_fp4.core.operand import as_operand
from paddle_fp4.nn.function import connect
from tests import reference
from tests.distributed.ranks.common import on_a_device
from tests.distributed.ranks.layer_parts import (
    KINDS,
    RECIPES,
    Problem,
    relative_error,
    run_on_backends,
)
from tests.tensors import DTYPES, array, normal, rounded, tensor


def summed(world, operation, products, dtype="float32", **addends):
    """Sum the ranks' `products` at wire=8. Multiplying by the identity changes no value."""
    ranks = comm.connect(world.group, world.backend, "a test", wire=8)
    own = tensor(products[world.rank], "bfloat16" if dtype == "bfloat16" else "float32")
    identity = as_operand(tensor(np.eye(own.shape[1]), own.dtype.name.lower()))
    addends = {name: tensor(values) for name, values in addends.items()}
    return array(getattr(ranks, operation)(as_operand(own), identity, dtype, **addends)())


def as_received(gradient, dtype="float32"):
    """Return a gradient as every rank has it after an 8-bit gather."""
    largest = 65504 if dtype == "float16" else np.inf
    return rounded(np.clip(reference.wire_sum([gradient]), -largest, largest), dtype)


def check_sums_have_the_references_bits(world):
    for rows, cols, dtype in itertools.product((0, 1, 5, 24, 131), (1, 47, 288), DTYPES):
        products = rounded(normal(world.size, rows, cols), "bfloat16")
        bias, addend = normal(cols), normal(rows, cols, seed=1)
        expected = reference.wire_sum(products, all_reduce=True) + bias + addend
        found = summed(world, "matmul_all_reduce", products, dtype, bias=bias, addend=addend)
        assert_array_equal(found, rounded(expected, dtype), f"{rows} by {cols}, {dtype}")

        products = rounded(normal(world.size, rows * world.size, cols), "bfloat16")
        expected = world.own(reference.wire_sum(products)) + bias + addend
        found = summed(world, "matmul_reduce_scatter", products, dtype, bias=bias, addend=addend)
        assert_array_equal(found, rounded(expected, dtype), f"{rows} by {cols}, {dtype}")


def check_an_earlier_linears_product_is_added_before_the_rounding(world):
    products, partials = (normal(world.size, 6 * world.size, 40, seed=seed) for seed in range(2))
    found = summed(world, "matmul_reduce_scatter", products, partial=partials[world.rank])
    assert_array_equal(found, world.own(reference.wire_sum(products + partials)))


def check_a_later_token_never_changes_an_earlier_sum(world):
    products = normal(world.size, 25, 70)
    whole = summed(world, "matmul_all_reduce", products)
    products[:, 7:] *= 1e6
    for rows in (7, 8, 25):
        assert_array_equal(summed(world, "matmul_all_reduce", products[:, :rows])[:7], whole[:7])


def check_a_nan_or_inf_on_any_rank_reaches_the_result_and_zeros_stay_zero(world):
    w = tensor(np.ones([4, 70]))
    for sender, bad in itertools.product(range(world.size), (np.nan, np.inf)):
        x = np.ones([2 * world.size, 4])
        x[0], x[1, 2] = 0, bad if world.rank == sender else 1
        options = {"group": world.group, "backend": world.backend, "wire": 8}
        whole = array(fp4.matmul_all_reduce(tensor(x), w, **options))
        assert (whole[0] == 0).all() and np.isnan(whole[1]).all() and np.isfinite(whole[2:]).all()
        own = array(fp4.matmul_reduce_scatter(tensor(x), w, **options))
        assert_array_equal(np.isnan(own), world.own(np.isnan(whole)))


def check_float16_parts_may_overflow_where_their_sum_does_not(world):
    products = np.zeros([world.size, world.size, 32], "float32")
    products[0], products[1] = 2e5, -1.6e5
    for operation in ("matmul_all_reduce", "matmul_reduce_scatter"):
        np.testing.assert_allclose(summed(world, operation, products, "float16"), 4e4, rtol=0.05)


def check_the_gathered_gradient_has_the_references_bits(world):
    sizes = [("float32", 1), ("bfloat16", 1), ("float16", 65504), ("float16", 2.0**-20)]
    for rows, (dtype, size) in itertools.product((0, 1, 13), sizes):
        gradient = rounded(np.tanh(3 * normal(rows * world.size, 47)) * size, dtype)
        x, w = tensor(np.zeros(gradient.shape), dtype, grad=True), tensor(np.eye(47), dtype)
        y = fp4.matmul_reduce_scatter(x, w, world.group, backend=world.backend, wire=8)
        y.backward(tensor(world.own(gradient), dtype))
        assert_array_equal(array(x.grad), as_received(gradient, dtype), f"{rows}, {dtype}, {size}")
        assert not rows or reference.relative_error(array(x.grad) / size, gradient / size) < 0.01


def check_layers_differ_from_wire_16_only_by_what_travels(world):
    rounded_part = {"column": "dx", "column_sequence": "dx", "row": "y", "row_sequence": "y"}
    for kind, name in itertools.product(KINDS, RECIPES):
        problem = Problem.draw(world, kind, depth=48, cols=80)
        paddle.seed(0)
        found = problem.run(problem.layer(RECIPES[name], wire=8))
        # The other recipes gather a gradient that they have quantized already.
        gathers_floats = kind == "row_sequence" and name in ("off", "fp4", "w4a8", "w8a4", "nvfp4_qat")
        paddle.seed(0)
        expected = problem.run(problem.layer(RECIPES[name], wire=16))
        if gathers_floats:
            dtype = "float32" if name in ("off", "nvfp4_qat") else "bfloat16"
            problem.grad[:] = as_received(problem.grad, dtype)
            expected |= {"dx": (again := problem.run(problem.layer(RECIPES[name], wire=16)))["dx"]}
            expected["dw"] = again["dw"]
        error = relative_error(found.pop(rounded_part[kind]), expected[rounded_part[kind]])
        assert 0.002 < error < 0.012, (kind, name, error)
        for part, values in found.items():
            assert_array_equal(values, expected[part], f"{part} of {kind}, {name}")


def mlp_step(mlp, rows, width, dtype="float32"):
    x = tensor(normal(rows, width), dtype, grad=True)
    y = mlp(x)
    y.backward(tensor(normal(rows, width, seed=1), dtype))
    return array(y), array(x.grad)


def check_an_mlp_and_convert_take_the_option(world):
    for sequence in (False, True):
        paddle.seed(0)
        options = {"mp_group": world.group, "sequence_parallel": sequence, "backend": world.backend}
        sixteen, eight, converted = (
            fp4.MLP(64, 96, activation="swiglu", recipe="off", wire=wire, **options) for wire in (16, 8, 16)
        )
        fp4.convert(converted, "off", backend=world.backend, wire=8)
        for mlp in (eight, converted):
            mlp.set_state_dict(sixteen.state_dict())
        results = (mlp_step(mlp, 12, 64) for mlp in (sixteen, eight, converted))
        for exact, found, again in zip(*results, strict=True):
            assert 0.002 < relative_error(found, exact) < 0.015
            assert_array_equal(again, found)


def check_converting_again_keeps_a_layers_wire_and_backend_unless_given(world):
    layer = fp4.RowParallelLinear(12 * world.size, 8, mp_group=world.group, backend="pipelined", wire=8)
    for options, expected in (
        ({}, ("pipelined", 8)),
        ({"wire": "auto"}, ("pipelined", "auto")),
        ({"backend": "auto", "wire": 16}, ("auto", 16)),
    ):
        fp4.convert(layer, "off", **options)
        assert (layer.fp4_config.backend, layer.fp4_config.wire) == expected


def check_what_auto_stands_for(world):
    def bits(recipe="fp4", **options):
        layer = fp4.RowParallelLinear(
            12 * world.size, 8, mp_group=world.group, recipe=recipe, backend=world.backend, **options
        )
        return connect(layer.fp4_config).context.wire

    is_native = os.environ["PADDLE_FP4_KERNELS"] == "native"
    gains = is_native and (world.name != "peer" or on_a_device())
    assert {bits(recipe) for name, recipe in RECIPES.items() if name != "off"} == {8 if gains else 16}
    assert (bits("off"), bits("off", wire=8), bits(wire=16), bits(wire="8")) == (16, 8, 16, 8)
    x, w = tensor(normal(4, 32, seed=world.rank)), tensor(np.eye(32))

    def error(**options):
        exact = sum(normal(4, 32, seed=rank) for rank in range(world.size))
        found = fp4.matmul_all_reduce(x, w, world.group, backend=world.backend, **options)
        return relative_error(array(found), exact)

    with mock.patch.dict(os.environ, FLAGS_FP4_WIRE="8"):
        assert (bits("off"), bits("off", wire="auto")) == (8, 16)
        assert error() < 1e-6 and error(wire=None) > 1e-3


def check_a_step_sends_about_half_the_bytes(world):
    """At width 4096 in bf16. benchmarks/link.py counts the same on a link."""
    rows, width = 4 * world.size, 4096
    matrix_bytes = rows * width * 2 * (world.size - 1) // world.size
    for sequence, recipe, wire, low, high in (
        (True, "off", 16, 1, 1),
        (True, "fp4", 16, 0.81, 0.83),
        (True, "fp4", 8, 0.46, 0.49),
        (False, "fp4", 16, 1, 1),
        (False, "fp4", 8, 0.53, 0.55),
    ):
        options = {"mp_group": world.group, "sequence_parallel": sequence, "backend": world.backend}
        mlp = fp4.MLP(width, 16 * world.size, recipe=recipe, wire=wire, **options).to(dtype="bfloat16")
        meter.reset()
        mlp_step(mlp, rows // world.size if sequence else rows, width, "bfloat16")
        assert meter.sent_bf16_bytes == 4 * matrix_bytes
        assert low <= round(meter.sent_bytes / meter.sent_bf16_bytes, 4) <= high, (
            sequence,
            recipe,
            wire,
            meter,
        )


if __name__ == "__main__":
    run_on_backends(globals(), sys.argv[1])
