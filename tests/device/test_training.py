"""A stock PaddleNLP script on the simulated device, as it is and under `paddle-fp4 run`."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from harness.device import KERNELS
from harness.device.cases import cpu_case
from harness.device.training import train

# The default tests run these on the native kernels, and the first few on the portable path too.
COMMON = (
    "o2+mg+tp+sp",
    "o2+mg+s1+overlap+bcast",
    "o1",
    "o2+mg+g8",
    "o2+rc+fused+tied+eval",
    "o2+mg+wide+tp+sp+mc2",
    "o2+mg+s2+overlap2",
    "o2+mg+s3+rc",
    "o2+mg+pp",
)
OTHERS = (
    *("fp32", "o2", "o2+mg", "h1", "h2+mg", "o2+lora", "o2+mg+nostride+tp+sp"),
    *("o1+tp+sp", "h2+tp+sp", "o2+mg+tp+tpfast+logits", "o2+mg+tp+sp+rc+fused+delay", "o2+lora+tp"),
    *("o2+mg+wide+tp+mc2", "o2+mg+wide+tp+sp+mc2rc"),
    *("o2+mg+dp", "o2+mg+s1", "o2+mg+s1+tfusion", "o2+mg+s1+split+gather", "o2+mg+s1+split+overlap+release"),
    *("o2+mg+s2", "o2+s3", "o2+mg+tp+sp+s1"),
    *(
        "o2+mg+pp+pprelease",
        "o2+mg+pp+dp",
        "o2+mg+pp+s1+split+ppshard",
        "o2+mg+pp+tp",
    ),
    *("o2+mg+g8+tp+sp", "o2+mg+g8+dp", "o2+mg+opt+pp", "o2+mg+opt+s1"),
)
OTHER_RECIPES = ("fp8", "msamp", "mxfp4", "nvfp4")


def on_both_paths(cases, native, portable):
    """The first `native` and `portable` cases are in the default tests, and the rest are slow."""
    return [
        pytest.param(case, path, marks=[pytest.mark.slow] * (number >= count))
        for number, case in enumerate(cases)
        for path, count in (("native", native), ("portable", portable))
    ]


@cache
def stock(case):
    run = train(case)
    assert run.losses[-1] < run.losses[0] and "paddle_fp4" not in run.log
    return run


@cache
def on_cpu(case, recipe):
    return train(case, recipe, device="cpu")


def gaps(run, other):
    """The largest difference in loss, and in a matrix's movement. One that never moved is at 1."""
    assert len(run.losses) == len(other.losses)
    return np.abs(np.subtract(run.losses, other.losses)).max(), np.max([*run.distances(other).values()])


def assert_off_follows_stock(case, path, **options):
    run = train(case, "off", path, **options)
    loss, movement = gaps(run, stock(case))
    # fp4.AdamW's moments have 8 and 16 bits. An adapter's first matrix moves by only a few bf16 steps.
    limit = 0.2 if "g8" in case or "opt" in case else 0.1 if "lora" in case else 0.05
    assert loss < 2e-3 and movement < limit, f"differs from stock by {loss} and {movement}"
    return run


def assert_follows_the_cpu(run, case, recipe, exact=False):
    """Compare the weights' movement with that of the same recipe on CPUs, which compute in fp32.

    In fp32 with the same kernels, only the order of a few sums differs. In any other run a rounding error
    flips some codes, and those flip more in the next layer: the median is then up to 0.23, and stock's 0.44.
    """
    distances = list(run.distances(on_cpu(cpu_case(case), recipe)).values())
    worst, median = np.max(distances), np.median(distances)
    # FP8 gradients add flips of their own. An adapter's first matrix moves by only a few bf16 steps.
    limit = 0.55 if "lora" in case else 0.45 if "g8" in case else 0.4
    if exact:
        limit = 1e-3
    is_close = worst < limit and median < 0.27
    assert is_close, f"differs from the CPU by up to {worst}, and by {median} in the median"


@pytest.mark.parametrize(("case", "path"), on_both_paths(COMMON + OTHERS, len(COMMON), 3))
def test_off_follows_stock_and_fp4_follows_the_cpu(case, path):
    off, fp4 = assert_off_follows_stock(case, path), train(case, "fp4", path)
    loss, movement = gaps(fp4, stock(case))
    assert 1e-3 < loss < 0.05 and 0.2 < movement < 0.8
    assert_follows_the_cpu(fp4, case, "fp4")
    for run in (off, fp4):
        assert ("uses its portable path" in run.log) == (path == "portable")
        assert bool(run.mc2_calls) == ("mc2" in case)


