"""Builds the plugin against the installed Paddle on first use, and a stand-in for CANN's runtime."""

from __future__ import annotations

import hashlib
import importlib.util
import os
from functools import cache
from pathlib import Path

from filelock import FileLock

from paddle_fp4.core.writing import atomic_path
from paddle_fp4.paddle_api.headers import compile_against

_SOURCES = sorted(Path(__file__).with_name("plugin").iterdir())
_RUNTIME_SOURCE = Path(__file__).with_name("cann.cc")
_NAME = "libnpu_sim.so"
_RUNTIME = "libascendcl.so"
_OPTIONS = (
    *("-O2", "-ftree-vectorize", "-mf16c", "-w", "-shared", "-fPIC"),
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
    for path in (paddle / "version/__init__.py", _RUNTIME_SOURCE, *_SOURCES):
        digest.update(path.read_bytes())
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = caches / "paddle_fp4" / f"simulated-npu-{digest.hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / _NAME).exists():
            # In a folder of its own, since Paddle takes every library in the plugin's for a plugin.
            (folder / "cann").mkdir(exist_ok=True)
            runtime = ["-shared", "-fPIC", f"-Wl,-soname,{_RUNTIME}", str(_RUNTIME_SOURCE)]
            _build(paddle, runtime, folder / "cann" / _RUNTIME)
            sources = [str(path) for path in _SOURCES if path.suffix == ".cc"]
            libraries = [f"-L{paddle / 'libs'}", "-lphi_core", "-lcommon"]
            _build(paddle, [*_OPTIONS, *sources, *libraries], folder / _NAME)
    return folder


def _build(paddle: Path, arguments: list[str], target: Path) -> None:
    with atomic_path(target) as temporary:
        if errors := compile_against(paddle, [*arguments, "-o", str(temporary)]):
            raise RuntimeError(f"{target.name} did not compile. {errors}")
