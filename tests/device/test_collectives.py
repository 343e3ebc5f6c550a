"""tests/distributed's checks on the calls that NCCL and HCCL get, on a stream of their own, and on MC2."""

import pytest

from tests.distributed.checks import assert_passed, names_in
from tests.distributed.test_conformance import GROUPS
from tests.distributed.test_layers import LAYER_CHECKS, ON_THREE_RANKS

slow = pytest.mark.slow
BACKENDS = ("collective", "pipelined", "mc2")
CONFORMANCE = [
    *(("2 ranks", backend, "native") for backend in BACKENDS),
    ("2 ranks", "mc2", "portable"),
    *(pytest.param("2 ranks", backend, "portable", marks=slow) for backend in BACKENDS[:2]),
    *(
        pytest.param(group, backend, "native", marks=slow)
        for group in list(GROUPS)[1:]
        for backend in BACKENDS
    ),
]
LAYERS = ["mc2", *(pytest.param(backend, marks=slow) for backend in BACKENDS[:2])]


@pytest.mark.parametrize("check", names_in("conformance.py"))
@pytest.mark.parametrize(("group", "backend", "path"), CONFORMANCE)
def test_conformance(group, backend, path, check):
    calls = 2000 if (group, backend, path) == ("2 ranks", "mc2", "native") else 250
    assert_passed("conformance.py", GROUPS[group], backend, calls, check=check, case=group, kernels=path)


@pytest.mark.parametrize(("script", "check"), LAYER_CHECKS)
@pytest.mark.parametrize("backend", LAYERS)
def test_layers(backend, script, check):
    assert_passed(script, 2, backend, check=check, case=backend, kernels="native")


@pytest.mark.parametrize("check", ON_THREE_RANKS)
def test_mc2_on_three_ranks(check):
    assert_passed("layers.py", 3, "mc2", *ON_THREE_RANKS, check=check, case="mc2", kernels="native")


@pytest.mark.parametrize("check", names_in("mlp.py"))
@pytest.mark.parametrize("backend", LAYERS)
def test_mlp(backend, check):
    assert_passed("mlp.py", 2, backend, check=check, case=backend, kernels="native")


@pytest.mark.parametrize("check", names_in("wire.py"))
@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize(("nproc", "path"), [(4, "native"), pytest.param(2, "portable", marks=slow)])
def test_eight_bits_on_the_wire(nproc, path, backend, check):
    assert_passed("wire.py", nproc, ",".join(BACKENDS[:2]), check=check, case=backend, kernels=path)
