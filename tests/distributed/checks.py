"""Reports each `check_*` function of a script in ranks/ as a test of its own, from one launch.

With `kernels` the ranks are simulated devices, and else CPUs on gloo.
"""

import ast
from functools import cache
from pathlib import Path

from harness import device, launcher

RANKS = Path(__file__).parent / "ranks"


def names_in(script):
    module = ast.parse((RANKS / script).read_text())
    return [n.name for n in module.body if isinstance(n, ast.FunctionDef) and n.name.startswith("check_")]


@cache
def _launched(script, nproc, args, kernels):
    launch, options = (device.launch, {"kernels": kernels}) if kernels else (launcher.launch, {})
    return launch(RANKS / script, *args, nproc=nproc, timeout=500, check=False, **options)


def assert_passed(script, nproc, *args, check, case, kernels=None):
    result = _launched(script, nproc, args, kernels)
    line = f"passed: {check} [{case}]"
    assert all(line in log for log in result.rank_logs), f"no {line!r} on every rank\n{result.describe()}"


def assert_clean_exit(script, nproc, *args):
    result = _launched(script, nproc, args, None)
    assert result.returncode == 0, result.describe()
