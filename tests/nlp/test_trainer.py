from pathlib import Path

from tests.launcher import launch


def test_arguments_lora_and_the_monitor_on_two_ranks(tmp_path):
    result = launch(Path(__file__).parent / "ranks" / "trainer_checks.py", tmp_path)
    assert all("all checks passed" in log for log in result.rank_logs), result.describe()
