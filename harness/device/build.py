"""Builds the plugin against the installed Paddle on first use."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shlex
import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock

_SOURCES = sorted(Path(__file__).with_name("plugin").iterdir())
_NAME = "libnpu_sim.so"
_OPTIONS = (
    *("-std=c++17", "-O2", "-ftree-vectorize", "-mf16c", "-w", "-shared", "-fPIC"),
    "-DPADDLE_WITH_CUSTOM_DEVICE",
    # Paddle unloads the plugin before it destroys the kernels, and PaddleNLP loads it again by name.
    f"-Wl,-z,nodelete,-soname,{_NAME}",
)


@cache
def plugin_folder() -> Path:
    """Return a folder for CUSTOM_DEVICE_ROOT, whose name changes with the sources and with Paddle's build."""
    spec = importlib.util.find_spec("paddle")
    assert spec and spec.origin, "Paddle is not installed"
    paddle = Path(spec.origin).parent
    digest = hashlib.sha256(" ".join(_OPTIONS).encode())
    for path in (paddle / "version/__init__.py", *_SOURCES):
        digest.update(path.read_bytes())
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = caches / "paddle_fp4" / f"simulated-npu-{digest.hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / _NAME).exists():
            unfinished = folder.with_suffix(".part")
            command = [
                *shlex.split(os.environ.get("CXX", "c++")),
                *_OPTIONS,
                *(f"-I{paddle / 'include'}", f"-I{paddle / 'include/third_party'}"),
                *(str(path) for path in _SOURCES if path.suffix == ".cc"),
                *(f"-L{paddle / 'libs'}", "-lphi_core", "-lcommon", "-o", str(unfinished)),
            ]
            subprocess.run(command, check=True)
            unfinished.replace(folder / _NAME)
    return folder
