"""The CPU kernels with no Paddle: each instruction set, any thread count, and very large matrices."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from harness.numpy_ops import NumpyOps, numpy_dtype
from paddle_fp4.core import devices
from paddle_fp4.core.library import library_path, load_device
from tests import reference


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def device(instruction_set, onednn):
    name = f"{instruction_set}-{onednn}"
    load_device(name, library_path(f"cpu_{instruction_set}"), devices.find_onednn() if onednn else "")
    return NumpyOps(name)


QUANTIZERS = [
    {"granularity": "token", "below": 3, "above": 3, "compensate": True},
    {"granularity": "channel", "scaling": "pow2", "rounding": "nearest_up"},
    {"format": "e4m3", "transform": "gelu"},
    {"format": "mxfp4", "granularity": "block", "scaling": "floor", "transform": "swiglu"},
    {"format": "nvfp4", "granularity": "tile", "rounding": "stochastic", "transform": "hadamard"},
]


def every_kernel(ops, dtype="float32"):
    """Return the bytes of all outputs, on matrices that are large enough for threads and for int8."""
    x, grad = ((normal(333, cols) ** 3).astype(numpy_dtype(dtype)) for cols in (602, 301))
    outputs = []

    def run(op, inputs, **options):
        out = ops.run(op, inputs, **options)
        outputs.extend(array.tobytes() for array in out.values())
        return out

    wanted = {"format": "e5m2", "scaling": "sampled", "untransposed": True, "transposed": True, "sums": True}
    cast = run("cast_transpose", {"x": grad, "saved": x}, transform="swiglu_backward", **wanted)
    for options in QUANTIZERS:
        format = options.get("format", "e2m1")
        seed = np.array([7]) if format == "nvfp4" else None
        packed = run("quantize", {"x": x, "seed": seed}, transposed_operand=True, **options)
        a, encoding = packed.pop("transposed_operand"), {"mxfp4": "e5m2", "nvfp4": None}.get(format, "e4m3")
        packed.pop("transposed_operand_scales", None)
        run("expand", packed, format=format, granularity=options.get("granularity"), cols=len(a), dtype=dtype)
        inputs = {"a": a, "b": cast["transposed"], "dge_weight": normal(len(a), 602)}
        run(
            "gemm",
            inputs,
            a_encoding=encoding,
            b_encoding="e5m2",
            b_allows_rounding=True,
            depth=333,
            dtype=dtype,
        )
    return outputs


@pytest.mark.parametrize("instruction_set", devices.INSTRUCTION_SETS[1:])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_instruction_sets_give_the_same_bits(instruction_set, dtype):
    if instruction_set not in devices.supported_instruction_sets():
        pytest.skip(f"this CPU has no {instruction_set}")
    found, expected = (every_kernel(device(name, True), dtype) for name in (instruction_set, "baseline"))
    assert [i for i, output in enumerate(found) if output != expected[i]] == []


@pytest.mark.parametrize("transposes", [(False, False), (True, False), (False, True)])
def test_the_gemm_without_onednn(transposes):
    a, b = normal(9, 33), normal(21, 33)
    inputs = {"a": a.T if transposes[0] else a, "b": b.T if transposes[1] else b}
    options = {"a_transposed": transposes[0], "b_transposed": transposes[1], "depth": 33}
    assert_allclose(device("baseline", False).run("gemm", inputs, **options)["out"], a @ b.T, atol=1e-5)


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
    # oneDNN may split a float32 sum among its threads, so those GEMMs run in plain loops.
    code = """
import hashlib
from tests.core.test_cpu_kernels import *
from tests.core.test_integer_gemm import Side, draw, gradient, multiply
outputs = every_kernel(device(devices.supported_instruction_sets()[-1], False))
if "int8" in devices.load_cpu():
    outputs.append(multiply(Side(draw("outliers", 600)), gradient(3)).tobytes())
print(hashlib.sha256(b"".join(outputs)).hexdigest())
"""
    assert python(code, OMP_NUM_THREADS="1") == python(code, OMP_NUM_THREADS="3")


@pytest.mark.parametrize("parent", ["multiply()", "start_threads()"])
def test_a_forked_process_does_not_wait_for_its_parents_threads(parent):
    code = f"""
import ctypes, os, signal
import numpy as np
from harness.numpy_ops import NumpyOps

def multiply():
    x = np.ones((400, 400), np.float16)  # threads both decode it and, in oneDNN, multiply it
    return NumpyOps().run("gemm", dict(a=x, b=x), depth=400)["out"].min()

def start_threads():
    "As another library would, before ours is loaded."
    ctypes.CDLL("libgomp.so.1").GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)

{parent}
if os.fork() == 0:
    signal.alarm(30)
    print(multiply(), flush=True)
    os._exit(0)
os.wait()
"""
    assert python(code, OMP_NUM_THREADS="2") == "400.0\n"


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


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    ops, width = NumpyOps(), 4096
    # Pages of zeros that are never written take no memory.
    x = np.zeros((2**31 // width + 2, width), np.uint16).view(numpy_dtype("bfloat16"))
    x[-2:] = normal(2, width)
    out = ops.run("quantize", {"x": x}, granularity="token", operand=True)
    expected = reference.quantize(x[-2:].astype(np.float32))
    assert_array_equal(out["codes"][-2:], expected.codes)
    assert_array_equal(
        reference.code_values("e4m3")[out["operand"][-2:]] * out["scales"][-2:, None], expected.values
    )
    assert not out["codes"][:2].any()
    del out
    sums = ops.run("evaluate", {"x": x}, sums=True, values=False)["column_sums"]
    assert_allclose(sums, x[-2:].astype(np.float32).sum(0))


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


def test_scratch_is_reused_and_not_allocated():
    class Counting(NumpyOps):
        made = 0

        def empty(self, shape, dtype):
            self.made += 1
            return super().empty(shape, dtype)

    ops, x, codes = Counting(), normal(512, 512), np.ones((512, 512), np.uint8)
    outputs = [
        *ops.run("quantize", {"x": x}, granularity="channel", operand=True, with_codes=False),
        *ops.run("cast_transpose", {"x": x}, format="e5m2", transform="gelu", untransposed=True, sums=True),
        *ops.run("gemm", {"a": codes, "b": x}, a_encoding="e4m3", depth=512, dtype="bfloat16"),
        *ops.run("gemm", {"a": codes, "b": codes}, a_encoding="e4m3", b_encoding="e4m3", depth=512),
    ]
    assert ops.made == len(outputs)


def test_running_out_of_scratch_memory_is_an_exception():
    class Short(NumpyOps):
        def empty(self, shape, dtype):
            if dtype == "uint8" and len(shape) == 1:
                raise MemoryError("no scratch")
            return super().empty(shape, dtype)

    # A tensor-wide quantile needs the matrix in float32, which is more than a thread keeps for scratch.
    x = np.zeros((4100, 4096), np.float16)
    with pytest.raises(MemoryError, match="no scratch"):
        Short().run("quantize", {"x": x}, granularity="tensor", below=1, above=1)
