"""Products through cuBLASLt, and of operands that stay packed: on the emulator as each card, and on a GPU."""

from functools import cache
from itertools import product

import numpy as np
import pytest

from harness.mirror import FAST_DGE_ERROR, assert_close
from harness.numpy_ops import NumpyOps
from paddle_fp4.core import passes
from paddle_fp4.core.formats import Spec
from paddle_fp4.core.layer import BackwardArgs, ForwardArgs, LayerConfig, Needs
from paddle_fp4.core.operand import Dge, as_operand, gemm
from paddle_fp4.core.quantize import Noise, quantize
from paddle_fp4.core.recipe import PRESETS, resolve
from paddle_fp4.core.source import Source
from tests.gpu.devices import fresh_gpu_ops, journal, pose, skip_without_gpu
from tests.gpu.samples import factors, normal

NVFP4, TILES, MXFP4 = Spec("nvfp4", "block"), Spec("nvfp4", "tile"), Spec("mxfp4", "block", "floor")
RECIPES = (*PRESETS, "fp4:activation=0", "mxfp4:weight=0", "nvfp4:weight=0", "nvfp4:activation=0")


class ExactOps(NumpyOps):
    """The CPU, with no leave to round a gradient further. Its steps run directly, unrecorded."""

    native = False

    def run(self, op, inputs, **options):
        return super().run(
            op, inputs, **{name: x for name, x in options.items() if not name.endswith("allows_rounding")}
        )

    def upload(self, array):
        return array.copy()

    def download(self, array):
        return array


def open_card(name, monkeypatch):
    if name == "real_gpu":
        if skip_without_gpu().cuda.get_device_capability() >= (8, 9):
            monkeypatch.setenv("PADDLE_FP4_GEMM", "cublaslt")
        return fresh_gpu_ops()
    monkeypatch.setenv("PADDLE_FP4_GEMM", "cublaslt" if name.endswith("_90") else "auto")
    ops = pose(monkeypatch, int(name.rpartition("_")[2]))
    journal()
    return ops


def cards(*numbers):
    return pytest.mark.parametrize("name", [*(f"emulator_cublas_{sm}" for sm in numbers), "real_gpu"])


@pytest.fixture
def card(name, monkeypatch, no_fall_back):
    ops = open_card(name, monkeypatch)
    yield ops
    ops.check_margins()
    if ops.device == "emulator":
        assert not [line for line in journal() if line.startswith("refused")]


def tolerance(ops, depth):
    """As the mirror's."""
    return 2.0 ** (-13 if ops.has_fp8_sums else -21) * (8 + depth**0.5) + FAST_DGE_ERROR * ops.has_fp8_sums


def step(ops, recipe, shape, dtype, main_grad=False, keep=None):
    """Return y, dx, dw and db of the passes that a layer runs."""
    tokens, width, out = shape
    config, needs = LayerConfig(resolve(recipe)).shared(), Needs(bias=True)
    sizes = [tokens, width], [width, out], [out], [tokens, out]
    x, weight, bias, grad = (ops.upload(normal(size, dtype, seed)) for seed, size in enumerate(sizes))
    history, seed = ops.upload(np.full(1, -1, np.int32)), ops.upload(np.array([5]))
    total = ops.upload(normal([width, out])) if main_grad else None
    weight = passes.prepare(ops, config, weight, dtype, keep) if keep else weight
    args = ForwardArgs(config, weight, bias if tokens % 2 else None, needs, history)
    (y,), saved, _ = passes.forward(ops, x, [args], dtype)
    dx, (dw,), (db,), _ = passes.backward(
        ops, saved, [BackwardArgs(config, grad, needs, history, Noise(seed), total)]
    )
    return [ops.download(result) for result in (y, dx, total if main_grad else dw, db)]


@cache
def step_on_the_cpu(*arguments):
    return step(ExactOps(), *arguments)


@pytest.mark.parametrize("recipe", RECIPES)
@cards(89, 90, 100, 120)
def test_every_recipes_step_gives_the_cpus_results(card, recipe):
    for arguments in [
        ((136, 96, 72), "bfloat16"),
        ((33, 40, 24), "bfloat16", True, "operands"),
        ((47, 32, 16), "float16", False, "packed"),
        ((16, 24, 8), "float32"),
        ((5, 17, 15), "bfloat16"),
    ]:
        results = zip(step(card, recipe, *arguments), step_on_the_cpu(recipe, *arguments), strict=True)
        for part, (got, wanted) in zip(("y", "dx", "dw", "db"), results, strict=True):
            assert_close(got, wanted, tolerance(card, max(arguments[0])), f"{part} of {arguments}")


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4"])
@cards(100)
def test_a_step_with_no_tokens(card, recipe):
    y, dx, dw, _ = step(card, recipe, (0, 32, 16), "bfloat16")
    assert y.shape == (0, 16) and dx.shape == (0, 32) and not dw.astype(np.float32).any()


