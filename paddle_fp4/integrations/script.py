"""Makes a stock script's parser accept the FP4 keys, and its Trainers apply them.

Our keys are taken out of what the library's parser is given, and the rest is left to it. They travel on the
`TrainingArguments` that they were parsed with, so each Trainer has its own.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from paddle_fp4.config import files, keys, options
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.options import Keys, merge_keys
from paddle_fp4.integrations import library_command, patches
from paddle_fp4.integrations.given_keys import ATTRIBUTE, GivenKeys, changes_training
from paddle_fp4.integrations.trainer.library import logger
from paddle_fp4.paddle_api import wrap

Stock = Callable[..., Any]  # a method as the library wrote it

# A process that has imported one of these applies the keys by itself.
_APPLY_KEYS_THEMSELVES = (
    "paddle_fp4.cli",
    "paddle_fp4.integrations.trainer.prepare",
    "paddle_fp4.nlp.arguments",
)
# Not FLAGS_NPU_MC2: Ascend's stock scripts set it, so by itself it does not ask for this package.
_VARIABLE_PREFIXES = ("FLAGS_FP4_", "MSAMP_USE_")


class Hook:
    """Wraps the libraries' parser, `TrainingArguments` and Trainer. It changes nothing until it is active."""

    def __init__(self) -> None:
        self.is_active = False
        self.given = GivenKeys()
        self._saw_trainer = False
        patches.patch_libraries(
            {
                "trainer.argparser": self._patch_parser,
                "trainer.training_args": self._patch_arguments,
                "trainer.trainer": self._patch_trainer,
                "cli.hparams.parser": self._patch_command,
            }
        )

    def activate(self) -> None:
        self.is_active = True
        patches.stop_download_counter()
        patches.supply_cpu_rms_norm()
        patches.patch_libraries({"trainer.training_args": lambda _: patches.enable_fleet_on_cpu()})

    def _activate_on_first_key(self, input_has_key: Callable[[], bool] = lambda: False) -> None:
        if self.is_active or any(module in sys.modules for module in _APPLY_KEYS_THEMSELVES):
            return
        if _environment_has_key() or input_has_key():
            self.activate()
            atexit.register(self._check_at_exit)

    def _patch_parser(self, module: ModuleType) -> None:
        parser = module.PdArgumentParser
        for name in ("read_json", "read_yaml"):
            if hasattr(parser, name):
                wrap(parser, name, self._read_file)
        wrap(parser, "common_parse", self._parse_words)
        wrap(parser, "parse_dict", self._parse_dict)

    def _patch_arguments(self, module: ModuleType) -> None:
        wrap(module.TrainingArguments, "__post_init__", self._init_arguments)

    def _patch_trainer(self, module: ModuleType) -> None:
        wrap(module.Trainer, "__init__", self._init_trainer)
        for name in ("train", "evaluate", "predict"):
            if hasattr(module.Trainer, name):
                wrap(module.Trainer, name, self._run_trainer)

    def _patch_command(self, module: ModuleType) -> None:
        if hasattr(module, "read_args"):
            wrap(module, "read_args", self._read_command)

    def _read_command(self, stock: Stock, args: Any = None) -> Any:
        """With no `args`, the library reads `COMMAND CONFIG key=value ...` into a dict for `_parse_dict`."""
        if args is not None or len(sys.argv) < 3 or not sys.argv[2].endswith(files.CONFIG_SUFFIXES):
            return stock(args)
        path, *words = sys.argv[2:]
        has_key = _has_key(library_command.names_in(words)) or _file_has_key(path)
        self._activate_on_first_key(lambda: has_key)
        return library_command.read(stock, path, words) if has_key and self.is_active else stock()

    def _read_file(self, stock: Stock, parser: Any, *args: Any, **kwargs: Any) -> list[str]:
        """The library turns a config into a command line, which comes to `_parse_words` next."""
        (path,) = (*args, *kwargs.values())
        self._activate_on_first_key(lambda: _file_has_key(path))
        return _file_as_words(path, parser) if self.is_active else stock(parser, path)

    def _parse_words(
        self, stock: Stock, parser: Any, args: Sequence[str] | None, return_remaining_strings: bool
    ) -> Any:
        words = [str(word) for word in (sys.argv[1:] if args is None else args)]
        self._activate_on_first_key(lambda: _words_have_key(words))
        if not self.is_active:
            return self.given.attach({}, stock(parser, args, return_remaining_strings))
        # A script passes on a config that it does not recognize as one: YAML, or a name in capitals.
        if words and files.is_config(words[0]):
            words = _file_as_words(words[0], parser) + words[1:]
        ours, others = keys.split_arguments(words)
        if not return_remaining_strings:
            keys.reject_unknown_keys(others, parser)
        parser.error = keys.raise_config_error
        inherited = self.given.keys_of_dump(_words_as_config(others))
        results = stock(parser, others, return_remaining_strings)
        return self.given.attach(
            merge_keys(inherited, ours), results, has_next_parser=return_remaining_strings
        )

    def _parse_dict(
        self, stock: Stock, parser: Any, args: Mapping[str, Any], *more: Any, **kwargs: Any
    ) -> Any:
        # A dict from `vars(arguments)` holds their keys under this one name.
        config = {name: args[name] for name in args if name != ATTRIBUTE}
        self._activate_on_first_key(lambda: _has_key(config))
        if not self.is_active:
            return self.given.attach({}, stock(parser, args, *more, **kwargs))
        ours, others = keys.split_config(config)
        inherited = merge_keys(self.given.keys_of_dump(others), options.parse_keys(args.get(ATTRIBUTE, {})))
        results = stock(parser, others if isinstance(args, dict) else args, *more, **kwargs)
        return self.given.attach(merge_keys(inherited, ours), results)

    def _init_arguments(self, stock: Stock, arguments: Any) -> None:
        self._activate_on_first_key()  # Fleet starts here, and on the CPU must have been patched by then.
        inherited = self.given.keys_of_copy(vars(arguments))
        if inherited is not None:
            vars(arguments).setdefault(ATTRIBUTE, inherited)
        stock(arguments)

    def _keys_for(self, arguments: Any) -> Keys:
        words = sys.argv[1:]
        if hasattr(arguments, ATTRIBUTE):
            own = options.parse_keys(getattr(arguments, ATTRIBUTE))
        else:
            # Arguments that the script built by hand still get the keys that it was started with.
            started_with = keys.of_command_line(words) if _words_have_key(words) else {}
            own = merge_keys(options.default_keys(), started_with)
        of_command_line, _ = keys.split_arguments(words)
        return merge_keys(of_command_line, self.given.unattached, own)

    def _init_trainer(self, stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._activate_on_first_key()
        was_active = self.is_active
        stock(trainer, *args, **kwargs)
        if not was_active:  # Otherwise the environment is read below.
            options.warn_of_unread_variables({})
        if not was_active or trainer.model is None:
            return
        # Imported late: a run with no FP4 key must not load the layers.
        from paddle_fp4.integrations.trainer.prepare import prepare_with

        self._saw_trainer = True
        prepare_with(self._keys_for(trainer.args), trainer)
        self.given.note_applied(trainer.fp4_keys)
        if ignored := self.given.ignored():
            logger().warning(f"This Trainer's arguments were made without the FP4 keys ({ignored}).")

    def _run_trainer(self, stock: Stock, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(trainer, "fp4_keys"):  # set by `prepare`
            self._saw_trainer = True
            self.given.note_applied(trainer.fp4_keys)
        elif self.is_active and changes_training(self._keys_for(trainer.args)):
            raise ConfigError(
                f"FP4 keys were given, but this {type(trainer).__name__} has not applied them, since it did "
                "not pass its model to Trainer.__init__. Do that, or call paddle_fp4.nlp.prepare(trainer)."
            )
        return stock(trainer, *args, **kwargs)

    def check_keys_were_taken(self) -> None:
        """Raise if no Trainer has applied the script's keys. Call it when the script has ended."""
        if ignored := self.given.ignored():
            cause = "no Trainer got them" if self._saw_trainer else "the script built no Trainer"
            raise ConfigError(
                f"FP4 keys were given ({ignored}), but {cause}. "
                "Give a Trainer the arguments that were parsed with them, or remove them and call "
                "paddle_fp4.convert(model) in the script."
            )

    def _check_at_exit(self) -> None:
        if hasattr(sys, "last_value"):  # The script failed, and has said why.
            return
        try:
            self.check_keys_were_taken()
        except ConfigError as error:
            print(f"paddle-fp4: error: {error}", file=sys.stderr)
            _set_exit_status(2)
        else:
            # Only a warning: variables reach every process that a job starts, and `convert` reads them too.
            if _environment_has_key() and not self._saw_trainer and "paddle_fp4.nn" not in sys.modules:
                logger().warning("FP4 variables are set, but the script built no Trainer.")


@functools.cache
def hook() -> Hook:
    """Patch the libraries, once for the process."""
    return Hook()


def _file_as_words(path: str, parser: Any) -> list[str]:
    """The libraries' own readers fail on a byte-order mark, and take YAML's `off` and `no` for False."""
    ours, others = keys.split_config(files.read_config(path))
    return keys.config_to_arguments(ours | others, parser)


def _words_as_config(words: Sequence[str]) -> dict[str, Any]:
    from_first_key = itertools.dropwhile(lambda word: not word.startswith("--"), words)
    return keys.arguments_to_config([word for word in from_first_key if word != "--"])


def _set_exit_status(status: int) -> None:
    """Make the process end with this status, from an `atexit` handler.

    Python ignores `sys.exit` there, and `os._exit` would lose what the script's open files have not flushed.
    So C's `_exit` is registered to run after Python has shut down.
    """
    libc = ctypes.CDLL(None)
    libc.fflush(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(status), None)


def _environment_has_key() -> bool:
    return any(text and name.upper().startswith(_VARIABLE_PREFIXES) for name, text in os.environ.items())


def _has_key(names: Iterable[Any]) -> bool:
    """A misspelt key counts, so that it is reported."""
    return any(options.is_ours(str(name)) for name in names)


def _file_has_key(path: str) -> bool:
    try:
        # A repeated key must not hide ours: it is reported when the file is read for its values.
        return _has_key(files.read_config(path, may_repeat=lambda key: True))
    except ConfigError:  # The library may still read it, and reports it if not.
        return False


def _words_have_key(words: Sequence[str]) -> bool:
    if words and files.is_config(words[0]) and _file_has_key(words[0]):
        return True
    return _has_key(word.removeprefix("--").partition("=")[0] for word in words if word.startswith("--"))
