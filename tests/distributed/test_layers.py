import pytest

from tests.distributed.checks import assert_passed, names_in

BACKENDS = ("collective", "pipelined", "peer", "mc2")
# Each launch takes several backends. The three-rank and fleet tests keep `pipelined` in the default run.
LAUNCHES = dict.fromkeys(BACKENDS, "collective,peer,mc2") | {"pipelined": "pipelined"}
ON_TWO_RANKS = [pytest.param(name, marks=[pytest.mark.slow] * (name == "pipelined")) for name in BACKENDS]
ON_THREE_RANKS = ("check_each_layer_equals_plain_layers_on_its_shards", "check_whole_inputs_and_outputs")


@pytest.mark.parametrize("check", names_in("layers.py"))
@pytest.mark.parametrize("backend", ON_TWO_RANKS)
def test_layers_on_two_ranks(backend, check):
    assert_passed("layers.py", 2, LAUNCHES[backend], check=check, case=backend)


@pytest.mark.parametrize("check", ON_THREE_RANKS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_layers_on_three_ranks(backend, check):
    assert_passed("layers.py", 3, ",".join(BACKENDS), *ON_THREE_RANKS, check=check, case=backend)


@pytest.mark.parametrize("check", names_in("mlp.py"))
@pytest.mark.parametrize("backend", ON_TWO_RANKS)
def test_mlp(backend, check):
    assert_passed("mlp.py", 2, LAUNCHES[backend], check=check, case=backend)


@pytest.mark.parametrize("check", names_in("under_fleet.py"))
@pytest.mark.parametrize("backend", BACKENDS[:3])  # Fleet's layers can't multiply MC2's dtypes on a CPU.
def test_layers_under_fleet(backend, check):
    assert_passed("under_fleet.py", 4, ",".join(BACKENDS[:3]), check=check, case=backend)
