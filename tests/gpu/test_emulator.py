"""The emulator notices the faults that it is there to find, and can play GPUs other than Hopper."""

import ctypes

import numpy as np
import pytest

from paddle_fp4.core.library import NativeUnavailableError, load_device
from tests.gpu.devices import SANITIZED, EmulatorOps, build_emulator
from tests.gpu.mirror import Mirror


def run_planted(name):
    run = ctypes.CDLL(str(build_emulator())).fp4_run_planted
    run.restype = ctypes.c_char_p
    data = np.zeros(64, np.uint32)
    error = run(name.encode(), ctypes.c_void_p(data.ctypes.data))
    return (error or b"").decode(), data


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("misaligned_load", "misaligned address"),
        ("misaligned_store", "misaligned address"),
        ("misaligned_copy", "misaligned address"),
        ("unfinished_copy", "copy in flight"),
        ("divergent_barrier", "others waited at __syncthreads"),
        ("divergent_shuffle", "same collective"),
        pytest.param(
            "shared_overrun",
            "past its shared memory",
            marks=pytest.mark.skipif(SANITIZED, reason="AddressSanitizer would end the process"),
        ),
    ],
)
def test_a_planted_fault_fails_the_launch(name, message):
    assert message in run_planted(name)[0]


def test_a_missing_barrier_gives_a_wrong_answer():
    swapped = np.arange(64) ^ 32
    assert (run_planted("swap_with_barrier")[1] == swapped).all()
    assert (run_planted("swap_without_barrier")[1] != swapped).sum() == 32


@pytest.mark.parametrize(("sm", "switch"), [(80, "0"), (89, "0"), (100, "0"), (120, "0"), (90, "1")])
def test_only_hopper_takes_the_fp8_gemm(monkeypatch, sm, switch):
    assert load_device("emulator", build_emulator()).endswith("(sm_90), CUTLASS FP8 GEMM")
    monkeypatch.setenv("EMULATED_SM", str(sm))
    monkeypatch.setenv("PADDLE_FP4_NO_FP8", switch)
    assert load_device("emulator", build_emulator()).endswith(f"(sm_{sm}), CUTLASS 16-bit GEMM")
    codes = np.arange(96, dtype=np.uint8).reshape(6, 16)
    Mirror(EmulatorOps()).run(
        "gemm", {"a": codes, "b": codes}, depth=16, a_encoding="e4m3", b_encoding="e4m3"
    )


def test_an_old_gpu_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("EMULATED_SM", "75")
    with pytest.raises(NativeUnavailableError, match=r"Emulator \(sm_75\) is too old.*sm_80"):
        load_device("emulator", build_emulator())
