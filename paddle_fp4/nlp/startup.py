"""The start-up hook: a .pth file through which a stock PaddleNLP script takes the FP4 keys."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from paddle_fp4.core import flags
from paddle_fp4.nlp import files, hooks
from paddle_fp4.nlp.errors import ConfigError
from paddle_fp4.nlp.library import LIBRARIES, logger

# Every Python process of the environment runs this, so it imports nothing. It must also survive our removal.
_WATCHER = f"""
class PaddleFP4Hook:
    seen = False
    def find_spec(self, name, path=None, target=None):
        if not self.seen and name in {tuple(f"{library}.trainer" for library in LIBRARIES)}:
            self.seen = True
            try:
                from paddle_fp4.nlp.startup import watch
            except ModuleNotFoundError as error:
                print(f"FP4 is off: {{error}}. Install paddle-fp4, or delete {{file}}.", file=sys.stderr)
            else:
                watch()
sys.meta_path.insert(0, PaddleFP4Hook())
"""
# A process that has loaded one of these applies the keys by itself.
_SELF_SERVING = ("paddle_fp4.cli", "paddle_fp4.nlp.trainer", "paddle_fp4.nlp.arguments")
# Not FLAGS_NPU_MC2: Ascend's stock scripts set it, so by itself it asks for nothing of ours.
_VARIABLES = ("FLAGS_FP4_", "MSAMP_USE_")

_stock_methods: list[tuple[type, str, Any]] = []


def path() -> Path:
    return Path(sysconfig.get_path("purelib"), "paddle_fp4_hook.pth")


def state() -> str:
    return "enabled" if path().is_file() else "disabled"


def enable() -> None:
    line = f"import sys; exec({_WATCHER!a}, dict(sys=sys, file={str(path())!a}))"
    # Renamed into place: a process that starts meanwhile must not read half a line.
    partial = path().with_suffix(f".{os.getpid()}")
    try:
        partial.write_text(f"# Written by `paddle-fp4 enable`; `paddle-fp4 disable` removes it.\n{line}\n")
        partial.replace(path())
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise ConfigError(
            f"cannot write {path()}: {error.strerror}. Use a virtual environment of your own, "
            "or start the script with `paddle-fp4 run`."
        ) from None


def disable() -> None:
    try:
        path().unlink()
    except OSError as error:
        raise ConfigError(f"cannot remove {path()}: {error.strerror}") from None


@functools.cache
def watch() -> None:
    """Leave the library as it is, but look for an FP4 key in each call that could bring one."""

    def watch_parser(module: ModuleType) -> None:
        parser = module.PdArgumentParser
        _guard(parser, "read_json", _file_has_key)
        _guard(parser, "read_yaml", _file_has_key)
        _guard(parser, "common_parse", _arguments_have_key)
        _guard(parser, "parse_dict", lambda args, *_, **__: _has_key(args))

    hooks.patch_libraries(
        {
            "trainer.argparser": watch_parser,
            "trainer.training_args": lambda module: _guard(module.TrainingArguments, "__post_init__"),
            "trainer.trainer": lambda module: _guard(module.Trainer, "__init__"),
        }
    )


def _guard(cls: type, name: str, brings_key: Callable[..., bool] = lambda *_, **__: False) -> None:
    stock = getattr(cls, name, None)
    if stock is None:
        return

    @functools.wraps(stock)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        waiting = _stock_methods and not any(module in sys.modules for module in _SELF_SERVING)
        if not (waiting and (_environment_has_key() or brings_key(*args, **kwargs))):
            return stock(self, *args, **kwargs)
        _take_over()
        return getattr(cls, name)(self, *args, **kwargs)

    _stock_methods.append((cls, name, stock))
    setattr(cls, name, guarded)


def _take_over() -> None:
    """Patch the library as `paddle-fp4 run` does."""
    from paddle_fp4.nlp.trainer import prepare

    while _stock_methods:
        setattr(*_stock_methods.pop())

    def prepare_trainer(trainer: Any) -> None:
        atexit.unregister(_warn_of_no_trainer)
        prepare(trainer)

    atexit.register(_warn_of_no_trainer)
    hooks.install(prepare_trainer)


def _warn_of_no_trainer() -> None:
    if not hasattr(sys, "last_value"):  # A script that failed has already said why.
        logger().warning("FP4 keys were given, but the script built no Trainer, so no layer was converted.")


def _environment_has_key() -> bool:
    return any(text and name.upper().startswith(_VARIABLES) for name, text in os.environ.items())


def _has_key(keys: Iterable[Any]) -> bool:
    try:
        return any(flags.flag_name(str(key)) for key in keys)
    except ValueError:  # Misspelt, which our parser will say.
        return True


def _file_has_key(*args: Any, **kwargs: Any) -> bool:
    try:
        return _has_key(files.read_config(*args, *kwargs.values()))
    except ConfigError:  # The stock parser may still read it, and reports it if not.
        return False


def _arguments_have_key(args: Sequence[str] | None, *_: Any, **__: Any) -> bool:
    words = [str(word) for word in (sys.argv[1:] if args is None else args)]
    if words and files.is_config(words[0]) and _file_has_key(words[0]):
        return True
    return _has_key(word[2:].partition("=")[0] for word in words if word.startswith("--"))
