import pytest

from tests.distributed.checks import assert_passed, names_in

BACKENDS = ("collective", "pipelined", "peer")


@pytest.mark.parametrize("check", names_in("wire.py"))
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("nproc", [2, 3])
def test_on_gloo(nproc, backend, check):
    assert_passed("wire.py", nproc, ",".join(BACKENDS), check=check, case=backend)
