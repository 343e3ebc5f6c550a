"""Reports each `check_*` function of a script in ranks/ as a test of its own, from one launch."""

import ast
from functools import cache
from pathlib import Path

from harness.launcher import launch

RANKS = Path(__file__).parent / "ranks"


def names_in(script):
    module = ast.parse((RANKS / script).read_text())
    return [n.name for n in module.body if isinstance(n, ast.FunctionDef) and n.name.startswith("check_")]


@cache
def _launched(script, nproc, args):
    return launch(RANKS / script, *args, nproc=nproc, timeout=500, check=False)


def assert_passed(script, nproc, *args, check, case):
    result = _launched(script, nproc, args)
    line = f"passed: {check} [{case}]"
    assert all(line in log for log in result.rank_logs), f"no {line!r} on every rank\n{result.describe()}"


def assert_clean_exit(script, nproc, *args):
    result = _launched(script, nproc, args)
    assert result.returncode == 0, result.describe()
