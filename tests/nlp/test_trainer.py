from pathlib import Path

import pytest

from harness.launcher import launch


@pytest.mark.parametrize("script", ["trainer_checks.py", "pipeline_checks.py"])
def test_on_two_ranks(tmp_path, script):
    result = launch(Path(__file__).parent / "ranks" / script, tmp_path)
    assert all("all checks passed" in log for log in result.rank_logs), result.describe()
