"""How the cuBLASLt GEMM uses the library, and what it does about one that is old, wrong or missing."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
from itertools import product

import numpy as np
import pytest

from harness.mirror import Mirror, assert_close
from harness.numpy_ops import NumpyOps
from paddle_fp4.core import passes
from paddle_fp4.core.layer import BackwardArgs, ForwardArgs, LayerConfig
from paddle_fp4.core.operand import as_operand, multiplies
from paddle_fp4.core.payoff import cost_notes
from paddle_fp4.core.quantize import Noise, quantize
from paddle_fp4.core.recipe import PRESETS, resolve
from paddle_fp4.core.source import Source
from tests.gpu import test_arithmetic
from tests.gpu.devices import (
    ROOT,
    EmulatorOps,
    build_cublaslt_stand_in,
    build_emulator,
    journal,
    last_gemm,
    pose,
    real_cublaslt,
)
from tests.gpu.samples import normal
from tests.gpu.test_arithmetic import multiply
from tests.gpu.test_packed import (
    NVFP4,
    TILES,
    ExactOps,
    compare_products,
    operand_of,
    step,
    step_on_the_cpu,
)

SHAPE = (32, 64, 48)


def products():
    return [line for line in journal() if line != "search"]


def python(*arguments, **env):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_step_is_right(ops, recipe, shape=SHAPE):
    for got, wanted in zip(
        step(ops, recipe, shape, "bfloat16"), step_on_the_cpu(recipe, shape, "bfloat16"), strict=True
    ):
        assert_close(got, wanted, 1e-5, recipe)


FP8_STEP = ["e4m3 e4m3 bf16 fast", "e5m2 e4m3 bf16 fast", "e4m3 e5m2 bf16"]


@pytest.mark.parametrize("sm", [89, 90, 100, 120])
def test_all_three_products_run_on_the_narrowest_tensor_cores(monkeypatch, sm):
    monkeypatch.setenv("PADDLE_FP4_GEMM", "cublaslt" if sm == 90 else "")
    ops, four_bit = pose(monkeypatch, sm), "e2m1 e2m1 bf16"
    fp8 = FP8_STEP if sm < 100 else [line.removesuffix(" fast") for line in FP8_STEP]
    expected = {"fp4": fp8, "fp8": fp8, "msamp": fp8, "mxfp4": fp8, "nvfp4": [], "nvfp4_qat": [], "off": []}
    if sm >= 100:
        expected |= {"mxfp4": [four_bit, *fp8[1:]], "nvfp4": [four_bit] * 3, "nvfp4_qat": [four_bit]}
    journal()
    for recipe, lines in expected.items():
        step(ops, recipe, SHAPE, "bfloat16")
        assert products() == lines, recipe


def test_hopper_leaves_the_library_alone_unless_asked(monkeypatch):
    journal()
    step(pose(monkeypatch, 90), "fp8", SHAPE, "bfloat16")
    assert journal() == []


def test_the_library_adds_a_bias_and_into_main_grad_itself(monkeypatch):
    ops = pose(monkeypatch, 100)
    journal()
    for recipe in ("fp8", "nvfp4"):
        step(ops, recipe, (33, 64, 48), "bfloat16", main_grad=True)
        assert [line.split(" ", 2)[2] for line in products()] == ["bf16 bias", "bf16", "f32 addend"]


def test_it_is_told_of_spare_multiprocessors(monkeypatch):
    ops = Mirror(pose(monkeypatch, 100))
    monkeypatch.setenv("EMULATED_PROCESSORS", "148")
    multiply(ops, ("e4m3", "e4m3"), (3, 8, 16), spare_processors=32)
    assert products()[-1].endswith(" on 116")


def test_a_second_step_searches_nothing_waits_for_nothing_and_gives_the_same_bits(monkeypatch):
    ops, waits = pose(monkeypatch, 100), ctypes.CDLL(str(build_emulator())).fp4_waits
    before = waits()
    assert before > 0  # the self-check's
    for recipe in ("fp4", "mxfp4", "nvfp4"):
        first = step(ops, recipe, (24, 40, 56), "bfloat16")
        assert "search" in journal() or recipe == "mxfp4"
        second = step(ops, recipe, (24, 40, 56), "bfloat16")
        assert "search" not in journal()
        assert [x.tobytes() for x in first] == [x.tobytes() for x in second]
    assert waits() == before


@pytest.mark.parametrize("misaligned", [False, True])
def test_the_general_gemm_cases_on_ada(monkeypatch, misaligned):
    ops = Mirror(pose(monkeypatch, 89))
    ops.other.misaligned = misaligned
    journal()
    test_arithmetic.test_every_pair_of_dtypes_in_every_layout(ops)
    test_arithmetic.test_sizes(ops, ("e4m3", "e4m3"))
    test_arithmetic.test_epilogue(ops, ("e4m3", "e5m2"), monkeypatch)
    lines = products()
    assert len(lines) > 30 and not any(line.startswith("refused") for line in lines)


@pytest.mark.parametrize(
    ("sm", "fault", "error", "left"),
    [
        (89, "corner", "output is off by [\\d.]+ of", "CUTLASS 16-bit GEMM"),
        (89, "unwritten_edge", "output is off by -?nan", "CUTLASS 16-bit GEMM"),
        (89, "deep_corner", "large product is off by", "CUTLASS 16-bit GEMM"),
        (100, "fp4_corner", "output is off by", "cuBLASLt 13.3.0 FP8 GEMM"),
        (120, "subnormal", "is off by", "cuBLASLt 13.3.0 FP8 GEMM"),
    ],
)
def test_the_self_check_catches_a_planted_fault(monkeypatch, caplog, sm, fault, error, left):
    ops = pose(monkeypatch, sm, fault=fault)
    assert f"(sm_{sm}), {left};" in ops.description
    for recipe in ("fp4", "nvfp4"):
        assert_step_is_right(ops, recipe)
    (warning,) = caplog.messages
    assert re.search(
        rf"Emulator \(sm_{sm}\), since cuBLASLt 13.3.0 failed the self-check: .*{error}", warning
    )


def test_on_hopper_each_fp8_gemm_stands_behind_the_other(monkeypatch):
    monkeypatch.setenv("EMULATED_BROKEN_GEMM", "wide")
    assert "(sm_90), cuBLASLt 13.3.0 FP8 GEMM;" in pose(monkeypatch, 90).description
    monkeypatch.delenv("EMULATED_BROKEN_GEMM")
    monkeypatch.setenv("PADDLE_FP4_GEMM", "cublaslt")
    assert "(sm_90), CUTLASS FP8 GEMM;" in pose(monkeypatch, 90, fault="corner").description


@pytest.mark.parametrize(
    ("sm", "version", "reason", "left"),
    [
        (89, 111103, "11.11.3 is too old: this GPU needs 12.1.3", "CUTLASS 16-bit"),
        (100, 120604, "12.6.4 is too old: this GPU needs 12.8.0", "CUTLASS 16-bit"),
        (120, 120803, "12.8.3 is too old: this GPU needs 12.8.4", "cuBLASLt 12.8.3 FP8"),
        (100, 130400, "13.4.0 can ignore NVFP4's scales", "cuBLASLt 13.4.0 FP8"),
    ],
)
def test_an_unfit_version_gives_a_fall_back_that_says_why(monkeypatch, caplog, sm, version, reason, left):
    ops = pose(monkeypatch, sm, version)
    assert f"(sm_{sm}), {left} GEMM;" in ops.description and reason in ops.description
    assert f"(sm_{sm}), since cuBLASLt {reason}" in caplog.text
    for recipe in ("fp8", "nvfp4"):
        assert_step_is_right(ops, recipe)


@pytest.mark.parametrize(("sm", "version"), [(89, 120103), (120, 120804), (100, 130401)])
def test_the_first_fit_versions_are_used(monkeypatch, caplog, sm, version):
    assert multiplies(pose(monkeypatch, sm, version)) == (sm >= 100, True, False)
    assert not caplog.messages


def test_the_known_wrong_cases_of_cuda_13_0_are_avoided(monkeypatch, caplog):
    ops = pose(monkeypatch, 103, 130002)
    assert "algorithm 66 can give wrong results on Emulator (sm_103)" in caplog.text
    journal()
    assert_step_is_right(ops, "nvfp4", (32, 64, 48))
    assert products() == ["e2m1 e2m1 bf16"]  # only the input's gradient is 64 wide
    assert "no algorithm that is known to be right" in caplog.text
    assert_step_is_right(ops, "fp8")
    assert len(products()) == 3


def test_a_product_that_the_library_can_not_give_takes_the_next_gemm_with_one_warning(monkeypatch, caplog):
    ops = pose(monkeypatch, 100, fault="no_44_columns")
    # The second band of the last fails, after the first has been added in place.
    addend = normal([300, 128])
    for rows, terms in [(44, {}), (300, {"addend": addend, "in_place": True, "dge": addend})]:
        compare_products(ops, normal([rows, 32]), normal([128, 32]), (NVFP4, NVFP4), **terms)
    assert products()[-1] == "e2m1 e2m1 f32"
    for cols in (15, 17):
        compare_products(ops, normal([3, 32]), normal([cols, 32]), (NVFP4, NVFP4))
    first, second = caplog.messages
    assert "44 x 128 at a depth of 32" in first and "width is not a multiple of 8" in second
    assert last_gemm() == "ampere"


def test_where_the_library_has_no_epilogue_the_finishing_pass_does_its_work(monkeypatch, caplog):
    ops = pose(monkeypatch, 120, fault="no_bias")
    journal()
    assert_step_is_right(ops, "nvfp4", (33, 64, 48))
    assert products()[0] == "e2m1 e2m1 f32" and not caplog.messages


def test_the_library_is_found_by_its_soname(tmp_path):
    code = "from tests.gpu.devices import EmulatorOps; print(EmulatorOps('').description)"
    build_emulator()
    (tmp_path / "libcublasLt.so.13").symlink_to(build_cublaslt_stand_in())
    assert "cuBLASLt 13.3.0 FP8 GEMM" in python("-c", code, EMULATED_SM="89", LD_LIBRARY_PATH=str(tmp_path))


def test_a_library_that_does_not_load_gives_a_fall_back_that_says_why(monkeypatch, caplog):
    monkeypatch.setenv("EMULATED_SM", "89")
    assert "CUTLASS 16-bit GEMM" in EmulatorOps("/no/libcublasLt.so.12").description
    assert "since cuBLASLt did not load: /no/libcublasLt.so.12" in caplog.text


def test_the_real_library_has_every_function_and_takes_the_stand_ins_attribute_sizes():
    script = ROOT / "tests/gpu/cublaslt/attribute_sizes.py"
    assert python(script, real_cublaslt()) == python(script, build_cublaslt_stand_in())
    # With no GPU, it gets as far as its handle.
    code = f"from tests.gpu.devices import EmulatorOps; print(EmulatorOps('{real_cublaslt()}').description)"
    described = python("-c", code, EMULATED_SM="89", CUDA_VISIBLE_DEVICES="")
    assert re.search(r"cuBLASLt \d+\.\d+\.\d+ failed to start: CUBLAS_STATUS_", described), described


@pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torch and torchao")
def test_the_swizzle_is_torchaos(monkeypatch, tmp_path):
    """The quantizer's, and the transposing kernel's. The stand-in reads the GEMM's own by the same layout."""
    ops, plain, swizzled = pose(monkeypatch, 100), [], []
    for shape, spec in product([(128, 64), (1, 16), (130, 80), (257, 199)], (NVFP4, TILES)):
        packed, made = quantize(ops, Source(normal(shape)), spec, operands=[False])
        scales = quantize(NumpyOps(), Source(normal(shape)), spec)[0].scales
        for transpose in (False, True)[: 1 + (spec == TILES)]:
            lines = np.repeat(scales.T if transpose else scales, 16 if spec == TILES else 1, axis=0)
            plain.append(lines[: shape[transpose]])
            swizzled.append(as_operand(packed, transpose=transpose, expansions=made).swizzled)
    ops.check_margins()
    np.savez(tmp_path / "plain.npz", *plain)
    python(
        "-c",
        "import numpy as np, torch; from torchao.prototype.mx_formats.utils import to_blocked\n"
        f"given = np.load('{tmp_path}/plain.npz').values()\n"
        f"np.savez('{tmp_path}/theirs.npz', *(to_blocked(torch.tensor(x)).numpy() for x in given))",
    )
    for ours, theirs in zip(swizzled, np.load(tmp_path / "theirs.npz").values(), strict=True):
        np.testing.assert_array_equal(ours.reshape(-1), theirs)


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("sm", [89, 100])
def test_an_mlp_that_multiplies_its_saved_input_again(monkeypatch, sm, recipe):
    """In fp32, so that no value between the two linears is rounded to another code."""

    def results(ops):
        first, noise = LayerConfig(PRESETS[recipe]), Noise(np.array([5]))
        last = first.replace(activation="swiglu", checkpoint_lvl=2)
        linears = [ForwardArgs(first, normal([32, 96])), ForwardArgs(last, normal([48, 24]))]
        (y,), saved, _ = passes.forward(ops, normal([20, 32]), linears, "float32")
        linears = [BackwardArgs(first, None, noise=noise), BackwardArgs(last, normal([20, 24]), noise=noise)]
        result = passes.backward(ops, saved, linears)
        return y, result.grad_input, *result.grad_weights

    for got, wanted in zip(results(pose(monkeypatch, sm)), results(ExactOps()), strict=True):
        assert_close(got, wanted, 1e-5, recipe)


