import pytest

from harness.launcher import launch
from tests.distributed.checks import RANKS, assert_clean_exit, assert_passed, names_in


@pytest.mark.parametrize("check", names_in("failures.py"))
def test_failure(check):
    assert_passed("failures.py", 2, check=check, case="2 ranks")


def test_ranks_exit_while_a_collective_still_waits():
    assert_clean_exit("failures.py", 2)


def test_a_killed_rank_is_named_on_each_backend():
    result = launch(RANKS / "failures.py", "kill", timeout=120, check=False)
    for backend in ("collective", "pipelined", "peer"):
        assert f"saw the death on {backend}" in result.rank_logs[0], result.describe()
