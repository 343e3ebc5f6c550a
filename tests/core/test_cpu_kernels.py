"""The CPU kernels with no Paddle: each instruction set, any thread count, and very large matrices."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from paddle_fp4.core import devices, linear, mlp
from paddle_fp4.core.formats import Spec
from paddle_fp4.core.library import library_path, load_device
from paddle_fp4.core.operand import as_operand, gemm
from paddle_fp4.core.quantize import History, Noise, quantize
from paddle_fp4.core.recipe import PRESETS
from paddle_fp4.core.source import Source
from tests import reference
from tests.numpy_ops import NumpyOps, numpy_dtype


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def device(instruction_set, onednn):
    name = f"{instruction_set}-{onednn}"
    load_device(name, library_path(f"cpu_{instruction_set}"), devices.find_onednn() if onednn else "")
    return NumpyOps(name)


def mlp_step(ops, recipe, dtype="float32"):
    def given(*shape):
        return (normal(*shape) / 4).astype(numpy_dtype(dtype))

    one = linear.Plan(ops, PRESETS[recipe].scheme, dtype)
    plan, needs = mlp.MlpPlan(one, one, "swiglu"), (linear.Needs(bias=True),) * 2
    history, noise = History(np.full(16, -1, np.int32)), Noise(np.array([7]))
    y, saved = mlp.forward(
        plan, given(333, 210), (given(210, 602), given(301, 70)), (given(602), None), needs
    )
    first, second = mlp.backward(plan, saved, given(333, 70), needs, (history, None), (noise, noise))
    return [y, *first, second.weight, second.bias]


@pytest.mark.parametrize("instruction_set", devices.INSTRUCTION_SETS[1:])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_instruction_sets_give_the_same_bits(instruction_set, dtype):
    if instruction_set not in devices.supported_instruction_sets():
        pytest.skip(f"this CPU has no {instruction_set}")
    for recipe in PRESETS:
        found, expected = (
            mlp_step(device(name, True), recipe, dtype) for name in (instruction_set, "baseline")
        )
        assert [a.tobytes() for a in found] == [b.tobytes() for b in expected], recipe


@pytest.mark.parametrize("transposes", [(False, False), (True, False), (False, True)])
def test_the_gemm_without_onednn(transposes):
    a, b = normal(9, 33), normal(5, 33)
    sides = [
        as_operand(x.T.copy() if flip else x, transpose=flip)
        for x, flip in zip((a, b), transposes, strict=True)
    ]
    assert_allclose(gemm(device("baseline", False), *sides, "float32"), a @ b.T, atol=1e-5)


def python(code, **variables):
    result = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_thread_count_changes_nothing():
    # The plain-loop GEMM, because oneDNN may split a sum among its threads.
    code = (
        "import hashlib; from tests.core.test_cpu_kernels import *; ops = device('baseline', False);"
        "arrays = [a for recipe in ('fp4', 'fp8', 'nvfp4') for a in mlp_step(ops, recipe)];"
        "print(hashlib.sha256(b''.join(a.tobytes() for a in arrays)).hexdigest())"
    )
    assert python(code, OMP_NUM_THREADS="1") == python(code, OMP_NUM_THREADS="3")


def test_importing_needs_no_paddle_and_has_no_effects():
    code = """
import os, sys
sys.modules["paddle"] = None
before = dict(os.environ)
import paddle_fp4, paddle_fp4.core.mlp, paddle_fp4.core.devices
assert dict(os.environ) == before and "libpaddle_fp4" not in open("/proc/self/maps").read()
print(paddle_fp4.Recipe.preset("fp8").name)
try:
    paddle_fp4.Linear
except ImportError as error:
    print(error)
"""
    name, message = python(code, FLAGS_FP4_RECIPE="not read at import").splitlines()
    assert name == "fp8" and "pip install paddlepaddle" in message


def test_more_than_2_to_the_31_elements():
    ops, width = NumpyOps(), 4096
    # Pages of zeros that are never written take no memory.
    x = np.zeros((2**31 // width + 2, width), np.uint16).view(numpy_dtype("bfloat16"))
    x[-2:] = normal(2, width)
    packed, operand = quantize(ops, Source(x), Spec("e2m1", "token"), with_operand=True)
    expected = reference.quantize(x[-2:].astype(np.float32))
    assert_array_equal(packed.codes[-2:], expected.codes)
    assert_array_equal(
        reference.code_values("e4m3")[operand[-2:]] * packed.scales[-2:, None], expected.values
    )
    assert not packed.codes[:2].any()
    del packed, operand
    assert_allclose(Source(x).evaluate(ops, sums=True)[1], x[-2:].astype(np.float32).sum(0))


@pytest.mark.parametrize(
    "op, inputs, options, message",
    [
        ("gemm", {"a": normal(2, 4), "b": normal(2, 5)}, {"depth": 4}, "summed axis"),
        (
            "gemm",
            {"a": normal(2, 4), "b": normal(3, 4), "bias": normal(2)},
            {"depth": 4},
            r"bias has shape \[2\]",
        ),
        ("quantize", {"x": np.ones((2, 4), np.int32)}, {}, "x is int32"),
        ("quantize", {"x": normal(2, 4)}, {"granularity": "token", "below": 2, "above": 2}, "unclamped"),
        ("quantize", {"x": normal(2, 4)}, {"rounding": "stochastic"}, "seed is missing"),
        (
            "expand",
            {"codes": np.ones((2, 2), np.uint8), "scales": normal(1)},
            {"cols": 64},
            "codes has shape",
        ),
    ],
)
def test_ops_refuse_what_would_overrun_a_buffer(op, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        NumpyOps().run(op, inputs, **options)


def test_running_out_of_scratch_memory_is_an_exception():
    class Short(NumpyOps):
        def empty(self, shape, dtype):
            if dtype == "uint8":
                raise MemoryError("no scratch")
            return super().empty(shape, dtype)

    with pytest.raises(MemoryError, match="no scratch"):
        Source(normal(4, 4)).evaluate(Short(), sums=True)
