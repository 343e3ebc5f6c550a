"""The emulator notices the faults that it is there to find, and can play GPUs other than Hopper."""

import ctypes

import numpy as np
import pytest

from harness.guarded import SANITIZED
from harness.mirror import Mirror
from paddle_fp4.core.library import NativeUnavailableError, load_device
from tests.gpu.devices import EmulatorOps, build_emulator
from tests.gpu.samples import normal
from tests.gpu.test_arithmetic import FP8, error_of_sums, multiply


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
    reason = ", as PADDLE_FP4_NO_FP8 asks" * (sm == 90)
    assert load_device("emulator", build_emulator()).endswith(f"(sm_{sm}), CUTLASS 16-bit GEMM{reason}")
    codes = np.arange(96, dtype=np.uint8).reshape(6, 16)
    Mirror(EmulatorOps()).run(
        "gemm", {"a": codes, "b": codes}, depth=16, a_encoding="e4m3", b_encoding="e4m3"
    )


@pytest.mark.parametrize(("depth", "measured"), [(4096, 0.024), (8192, 0.06)])
def test_fast_sums_lose_what_they_lost_on_an_h100(depth, measured):
    a, b = (normal([4, depth]) + 1).astype(FP8["e5m2"]), (normal([136, depth]) + 1).astype(FP8["e4m3"])
    assert error_of_sums(Mirror(EmulatorOps()), a, b, dtype="bfloat16") == pytest.approx(measured, rel=0.15)


def gemm_chosen(kinds, shape=(3, 256, 16), dtypes=None, **options):
    rows, cols, _ = shape
    inputs = {name: np.zeros([rows, cols], dtype) for name, dtype in (dtypes or {}).items()}
    multiply(Mirror(EmulatorOps()), kinds.split(), shape, inputs=inputs, **{"dtype": "bfloat16"} | options)
    last_gemm = ctypes.CDLL(str(build_emulator())).fp4_last_gemm
    last_gemm.restype = ctypes.c_char_p
    return last_gemm().decode()


@pytest.mark.parametrize(
    ("kernel", "kinds", "how"),
    [
        ("wide", "e4m3 e4m3", {}),
        ("wide", "e4m3 e4m3", {"shape": (1, 136, 16384), "dtype": "float16"}),
        ("wide", "e5m2 e4m3", {"shape": (1, 136, 8192), "dtypes": {"addend": "bfloat16"}}),
        ("wide", "e5m2 e5m2", {}),
        ("wide", "bfloat16 bfloat16", {"promote": True}),
        ("promoted", "e4m3 e4m3", {"shape": (1, 136, 16400)}),
        ("promoted", "e5m2 e4m3", {"shape": (1, 136, 8208)}),
        ("promoted", "e4m3 e4m3", {"promote": True}),
        ("promoted", "e5m2 e5m2", {"promote": True}),
        ("promoted", "e4m3 e5m2", {"dtypes": {"dge_weight": "bfloat16"}}),
        ("into_fp32", "e4m3 e5m2", {"dtypes": {"dge_weight": "float32"}, "dtype": "float32"}),
        (
            "into_fp32",
            "e4m3 e5m2",
            {"dtypes": {"dge_weight": "bfloat16", "addend": "float32"}, "in_place": True},
        ),
        ("into_fp32", "e5m2 e5m2", {"dtypes": {"addend": "float32"}, "in_place": True}),
        ("into_fp32", "bfloat16 bfloat16", {"dtypes": {"addend": "float32"}, "in_place": True}),
        ("general", "e4m3 e4m3", {"shape": (3, 252, 16)}),
        ("general", "e4m3 e4m3", {"dtype": "float32"}),
        ("general", "e5m2 e4m3", {"dtypes": {"addend": "float32"}}),
        ("general", "e4m3 e5m2", {"dtypes": {"dge_weight": "bfloat16"}, "dge_k": 1.0}),
    ],
)
def test_each_use_takes_its_gemm(kernel, kinds, how):
    assert gemm_chosen(kinds, **how).split()[0] == kernel


def test_the_gemm_fills_the_multiprocessors_that_it_may_use(monkeypatch):
    monkeypatch.setenv("EMULATED_PROCESSORS", "6")
    assert gemm_chosen("e4m3 e4m3", (3, 768, 16)) == "wide on 6"
    assert gemm_chosen("e4m3 e4m3", (3, 384, 16)) == "promoted on 6"
    assert gemm_chosen("e4m3 e4m3", (3, 768, 16), spare_processors=1) == "wide on 4"
    assert gemm_chosen("e4m3 e4m3", (3, 768, 16), spare_processors=99) == "wide on 2"


def test_an_old_gpu_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("EMULATED_SM", "75")
    with pytest.raises(NativeUnavailableError, match=r"Emulator \(sm_75\) is too old.*sm_80"):
        load_device("emulator", build_emulator())
