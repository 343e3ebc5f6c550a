"""What the scripts that run on every rank share."""

import collections
import contextlib
import os
import time
from unittest import mock

import numpy as np
import paddle

from paddle_fp4 import comm
from paddle_fp4.comm import gloo_group, pipelined
from paddle_fp4.core import peer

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
    gloo_group.MIN_SWAP_BYTES = 2048  # more than the texts that ranks exchange
    peer.SPLIT_ROWS.update(dict.fromkeys(peer.SPLIT_ROWS, 3))


def on_a_device():
    return paddle.get_device() != "cpu"


@contextlib.contextmanager
def using(backend):
    """Yield the argument that selects a backend. MC2, on the simulated device, is chosen call by call."""
    if backend == "mc2":
        with mock.patch.dict(os.environ, FLAGS_NPU_MC2="1"):
            yield "auto"
    elif backend == "peer" and on_a_device():
        # The device's memory is the host's, so the CPU's transport can reach it.
        shared = peer.find_transport("cpu")
        with mock.patch.multiple(comm.peer, why_unavailable=lambda *_: None, find_transport=lambda _: shared):
            yield backend
    else:
        yield backend


def count_mc2_calls():
    """Return a counter of the calls that Ascend's fused ops get from now on."""
    if not on_a_device():
        return collections.Counter()
    from paddle_custom_device import npu

    npu.calls.clear()
    return npu.calls


def run_checks(namespace, case, *args):
    """Run every `check_*` function. The first failure ends the launch: the ranks are then out of step."""
    for name, check in namespace.items():
        if name.startswith("check_"):
            start = time.monotonic()
            check(*args)
            print(f"passed: {name} [{case}] in {time.monotonic() - start:.1f} s", flush=True)