@pytest.mark.slow
@pytest.mark.parametrize("case", sorted({*map(cpu_case, COMMON + OTHERS), "fp32+s2", "fp32+s3"}))
def test_in_fp32_every_layout_equals_the_cpu(case):
    assert_follows_the_cpu(train(case, "fp4", "native", fp4_wire=16), case, "fp4", exact=True)


@pytest.mark.slow
@pytest.mark.parametrize("path", KERNELS)
@pytest.mark.parametrize("recipe", OTHER_RECIPES)
def test_the_other_recipes_stay_near_stock(recipe, path):
    loss, movement = gaps(train(COMMON[0], recipe, path), stock(COMMON[0]))
    assert 1e-4 < loss < 0.05 and 0.03 < movement < 0.8


@pytest.mark.parametrize("recipe", ["fp4", *(pytest.param(r, marks=pytest.mark.slow) for r in OTHER_RECIPES)])
def test_in_fp32_every_recipe_equals_the_cpu(recipe):
    run = train("fp32+tp+sp", recipe, "native", fp4_wire=16)
    assert_follows_the_cpu(run, "fp32+tp+sp", recipe, exact=True)


def test_in_fp32_eight_bit_sums_equal_the_cpus():
    """They are the device's default, through all-to-all. The CPUs' go through `peer`."""
    run, cpu = train("fp32+tp+sp", "fp4", "native"), train("fp32+tp+sp", "fp4", device="cpu", fp4_wire=8)
    assert max(run.distances(cpu).values()) < 1e-3 < max(run.distances(on_cpu("fp32+tp+sp", "fp4")).values())


@pytest.mark.parametrize("case", [COMMON[0], pytest.param("o2+mg+tp+tpfast+logits", marks=pytest.mark.slow)])
def test_off_with_eight_bit_sums_follows_stock(case):
    assert_off_follows_stock(case, "native", fp4_wire=8)


@pytest.mark.parametrize(
    ("case", "fault"),
    [("fp32", {"fp4_clip": 0.98}), ("o2+mg", {"fp4_dge": 0}), ("o2+mg", {"fp4_overrides": "down_proj=off"})],
)
def test_a_run_that_departs_from_the_recipe_is_noticed(case, fault):
    run = train(case, "fp4", "native", **fault)
    with pytest.raises(AssertionError, match="differs from the CPU"):
        assert_follows_the_cpu(run, case, "fp4", exact=case == "fp32")


def test_a_missing_wait_is_noticed():
    with pytest.raises(AssertionError, match="differs from stock"):
        assert_off_follows_stock(COMMON[1], "native", script=Path(__file__).with_name("without_waits.py"))


@pytest.mark.parametrize(("case", "path"), on_both_paths(("h2+overflow", "h2+mg+overflow+tp+sp"), 1, 0))
def test_grad_scaler_sees_overflows_and_training_goes_on(case, path):
    off, fp4 = assert_off_follows_stock(case, path), train(case, "fp4", path)
    assert off.loss_scale == stock(case).loss_scale <= 2**19
    # Rounded gradients may overflow a step sooner or later, so the runs meet only at the end.
    assert off.loss_scale / 2 <= fp4.loss_scale <= off.loss_scale * 2
    assert np.isfinite(fp4.losses).all() and abs(fp4.losses[-1] - off.losses[-1]) < 0.15


RESUMED = ("o2+mg+g8+tp+sp", "o2+mg", "h2+mg", "o2+mg+s1", "o2+mg+pp", "o2+mg+tp+uc")


@pytest.mark.parametrize(("case", "path"), on_both_paths(RESUMED, 1, 0))
def test_a_resumed_run_equals_the_unbroken_one(tmp_path, case, path):
    # fp8 has amax histories to restore, and nvfp4 a random state.
    options = {"fp4_overrides": "down_proj=fp8,o_proj=nvfp4"}
    unbroken = train(f"{case}+save", "fp4", path, output_dir=tmp_path, **options)
    resumed = train(case, "fp4", path, resume_from_checkpoint=tmp_path / "checkpoint-2", **options)
    assert resumed.losses == unbroken.losses[2:]
    np.testing.assert_equal(resumed.moved, unbroken.moved)


def test_a_stock_script_trains_under_fp4_in_bf16_on_two_launched_devices():
    launched = train(COMMON[0], "fp4", fork=False)
    assert "Converted 14 of 14 linear layers to fp4" in launched.log
    loss, movement = gaps(launched, stock(COMMON[0]))
    assert launched.losses[-1] < launched.losses[0] - 0.5 and 1e-3 < loss < 0.05 and movement < 0.8
    assert all(launched.peaks)
