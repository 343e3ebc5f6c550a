"""What the scripts that run on every rank share."""

import contextlib
import os
import time
from unittest import mock

import numpy as np
import paddle

from paddle_fp4.comm import pipelined
from paddle_fp4.core import peer
from tests.comm import mc2_stand_in

# The largest relative error of one rounding.
ROUNDING = {"float32": 2.0**-24, "bfloat16": 2.0**-8, "float16": 2.0**-11}


def tensor(values, dtype="float32", grad=False):
    result = paddle.to_tensor(np.asarray(values, "float32")).astype(dtype)
    result.stop_gradient = not grad
    return result


def array(x):
    return x.detach().astype("float32").numpy().astype("float64")


def assert_within(got, expected, allowed, what=""):
    got = got if isinstance(got, np.ndarray) else array(got)
    assert got.shape == expected.shape, f"{what}: shape {got.shape}, expected {expected.shape}"
    excess = np.abs(got - expected) - allowed
    assert (excess <= 0).all(), (
        f"{what}: off by up to {np.abs(got - expected).max()}, {excess.max()} too much"
    )


def assert_equal(got, expected, what=""):
    assert_within(got, np.asarray(expected, "float64"), 0, what)


def split_small_problems():
    """Make the chunked schedules run at sizes that a test can afford. Few rows still take one GEMM."""
    pipelined.MIN_CHUNK_BYTES, pipelined.MIN_CHUNK_ROWS, pipelined.MAX_CHUNKS = 1, 4, 3
    peer.SPLIT_ROWS["cpu"] = 3


@contextlib.contextmanager
def using(backend):
    """Yield the argument that selects a backend. MC2 is the stand-in, chosen call by call."""
    if backend != "mc2":
        yield backend
        return
    with mc2_stand_in.installed(), mock.patch.dict(os.environ, FLAGS_NPU_MC2="1"):
        yield "auto"


def run_checks(namespace, case, *args):
    """Run every `check_*` function. The first failure ends the launch: the ranks are then out of step."""
    for name, check in namespace.items():
        if name.startswith("check_"):
            start = time.monotonic()
            check(*args)
            print(f"passed: {name} [{case}] in {time.monotonic() - start:.1f} s", flush=True)
