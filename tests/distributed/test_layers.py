import pytest

from tests.distributed.checks import assert_passed, names_in

BACKENDS = ("collective", "pipelined", "peer")  # tests/device has MC2
LAYER_SCRIPTS = ("layers.py", "layer_saving.py", "layer_traffic.py", "mc2_names.py")
LAYER_CHECKS = [(script, check) for script in LAYER_SCRIPTS for check in names_in(script)]
ON_THREE_RANKS = ("check_each_layer_equals_plain_layers_on_its_shards", "check_whole_inputs_and_outputs")


@pytest.mark.parametrize(("script", "check"), LAYER_CHECKS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_layers_on_two_ranks(backend, script, check):
    assert_passed(script, 2, backend, check=check, case=backend)


@pytest.mark.parametrize("check", ON_THREE_RANKS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_layers_on_three_ranks(backend, check):
    assert_passed("layers.py", 3, backend, *ON_THREE_RANKS, check=check, case=backend)


@pytest.mark.parametrize("check", names_in("mlp.py"))
@pytest.mark.parametrize("backend", BACKENDS)
def test_mlp(backend, check):
    assert_passed("mlp.py", 2, backend, check=check, case=backend)


@pytest.mark.parametrize("check", names_in("under_fleet.py"))
@pytest.mark.parametrize("backend", BACKENDS)
def test_layers_under_fleet(backend, check):
    assert_passed("under_fleet.py", 4, ",".join(BACKENDS), check=check, case=backend)
