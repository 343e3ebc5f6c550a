"""The start-up hook: a .pth file through which a stock script takes the FP4 keys."""

from __future__ import annotations

import sysconfig
from pathlib import Path

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.libraries import WITH_TRAINER
from paddle_fp4.core.writing import atomic_path

# Every Python process of the environment runs this, so it imports nothing until a library's Trainer is
# imported. It must not break those processes after this package is uninstalled.
_WATCHER = f"""
class PaddleFP4Hook:
    seen = False
    def find_spec(self, name, path=None, target=None):
        if not self.seen and name in {tuple(f"{library}.trainer" for library in WITH_TRAINER)}:
            self.seen = True
            try:
                from paddle_fp4.nlp.startup import watch
            except ModuleNotFoundError as error:
                print(f"FP4 is off: {{error}}. Install paddle-fp4, or delete {{file}}.", file=sys.stderr)
            else:
                watch()
sys.meta_path.insert(0, PaddleFP4Hook())
"""


def path() -> Path:
    return Path(sysconfig.get_path("purelib"), "paddle_fp4_hook.pth")


def state() -> str:
    return "enabled" if path().is_file() else "disabled"


def enable() -> None:
    line = f"import sys; exec({_WATCHER!a}, dict(sys=sys, file={str(path())!a}))"
    # Renamed into place: a process that starts meanwhile must not read half a line.
    try:
        with atomic_path(path()) as temporary:
            temporary.write_text(
                f"# Written by `paddle-fp4 enable`; `paddle-fp4 disable` removes it.\n{line}\n"
            )
    except OSError as error:
        raise ConfigError(
            f"cannot write {path()}: {error.strerror}. Use a virtual environment of your own, "
            "or start the script with `paddle-fp4 run`."
        ) from None


def disable() -> None:
    try:
        path().unlink()
    except OSError as error:
        raise ConfigError(f"cannot remove {path()}: {error.strerror}") from None
