"""The portable ops' temporaries do not grow with the matrix. Pieces and the bound are scaled down here."""

import paddle
import pytest

from paddle_fp4.ops.portable import PortableOps, pieces
from tests.tensors import normal, stride_kernels, tensor

SMALLER = 256
BOUND = (256 << 20) // SMALLER
SIDE = 512  # 16 pieces
CLAMP = {"format": "e2m1", "granularity": "token", "below": 5, "above": 5, "compensate": True}
NVFP4 = {"format": "nvfp4", "granularity": "block"}
FP8 = {"depth": SIDE, "a_encoding": "e4m3", "b_encoding": "e5m2"}


def matrix(dtype="bfloat16", cols=SIDE):
    return tensor(normal(SIDE, cols), dtype)


def packed(**options):
    return PortableOps().run("quantize", {"x": matrix()}, **options)


def product():
    return {"a": matrix(), "b": paddle.ones([SIDE, SIDE], "uint8"), "a_scales": paddle.ones([SIDE])}


CASES = {
    "clamp": lambda: (
        "quantize",
        {"x": matrix(cols=2 * SIDE)},
        CLAMP | {"transform": "swiglu", "operand": True},
    ),
    "weight": lambda: (
        "quantize",
        {"x": matrix()},
        {"format": "e2m1", "granularity": "channel", "transposed_operand": True},
    ),
    "stochastic": lambda: (
        "quantize",
        {"x": matrix(), "seed": paddle.ones([1], "int64")},
        NVFP4 | {"transform": "hadamard", "rounding": "stochastic", "operand": True},
    ),
    "expand": lambda: (
        "expand",
        packed(**CLAMP, as_records=True),
        {"format": "e2m1", "granularity": "token", "cols": SIDE, "capacity": 10, "outlier_dtype": "bfloat16"}
        | {"expansion": "operand", "transpose": True},
    ),
    "values": lambda: ("expand", packed(**NVFP4), NVFP4 | {"cols": SIDE, "expansion": "values"}),
    "cast": lambda: (
        "cast_transpose",
        {"x": matrix(), "saved": matrix(), "up": matrix(), "row_factors": paddle.ones([SIDE])},
        {"transform": "gate_backward", "format": "e5m2", "scaling": "sampled"}
        | {"untransposed": True, "transposed": True, "sums": True},
    ),
    "gemm": lambda: ("gemm", product(), FP8 | {"dtype": "bfloat16"}),
    "main_grad": lambda: (
        "gemm",
        product() | {"addend": matrix("float32"), "dge_weight": matrix()},
        FP8 | {"in_place": True},
    ),
}


def temporaries(op, inputs, options):
    stats = paddle.base.core
    stats.host_memory_stat_reset_peak_value("Allocated", 0)
    outputs = PortableOps().run(op, inputs, **options)
    beyond = stats.host_memory_stat_peak_value("Allocated", 0) - stats.host_memory_stat_current_value(
        "Allocated", 0
    )
    del outputs
    return beyond


@pytest.mark.parametrize("strides", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_temporaries_stay_under_the_bound(monkeypatch, case, strides):
    with stride_kernels(strides):
        call = CASES[case]()
        assert temporaries(*call) > BOUND
        monkeypatch.setattr(pieces, "PIECE", pieces.PIECE // SMALLER)
        assert temporaries(*call) <= BOUND
