"""`fp4_optimizer` beside stock AdamW on simulated devices, under PaddleNLP."""

import numpy as np
import pytest

from harness.device import training

pytestmark = pytest.mark.slow


def assert_near(run, wanted):
    """Where a matrix moves by only a few bf16 steps, stochastic rounding shows most."""
    distances = list(run.distances(wanted).values())
    assert np.median(distances) < 0.08 and max(distances) < 0.25
    np.testing.assert_allclose(run.losses, wanted.losses[-len(run.losses) :], rtol=3e-3)


def assert_same(run, wanted):
    np.testing.assert_equal(run.moved, wanted.moved)
    assert "has nothing for" not in run.log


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


def test_two_stages_keep_a_tied_weight_alike_though_they_cut_it_at_different_places():
    def differences(recipe):
        """Each rank's move is from its own first draw, so even in a stock run they differ by a constant."""
        # The layers are so small that the table lies across the middle of each stage's buffer.
        moved = training.train("o2+mg+s1+split+pp+tied+opt", recipe, "native", hidden=32, inner=32).moved
        first, *others = (values for (_, name), values in moved.items() if "shared_layers" in name)
        assert len(others) == 3
        return np.stack(others) - first

    np.testing.assert_allclose(differences("off"), differences("stock"), atol=1e-7)
