from pathlib import Path

import pytest

from harness.launcher import launch

RANKS = Path(__file__).parent / "ranks"


def test_stock_fleet_layers_and_collectives_match_one_process():
    result = launch(RANKS / "cpu_fleet_checks.py", nproc=4)
    assert all("all checks passed" in log for log in result.rank_logs), result.describe()


@pytest.mark.slow
def test_a_rank_may_disconnect_while_another_is_exiting():
    result = launch(RANKS / "late_exit.py", check=False, fork=False)
    assert result.returncode == 0, result.describe()
