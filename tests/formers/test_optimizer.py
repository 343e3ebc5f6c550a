"""`fp4_optimizer` beside stock AdamW on simulated devices, under PaddleFormers."""

from functools import partial
from pathlib import Path

import pytest

from harness.device import training
from tests.formers.runs import PRELOAD
from tests.optim.test_trainers import assert_near, assert_same

pytestmark = pytest.mark.slow


@pytest.fixture
def formers():
    """Trains with PaddleFormers' defaults, which are `split_param` and flex checkpoints."""
    return partial(training.train, script=Path(__file__).parent / "ranks" / "pretrain.py", preload=PRELOAD)


def test_it_follows_stock_and_either_resumes_from_the_others_checkpoint(formers, tmp_path):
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


def test_it_trains_and_saves_under_stage_2(formers):
    keys = {"sharding": "stage2", "sharding_parallel_size": 2}
    assert_near(formers("o2+mg+dp+save+opt", "off", "native", **keys), formers("o2+mg+dp", **keys))


def test_it_averages_fp8_gradients_over_micro_batches_as_it_does_the_others(formers):
    # Against so large an epsilon, an update shows the size of the gradient.
    keys = {"adam_epsilon": 1.0, "learning_rate": 0.3, "max_grad_norm": 100}
    assert_near(formers("o1+mg+save+g8", "off", "native", **keys), formers("o1+mg", **keys))
