"""The peer ops in separate processes, with no Paddle. Ranks share a GPU where there are too few."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from functools import cache

import pytest

from harness.peers import ROOT, run_ranks
from paddle_fp4.core.library import DIRECTORY
from tests.gpu.devices import build_cublaslt_stand_in, build_emulator, skip_without_gpu
from tests.gpu.peer_devices import STAND_IN

QUEUEING = ("stand_in", "torch_cuda")
DEVICES = ("cpu", *QUEUEING)


@cache
def build_stand_in():
    nvcc = shutil.which("nvcc") or shutil.which(
        "nvcc", path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
    )
    if not nvcc:
        pytest.skip("the stand-in needs the CUDA toolkit's headers")
    plan = subprocess.run([nvcc, "--dryrun", "-E", "none.cu"], capture_output=True, text=True, check=True)
    includes = (re.search(r'INCLUDES="-I([^"]+)"', plan.stderr)[1], DIRECTORY / "include", DIRECTORY / "peer")
    sources = (
        ROOT / "tests/gpu/peer_stand_in.cc",
        DIRECTORY / "peer/shared_memory.cc",
        DIRECTORY / "peer/cuda_transport.cu",
    )
    flags = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-x", "c++"]
    STAND_IN.parent.mkdir(exist_ok=True)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    subprocess.run(
        [*compiler, *flags, *(f"-I{path}" for path in includes), *sources, "-o", STAND_IN, "-ldl"], check=True
    )


def run(device, size, scenario, **env):
    if device == "stand_in":
        build_stand_in()
    if device == "torch_cpu":
        pytest.importorskip("torch")
    if device == "torch_cuda":
        skip_without_gpu()
    return run_ranks(
        "tests.gpu.peer_ranks", size, device, scenario, env={"FLAGS_FP4_COMM_TIMEOUT": "60", **env}
    )


def assert_all_done(ranks):
    assert all(rank.returncode == 0 and "done" in rank.log for rank in ranks), "\n".join(r.log for r in ranks)


def assert_stopped(rank, words):
    assert rank.returncode == 1 and re.search(words, rank.log, re.DOTALL), rank.log


@pytest.mark.parametrize(
    ("device", "size"), [("torch_cpu", 2), *((d, size) for d in QUEUEING for size in (2, 4))]
)
def test_results_equal_the_unfused_ones(device, size):
    assert_all_done(run(device, size, "conform"))


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("device", QUEUEING)
def test_eight_bit_results_have_the_references_bits(device, size):
    assert_all_done(run(device, size, "conform_in_8_bits"))


def test_rows_stay_packed_on_the_emulator_over_cublas():
    build_emulator(), build_cublaslt_stand_in()
    assert_all_done(run("blackwell", 2, "stay_packed"))


@pytest.mark.parametrize("device", QUEUEING)
def test_no_deadlock_when_streams_share_one_queue(device):
    assert_all_done(run(device, 3, "conform", CUDA_DEVICE_MAX_CONNECTIONS="1"))


@pytest.mark.parametrize("device", QUEUEING)
def test_the_host_does_not_wait_for_the_device(device):
    assert_all_done(run(device, 2, "run_ahead"))


@pytest.mark.parametrize("device", DEVICES)
def test_a_killed_rank_is_named_and_no_memory_is_left(device):
    ranks = run(device, 3, "be_killed")
    assert ranks[1].returncode == -signal.SIGKILL
    for rank in ranks[::2]:
        assert_stopped(rank, r"CommError: Rank 1 of the group \(process \d+\) has died")
    # The kernel frees a file that has no name when its last process ends.
    assert {line for rank in ranks for line in re.findall("segment .*", rank.log)} == {
        "segment with mode 600 and 0 names"
    }


@pytest.mark.parametrize("device", QUEUEING)
def test_a_rank_that_dies_with_work_queued_ends_the_others(device):
    survivor, _ = run(device, 2, "be_killed_with_work_queued")
    assert_stopped(
        survivor, r"Rank 1 of the group \(process \d+\) has died. Work queued on the GPU can't finish"
    )
    assert "got" not in survivor.log


@pytest.mark.parametrize("device", DEVICES)
def test_a_rank_that_never_calls_is_named(device):
    for rank in run(device, 3, "stay_away")[::2]:
        assert_stopped(rank, "CommError: Rank 1 of the group did not make this call within 0.5 s")


@pytest.mark.parametrize("device", DEVICES)
def test_ranks_that_differ_in_shape_all_stop(device):
    for rank in run(device, 3, "disagree"):
        assert_stopped(rank, r"CommError: .*rank 0: .*\[2, 2\].*rank 1: .*\[3, 3\]")


def test_gpus_without_peer_access_all_raise_at_the_first_call():
    for rank in run("stand_in", 2, "list_segments", STAND_IN_NO_PEER_ACCESS="1"):
        assert_stopped(rank, "PeerBufferError: .*needs peer access")
