"""Compiles C++ that includes Paddle's headers, under the standard that they need. It imports no Paddle."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

_KNOWN_STANDARDS = (17, 20)


def standards_to_try(paddle_root: Path) -> list[int]:
    """Return the C++ standard of Paddle's extension builder, then newer ones, which its headers may need."""
    sources = (paddle_root / "utils/cpp_extension").glob("*.py")
    text = "\n".join(source.read_text(encoding="utf-8") for source in sources)
    mentioned = [int(year) for year in re.findall(r"""(?:["']|std=)c\+\+([12]\d)["']""", text)]
    first = max([_KNOWN_STANDARDS[0], *mentioned])
    return [first, *(standard for standard in _KNOWN_STANDARDS if standard > first)]


def compile_against(paddle_root: Path, arguments: Sequence[str]) -> str | None:
    """Run the compiler that CXX names. Return None if it succeeds, and else the errors of each attempt."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    includes = [f"-I{paddle_root / 'include'}", f"-I{paddle_root / 'include/third_party'}"]
    failures = []
    for standard in standards_to_try(paddle_root):
        command = [*compiler, f"-std=c++{standard}", *includes, *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode == 0:
            return None
        failures.append(f"As C++{standard}:\n{result.stderr[-2000:]}")
    return "\n".join(failures)
