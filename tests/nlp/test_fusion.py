import pytest

from tests.distributed.checks import assert_passed, names_in

SCRIPT = "../../nlp/ranks/fusion_checks.py"


@pytest.mark.parametrize("check", names_in(SCRIPT))
def test_fusion(check):
    assert_passed(SCRIPT, 2, check=check, case="2 ranks")
