"""Builds the Paddle binding against the installed Paddle on first use, and loads it."""

from __future__ import annotations

import ctypes
import hashlib
import logging
import os
import sysconfig
from functools import cache
from pathlib import Path

import paddle
from filelock import FileLock

from paddle_fp4.core.library import DIRECTORY, NativeUnavailableError, native
from paddle_fp4.core.writing import atomic_path
from paddle_fp4.paddle_api.headers import compile_against
from paddle_fp4.paddle_api.kernels import register_custom_ops

_log = logging.getLogger("paddle_fp4")
_SOURCE = DIRECTORY / "bindings" / "paddle_ops.cc"
_HEADERS = ("api.h", "kernels.h", "op_names.h", "types.h")


def cache_directory() -> Path:
    if chosen := os.environ.get("PADDLE_FP4_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "paddle_fp4")


def binding_path() -> Path:
    """Return a path that changes with Paddle's build and with the binding's source."""
    digest = hashlib.sha256(f"{paddle.version.commit} {paddle.version.cuda()}".encode())
    for source in (_SOURCE, *(DIRECTORY / "include" / name for name in _HEADERS)):
        digest.update(source.read_bytes())
    return cache_directory() / f"paddle-{paddle.__version__}-{digest.hexdigest()[:16]}" / "binding.so"


def _compile(target: Path, unfinished: Path) -> None:
    root = Path(paddle.__file__).parent
    arguments = [
        *("-O1", "-w", "-shared", "-fPIC", "-DPADDLE_WITH_CUSTOM_KERNEL", "-DPADDLE_NO_PYTHON"),
        *(f"-I{DIRECTORY / 'include'}", f"-I{sysconfig.get_path('include')}"),
        *(str(_SOURCE), "-o", str(unfinished)),
        # Both are loaded before the binding is, so it needs no search path and serves any installation.
        *(f"-L{root / 'base'}", "-l:libpaddle.so", native().__file__),
    ]
    _log.warning(
        "Building the paddle_fp4 binding for Paddle %s, once, in %s.", paddle.__version__, target.parent
    )
    try:
        errors = compile_against(root, arguments)
    except FileNotFoundError as error:
        raise NativeUnavailableError(
            f"The binding needs a C++ compiler, and {error.filename!r} was not found. Install g++ or set CXX."
        ) from None
    if errors:
        raise NativeUnavailableError(
            f"The binding did not compile against Paddle {paddle.__version__}. {errors}"
        )
    target.with_suffix(".sha256").write_text(_digest(unfinished))


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _is_intact(target: Path) -> bool:
    """Check the file's digest. Loading one that a full disk or a crash cut short would end the process."""
    try:
        return target.with_suffix(".sha256").read_bytes() == _digest(target).encode()
    except FileNotFoundError:
        return False


@cache
def load_binding() -> int:
    """Register the custom ops, and return the address by which programs reach Paddle's tensors."""
    native()
    target = binding_path()
    try:
        if not _is_intact(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            # Ranks start together: one builds while the others wait.
            with FileLock(target.with_suffix(".lock")):
                if not _is_intact(target):
                    with atomic_path(target) as unfinished:
                        _compile(target, unfinished)
    except OSError as error:
        raise NativeUnavailableError(
            f"The binding can't be written ({error}). Set PADDLE_FP4_CACHE to a writable folder."
        ) from error
    try:
        register_custom_ops(str(target))
    except (OSError, RuntimeError) as error:
        raise NativeUnavailableError(
            f"{target} did not load. Delete it to have it built again. {error}"
        ) from error
    arrays = ctypes.CDLL(str(target)).fp4_paddle_arrays
    arrays.restype = ctypes.c_void_p
    return int(arrays())
