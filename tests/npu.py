"""What a call would ask of an Ascend NPU, read from Paddle's log of the kernels that it picks."""

import os
import re
import tempfile
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import paddle

from tests.tensors import normal, tensor

HALVES, INTEGERS = {"float16", "bfloat16"}, {"int32", "int64"}
WIDE = {"float32", *HALVES, *INTEGERS}
ALL = {*WIDE, "bool", "uint8", "int16"}
# Registered in PaddleCustomDevice's backends/npu/kernels, or by Paddle for every device. This is a part of
# them. Any other kernel runs on the host, in silence.
NPU_KERNELS = {
    name: dtypes
    for names, dtypes in {
        "cast empty reshape unsqueeze view_dtype": ALL,
        "flatten": ALL - {"bool", "bfloat16"},
        "squeeze": ALL - {"int16"},
        "transpose": {*WIDE, "uint8"},
        "slice greater_equal greater_than less_equal less_than": ALL - {"uint8"},
        "assign concat expand full full_like max tile": {*WIDE, "bool"},
        "add multiply scale where": WIDE,
        "arange divide floor_divide index_select maximum minimum subtract topk": WIDE - {"bfloat16"},
        "sum": {"bool", "float16", "float32", *INTEGERS},
        "bitwise_and bitwise_or bitwise_xor": {"bool", "uint8", "int16", *INTEGERS},
        "matmul pow gelu gelu_grad swiglu swiglu_grad": {"float32", *HALVES},
        "abs floor": {"float32", "float16"},
        "scatter_nd_add": {"float32", "float16", "int32"},
    }.items()
    for name in names.split()
}
TRANSFERS = [
    "numpy",
    "item",
    "tolist",
    "cpu",
    "_copy_to",
    "__array__",
    "__bool__",
    "__float__",
    "__index__",
    "__int__",
]


def count_kernels(call):
    """Count the (kernel, dtype) pairs of a function's second call. An upload or a read in it fails."""
    call()
    with tempfile.TemporaryFile() as log:
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(paddle, "to_tensor", side_effect=AssertionError("upload")))
            for name in TRANSFERS:
                stack.enter_context(mock.patch.object(paddle.Tensor, name, side_effect=AssertionError(name)))
            stderr = os.dup(2)
            stack.callback(os.close, stderr)
            stack.callback(os.dup2, stderr, 2)
            stack.callback(paddle.base.core.set_vlog_level, 0)
            os.dup2(log.fileno(), 2)
            paddle.base.core.set_vlog_level(6)
            call()
        log.seek(0)
        lines = log.read().decode(errors="replace")
    return Counter(re.findall(r"\] (\w+?)(?:_out)?_? API kernel key: \[\w+, [\w()]+, (\w+)\]", lines))


def on_the_host(kernels):
    assert kernels, "Paddle's log named no kernel"
    return {(name, dtype) for name, dtype in kernels if dtype not in NPU_KERNELS.get(name, ())}


def step_of(layer, rows, cols, dtype):
    """Return a function that runs forward and backward, and gives the output and the gradients."""
    layer.to(dtype=dtype)
    x = tensor(normal(rows, cols), dtype, grad=True)
    grad = tensor(normal(*layer(x).shape, seed=1), dtype)

    def step():
        for leaf in (x, *layer.parameters()):
            leaf.clear_gradient(False)
        y = layer(x)
        paddle.autograd.backward([y], [grad])
        return y, x.grad, *(parameter.grad for parameter in layer.parameters())

    return step
