"""Writing that survives a kill, a full disk or a second process: atomic files and locked folders."""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

PARTIAL_SUFFIX = ".partial"  # of a file that is still being written


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds.

    A reader finds the old file or the new one, never part of either, even when several ranks write it.
    """
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_file(path: Path, data: bytes) -> None:
    """Write a file atomically, and create its folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as temporary:
        temporary.write_bytes(data)


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    """Write an indented JSON file atomically."""
    write_file(path, json_bytes(value))


@contextlib.contextmanager
def locked_folder(folder: Path, lock_name: str, *, lock_is_optional: bool = False) -> Iterator[None]:
    """Create `folder` and keep other processes out of it. Raises `filelock.Timeout` if one has it already.

    Folders that were created here and are still empty at the end are removed again.
    With `lock_is_optional`, a file system that has no locks gives a warning in place of an error.
    """
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = folder / lock_name
    with contextlib.ExitStack() as cleanup:
        for path in reversed(missing):
            path.mkdir(exist_ok=True)
            cleanup.callback(_remove_if_empty, path)
        try:
            cleanup.enter_context(FileLock(lock, timeout=0))
        except OSError as error:
            if not (lock_is_optional and error.errno in (errno.ENOLCK, errno.EOPNOTSUPP)):
                raise
            logging.getLogger("paddle_fp4").warning(
                f"cannot lock {lock} ({error.strerror}), so a second run there won't be noticed."
            )
        cleanup.callback(lock.unlink, missing_ok=True)
        yield


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
