import pytest

from tests.distributed.checks import assert_clean_exit, assert_passed, names_in

BACKENDS = ("collective", "pipelined", "peer", "mc2")
# nccl_calls is `collective` making NCCL's calls. Only the launch of 4 patches gloo to take them.
# npu_path is `mc2` on the portable kernels.
LAUNCHES = {2: (*BACKENDS, "npu_path"), 3: BACKENDS, 4: (*BACKENDS, "nccl_calls")}
GROUPS = {"2 ranks": 2, "3 ranks": 3, "4 ranks": 4, "2 of 4 ranks": 4}


def on_ranks(nproc, *values):
    return pytest.param(*values, marks=[pytest.mark.slow] * (nproc > 2))


@pytest.mark.parametrize("check", names_in("conformance.py"))
@pytest.mark.parametrize(
    ("group", "backend"), [on_ranks(n, g, b) for g, n in GROUPS.items() for b in LAUNCHES[n]]
)
def test_conformance(group, backend, check):
    nproc = GROUPS[group]
    assert_passed("conformance.py", nproc, *LAUNCHES[nproc], check=check, case=f"{group}, {backend}")


@pytest.mark.parametrize("nproc", [on_ranks(n, n) for n in LAUNCHES])
def test_every_rank_exits_cleanly(nproc):
    assert_clean_exit("conformance.py", nproc, *LAUNCHES[nproc])
