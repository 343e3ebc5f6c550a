"""`fp4_optimizer` beside stock AdamW on simulated devices, under whichever library is installed."""

import importlib.util
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from harness import launcher
from harness.device import training

pytestmark = pytest.mark.slow


def needs(library):
    return pytest.mark.skipif(importlib.util.find_spec(library) is None, reason=f"{library} is not installed")


def assert_near(run, wanted):
    """Where a matrix moves by only a few bf16 steps, stochastic rounding shows most."""
    distances = list(run.distances(wanted).values())
    assert np.median(distances) < 0.08 and max(distances) < 0.25
    np.testing.assert_allclose(run.losses, wanted.losses[-len(run.losses) :], rtol=3e-3)


def assert_same(run, wanted):
    np.testing.assert_equal(run.moved, wanted.moved)
    assert "has nothing for" not in run.log


@needs("paddlenlp")
@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        ("o2+mg+s1+split", "portable"),
        ("o2+mg+s1+split+uc", "native"),
        ("o2+mg+s1+split+overlap+gather+release+nostride", "native"),
        ("h2+mg+s1+split", "native"),
        ("o2+mg+s1+split+pp+ppshard", "native"),
        ("o2+mg+s2+overlap2", "native"),
        ("o2+s2+uc", "native"),
    ],
)
def test_sharded_paddlenlp_follows_stock_and_resumes(case, kernels, tmp_path):
    ours = training.train(f"{case}+opt+save", "off", kernels, output_dir=tmp_path)
    assert_near(ours, training.train(case))
    resumed = training.train(f"{case}+opt", "off", kernels, resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert_same(resumed, ours)


@needs("paddlenlp")
def test_two_stages_keep_a_tied_weight_alike_though_they_cut_it_at_different_places():
    def differences(recipe):
        """Each rank's move is from its own first draw, so even in a stock run they differ by a constant."""
        # The layers are so small that the table lies across the middle of each stage's buffer.
        moved = training.train("o2+mg+s1+split+pp+tied+opt", recipe, "native", hidden=32, inner=32).moved
        first, *others = (values for (_, name), values in moved.items() if "shared_layers" in name)
        assert len(others) == 3
        return np.stack(others) - first

    np.testing.assert_allclose(differences("off"), differences("stock"), atol=1e-7)


@pytest.fixture
def formers(monkeypatch):
    """Trains with PaddleFormers' defaults, which are `split_param` and flex checkpoints."""
    modules = ("paddle", "paddleformers.trainer", "paddleformers.transformers.llama.modeling")
    monkeypatch.setattr(launcher, "PADDLENLP", modules)
    return partial(training.train, script=Path(__file__).parent / "ranks" / "formers_pretrain.py")


@needs("paddleformers")
def test_paddleformers_follows_stock_and_either_resumes_from_the_others_checkpoint(formers, tmp_path):
    def train(options, recipe, **keys):
        return formers(f"o2+mg+dp{options}", recipe, sharding="stage1", sharding_parallel_size=2, **keys)

    stock = train("+save", "stock", output_dir=tmp_path / "stock")
    ours = train("+save+opt", "off", output_dir=tmp_path / "ours")
    assert_near(ours, stock)
    from_stock, from_ours = (tmp_path / name / "checkpoint-2" for name in ("stock", "ours"))
    assert_same(train("+opt", "off", resume_from_checkpoint=from_ours), ours)
    assert_near(train("+opt", "off", resume_from_checkpoint=from_stock), stock)
    assert_near(train("", "stock", resume_from_checkpoint=from_ours), ours)
    # With no sharding, the checkpoint's slices are joined.
    assert_near(formers("o2+mg+dp+opt", "off", resume_from_checkpoint=from_ours), ours)


@needs("paddleformers")
def test_paddleformers_trains_and_saves_under_stage_2(formers):
    keys = {"sharding": "stage2", "sharding_parallel_size": 2}
    assert_near(formers("o2+mg+dp+save+opt", "off", "native", **keys), formers("o2+mg+dp", **keys))


@needs("paddleformers")
def test_paddleformers_averages_fp8_gradients_over_micro_batches_as_it_does_the_others(formers):
    # Against so large an epsilon, an update shows the size of the gradient.
    keys = {"adam_epsilon": 1.0, "learning_rate": 0.3, "max_grad_norm": 100}
    assert_near(formers("o1+mg+save+g8", "off", "native", **keys), formers("o1+mg", **keys))
