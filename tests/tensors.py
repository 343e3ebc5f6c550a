"""Between NumPy and Paddle, whose own `numpy()` gives bf16 as integers."""

from contextlib import contextmanager

import ml_dtypes
import numpy as np
import paddle

RECIPES = ("fp4", "fp8", "msamp", "mxfp4", "nvfp4", "nvfp4_qat", "off")
DTYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def rounded(values, dtype):
    """Return float32 values that `dtype` holds exactly."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values, np.float32).astype(DTYPES[dtype]).astype(np.float32)


def tensor(values, dtype="float32", grad=False):
    values = np.ascontiguousarray(values, np.float32).astype(DTYPES[dtype])
    # Paddle reads uint16 as bf16.
    return paddle.to_tensor(values.view(np.uint16) if dtype == "bfloat16" else values, stop_gradient=not grad)


def array(x):
    values = x.numpy()
    return (values.view(ml_dtypes.bfloat16) if values.dtype == np.uint16 else values).astype(np.float32)


def run_backward(y, grad):
    paddle.autograd.backward([y], [tensor(grad, str(y.dtype).split(".")[-1].lower())])


@contextmanager
def stride_kernels(on):
    """Ascend's standard setting turns them off."""
    before = paddle.get_flags("FLAGS_use_stride_kernel")
    paddle.set_flags({"FLAGS_use_stride_kernel": on})
    try:
        yield
    finally:
        paddle.set_flags(before)
