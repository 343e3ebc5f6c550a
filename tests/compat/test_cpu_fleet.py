from pathlib import Path

from tests.launcher import launch


def test_stock_fleet_layers_and_collectives_match_one_process():
    result = launch(Path(__file__).parent / "ranks" / "cpu_fleet_checks.py", nproc=4)
    assert all("all checks passed" in log for log in result.rank_logs), result.describe()