def test_the_cpu_refuses_a_gpus_operands(monkeypatch):
    a = operand_of(pose(monkeypatch, 100), normal([8, 32]), NVFP4)
    inputs = {"a": a.values, "a_blocks": a.block_scales, "b": normal([8, 32])}
    with pytest.raises(ValueError, match="only a GPU has packed operands"):
        NumpyOps().run("gemm", inputs, a_encoding="nvfp4", depth=32)


@pytest.mark.parametrize(
    ("sm", "costly", "fastest"),
    [
        (80, ["fp4", "fp8", "msamp", "mxfp4", "nvfp4", "nvfp4:weight=0", "nvfp4_qat"], "off"),
        (89, ["nvfp4", "nvfp4:weight=0", "nvfp4_qat"], "fp8"),
        (90, ["nvfp4", "nvfp4:weight=0", "nvfp4_qat"], "fp8"),
        (100, ["nvfp4:weight=0"], "nvfp4"),
    ],
)
def test_each_card_names_the_recipes_that_cost_time_on_it(monkeypatch, sm, costly, fastest):
    notes = cost_notes(multiplies(pose(monkeypatch, sm)), map(resolve, [*PRESETS, "nvfp4:weight=0"]))
    assert sorted(note.split()[0] for note in notes) == costly
    assert all(note.endswith(f"The fastest recipe here is {fastest}.") for note in notes)
