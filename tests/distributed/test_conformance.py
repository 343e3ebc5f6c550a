import pytest

from tests.distributed.checks import assert_clean_exit, assert_passed, names_in

BACKENDS = ("collective", "pipelined", "peer")  # tests/device has MC2, and the calls that NCCL gets
GROUPS = {"2 ranks": 2, "3 ranks": 3, "4 ranks": 4, "2 of 4 ranks": 4}


def stress_calls(nproc, backend):
    return 2000 if nproc == 2 or backend == "peer" else 250


def on_ranks(nproc, *values):
    return pytest.param(*values, marks=[pytest.mark.slow] * (nproc > 2))


@pytest.mark.parametrize("check", names_in("conformance.py"))
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("group", [on_ranks(nproc, group) for group, nproc in GROUPS.items()])
def test_conformance(group, backend, check):
    nproc = GROUPS[group]
    assert_passed("conformance.py", nproc, backend, stress_calls(nproc, backend), check=check, case=group)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("nproc", [on_ranks(nproc, nproc) for nproc in (2, 3, 4)])
def test_every_rank_exits_cleanly(nproc, backend):
    assert_clean_exit("conformance.py", nproc, backend, stress_calls(nproc, backend))
