"""Indices past 2^32. The emulator runs only the ends of each grid, in memory that is mostly unmapped."""

import math
import mmap

import numpy as np
import pytest

from harness.mirror import assert_close, assert_same_bits
from harness.numpy_ops import NumpyOps, numpy_dtype
from paddle_fp4.core.tensor import BUFFERS
from tests.gpu.devices import EmulatorOps
from tests.gpu.samples import normal

SKIPPED_ROWS, COLS = 1 << 21, 2048
TAIL = normal([32, COLS], "bfloat16")
MAP_NORESERVE = 0x4000


class SparseOps(NumpyOps):
    def empty(self, shape, dtype):
        size = math.prod(shape) * numpy_dtype(dtype).itemsize
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        return np.frombuffer(pages, numpy_dtype(dtype)).reshape(shape)

    def after_zeros(self, tail):
        whole = self.empty([SKIPPED_ROWS + len(tail), tail.shape[1]], tail.dtype.name)
        whole[SKIPPED_ROWS:] = tail
        return whole


@pytest.fixture
def ops(monkeypatch):
    monkeypatch.setenv("EMULATED_EDGE", "40")
    EmulatorOps()
    return SparseOps("emulator")


def assert_ends_with(large, small, label, transposed=False):
    end = large[:, SKIPPED_ROWS:] if transposed else large[-len(small) :]
    assert_same_bits(np.ascontiguousarray(end), small, label)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "e2m1", "granularity": "token", "below": 20, "above": 20, "operand": True},
        {"format": "e4m3", "granularity": "channel"},
        {"format": "e2m1", "granularity": "tensor", "below": 9, "above": 7},
        {"format": "nvfp4", "granularity": "block", "operand": True},
    ],
    ids=lambda options: options["granularity"],
)
def test_quantize_and_expand(ops, options):
    small = NumpyOps().run("quantize", {"x": TAIL}, compensate=True, **options)
    large = ops.run("quantize", {"x": ops.after_zeros(TAIL)}, compensate=True, **options)
    for name in {"codes", "scales", "operand"} & set(small):
        assert_ends_with(large[name], small[name], name)
    if options["granularity"] == "tensor":
        found, wanted = (packed["outlier_index"].max() for packed in (large, small))
        assert found == SKIPPED_ROWS * COLS + int(wanted)
    layout = {"format": options["format"], "granularity": options["granularity"], "cols": COLS}
    small, large = ({name: packed.get(name) for name in BUFFERS} for packed in (small, large))
    for expansion, transpose in [("values", False), ("values", True), ("operand", False), ("operand", True)]:
        if expansion == "values" or options["granularity"] != "tensor":
            how = layout | {"expansion": expansion, "transpose": transpose, "dtype": "bfloat16"}
            got, wanted = ops.run("expand", large, **how), NumpyOps().run("expand", small, **how)
            assert_ends_with(got["out"], wanted["out"], expansion, transpose)


@pytest.mark.parametrize("transform", ["none", "gelu_backward", "hadamard"])
def test_cast_and_transpose(ops, transform):
    inputs = {"x": TAIL} | ({"saved": TAIL} if transform == "gelu_backward" else {})
    large = {key: ops.after_zeros(value) for key, value in inputs.items()}
    cast = {"format": "e5m2", "untransposed": True, "transposed": True}
    for op, options in [("cast_transpose", cast), ("evaluate", {"transpose": True})]:
        got = ops.run(op, large, transform=transform, **options)
        wanted = NumpyOps().run(op, inputs, transform=transform, **options)
        for name in {"untransposed", "transposed", "out"} & set(wanted):
            assert_ends_with(got[name], wanted[name], name, transposed=name != "untransposed")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_gemm_output(ops, dtype):
    inputs = {"a": normal([32, 16], dtype), "addend": TAIL, "dge_weight": TAIL}
    b = {"b": normal([COLS, 16], dtype)}
    got = ops.run("gemm", {name: ops.after_zeros(tail) for name, tail in inputs.items()} | b, depth=16)["out"]
    assert_close(got[SKIPPED_ROWS:], NumpyOps().run("gemm", inputs | b, depth=16)["out"], 1e-5, "out")
