import os

import pytest

# These need an environment of their own: see scripts/test_formers.sh.
collect_ignore = ["formers"]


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


@pytest.fixture(params=["native", "portable"])
def kernels(request, isolated_flags):
    """Runs a test on the custom ops, and again on plain Paddle ops."""
    os.environ["PADDLE_FP4_KERNELS"] = request.param
    return request.param
