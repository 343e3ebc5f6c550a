"""What the install does with each nvcc. A script that prints a version stands in for it."""

import ctypes

import pytest

import native_build
from harness.mirror import Mirror
from paddle_fp4.core.library import load_device
from tests.gpu.devices import EmulatorOps, build_emulator
from tests.gpu.test_arithmetic import multiply


def planned_build(tmp_path, monkeypatch, version_line):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f"#!/bin/sh\necho '{version_line}'\n")
    nvcc.chmod(0o755)
    monkeypatch.setattr(native_build, "cutlass_includes", list)
    return native_build.ninja_file([native_build.cuda_library(str(nvcc))])


def test_cuda_12_builds_for_hopper(tmp_path, monkeypatch, capsys):
    plan = planned_build(tmp_path, monkeypatch, "Cuda compilation tools, release 12.0, V12.0.76")
    assert "code=sm_90a" in plan and "gemm_wide_sm90.cu" in plan and "FP4_WITHOUT_HOPPER" not in plan
    assert not capsys.readouterr().err


def test_cuda_11_8_builds_for_sm_80_and_says_so(tmp_path, monkeypatch, capsys):
    plan = planned_build(tmp_path, monkeypatch, "Cuda compilation tools, release 11.8, V11.8.89")
    assert "code=[sm_80,compute_80]" in plan and "-DFP4_WITHOUT_HOPPER" in plan
    assert "sm_90" not in plan and "_sm90.cu" not in plan
    assert "is CUDA 11.8, so the kernels are built for sm_80 only" in capsys.readouterr().err


def test_the_emulator_without_hoppers_kernels_takes_the_16_bit_gemm_and_says_why():
    ops, library = EmulatorOps(), build_emulator().with_name("without_hopper.so")
    description = load_device("emulator", library)
    assert description.endswith(
        "(sm_90), CUTLASS 16-bit GEMM: the FP8 one needs an install with nvcc 12 or later"
    )
    multiply(Mirror(ops), ("e4m3", "e4m3"), (3, 256, 16), dtype="bfloat16")
    last_gemm = ctypes.CDLL(str(library)).fp4_last_gemm
    last_gemm.restype = ctypes.c_char_p
    assert last_gemm() == b"ampere"


@pytest.mark.parametrize(
    ("line", "message"),
    [("release 11.2, V11.2.152", "11.2, and the kernels need 11.8"), ("", "names no release")],
)
def test_any_other_nvcc_is_refused_with_a_way_out(tmp_path, monkeypatch, line, message):
    with pytest.raises(SystemExit, match=f"{message}.*PADDLE_FP4_BUILD_CUDA=0"):
        planned_build(tmp_path, monkeypatch, line)