def operand_of(ops, values, spec, as_records=False):
    packed, made = quantize(ops, Source(ops.upload(values)), spec, operands=[False], as_records=as_records)
    return as_operand(packed, expansions=made)


def compare_products(card, a, b, specs, dtype="float32", as_records=False, **terms):
    def multiply(ops):
        given = {name: ops.upload(x) if isinstance(x, np.ndarray) else x for name, x in terms.items()}
        if "dge" in given:
            given["dge"] = Dge(given["dge"], ops.upload(factors(len(a))), by_row=True)
        out = gemm(
            ops, operand_of(ops, a, specs[0], as_records), operand_of(ops, b, specs[1]), dtype, **given
        )
        return ops.download(given["addend"] if out is None else out)

    got, wanted = multiply(card), multiply(ExactOps())
    assert_close(got, wanted, tolerance(card, a.shape[1]), f"{a.shape} x {b.shape}, {specs}, {list(terms)}")
    return got, wanted


@pytest.mark.parametrize("misaligned", [False, True])
@cards(100)
def test_packed_operands_beside_every_kind_of_operand(card, misaligned):
    card.misaligned = misaligned
    specs = (NVFP4, TILES, MXFP4, Spec("e4m3", "token"), Spec("e5m2", "tensor"))
    for pair, (depth, as_records) in product(product(specs, specs), [(64, True), (41, True), (80, False)]):
        compare_products(card, normal([19, depth]), normal([24, depth], seed=1), pair, as_records=as_records)


@pytest.mark.parametrize("spec", [NVFP4, MXFP4, Spec("e4m3", "tensor")], ids=lambda spec: spec.format)
@cards(100)
def test_every_term_after_cublaslts_sums(card, spec):
    """On the emulator, fp32 sums of this size take two bands."""
    a, b = normal([260, 32]), normal([136, 32], seed=1)
    for dtype in ("bfloat16", "float16", "float32"):
        matrix, bias = normal([260, 136], dtype, seed=2), normal([136], dtype)
        for terms in [
            {"bias": bias, "addend": matrix},
            {"addend": matrix, "in_place": True},
            {"addend": matrix, "in_place": True, "dge": matrix},
        ]:
            compare_products(card, a, b, (spec, spec), dtype, **terms)


@cards(100)
def test_mxfp4_blocks_too_small_for_nvfp4s_scales_are_not_lost(card):
    """Each side has large blocks where the other has zeros, so the small blocks make the whole sum."""
    rows, depth = 140, 96
    a, b = normal([rows, depth]), normal([136, depth], seed=1)
    a[:, 32:64], b[:, :32] = 0, 0
    a[:, :32] *= 2.0 ** (np.arange(rows) % 27)[:, None]
    b[:, 32:64] *= 2.0 ** (np.arange(136) % 27)[:, None]
    got, wanted = compare_products(card, a, b, (MXFP4, MXFP4))
    assert np.abs(wanted).max() < 100 and np.abs(got).min(axis=1).max() > 0


@pytest.mark.parametrize("spec", [NVFP4, MXFP4], ids=lambda spec: spec.format)
@cards(89, 100)
def test_a_nan_in_a_packed_operand_spoils_its_own_row(card, spec):
    a = normal([3, 64])
    a[1, 40] = np.nan
    got, _ = compare_products(card, a, normal([8, 64]), (spec, spec))
    assert np.isnan(got).all(axis=1).tolist() == [False, True, False]


@cards(100)
def test_a_slice_of_a_packed_operand_gives_those_rows(card):
    for spec, as_records in product((NVFP4, MXFP4), (False, True)):
        a, b = operand_of(card, normal([140, 64]), spec, as_records), operand_of(card, normal([8, 64]), spec)
        whole, part = (gemm(card, x, b, "float32") for x in (a, a.select_rows(lambda rows: rows[5:135])))
        assert_close(card.download(part), card.download(whole)[5:135], tolerance(card, 64), spec.format)
