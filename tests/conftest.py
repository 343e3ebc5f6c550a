import os
from pathlib import Path

import pytest

# These need an environment of their own: see scripts/test_formers.sh.
collect_ignore = ["formers"]

# These start first, longest first, so that both workers end together.
LONGEST_FILES = (
    "cli/test_quality.py",
    "device/test_training.py",
    "exporting/test_transformers.py",
    "formers/test_training.py",
    "cli/test_inspect.py",
    "cli/test_docs.py",
    "cli/test_enable.py",
    "formers/test_readme.py",
    "formers/test_cli.py",
    "distributed/test_layers.py",
    "device/test_collectives.py",
    "distributed/test_conformance.py",
    "cli/test_layouts.py",
    "cli/test_train.py",
    "cli/test_tools.py",
    "gpu/test_quantize.py",
    "gpu/test_peer.py",
    "exporting/test_readers.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture(autouse=True)
def isolated_flags():
    """No test sees the user's flags, or another test's."""
    before = dict(os.environ)
    for name in before:
        if name.startswith(("FLAGS_FP4_", "FLAGS_NPU_MC2", "MSAMP_USE_")):
            del os.environ[name]
    # A broken native build must fail the tests, not send them down the portable path.
    os.environ["PADDLE_FP4_KERNELS"] = "native"
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="module")
def fast_matmul():
    """Gives new processes the AVX2 kernels of Paddle's MKL on AMD's CPUs too, for tests of large models.

    They are three times as fast as those that it would choose there.
    """
    cpu = Path("/proc/cpuinfo").read_text()
    with pytest.MonkeyPatch.context() as patch:
        if "AuthenticAMD" in cpu and "avx2" in cpu:
            patch.setenv("MKL_DEBUG_CPU_TYPE", "5")
        yield


@pytest.fixture(params=["native", "portable"])
def kernels(request, isolated_flags):
    """Runs a test on the custom ops, and again on plain Paddle ops."""
    os.environ["PADDLE_FP4_KERNELS"] = request.param
    return request.param
