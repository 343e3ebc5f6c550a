import pytest

from harness.guarded import guarded_torch_ops
from harness.mirror import Mirror
from tests.gpu.devices import EmulatorOps, skip_without_gpu


@pytest.fixture(params=["emulator", "real_gpu"])
def both(request):
    """Ops that check every call against the CPU's."""
    if request.param == "real_gpu":
        skip_without_gpu()
    mirror = Mirror(EmulatorOps() if request.param == "emulator" else guarded_torch_ops("cuda"))
    yield mirror
    assert mirror.calls, "the test compared nothing"


@pytest.fixture(params=["aligned", "misaligned"])
def anywhere(request, both):
    """As `both`, and again with every buffer aligned to its element only."""
    both.other.misaligned = request.param == "misaligned"
    return both
