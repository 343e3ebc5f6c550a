from pathlib import Path

import pytest

from harness.launcher import PADDLENLP, launch


@pytest.mark.parametrize("script", ["trainer_checks.py", "pipeline_checks.py"])
def test_on_two_ranks(tmp_path, script):
    result = launch(Path(__file__).parent / "ranks" / script, tmp_path)
    assert all("all checks passed" in log for log in result.rank_logs), result.describe()


def test_distillation(tmp_path):
    result = launch(Path(__file__).parent / "ranks/distill_checks.py", tmp_path, nproc=1, preload=PADDLENLP)
    assert "all checks passed" in result.rank_logs[0], result.describe()
