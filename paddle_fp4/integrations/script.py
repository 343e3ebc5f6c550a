"""Makes a stock script's parser take the FP4 keys, and its Trainers apply them.

The keys travel on the `TrainingArguments` that they were parsed with, so each Trainer has its own.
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
from paddle_fp4.integrations import cpu_norm, patches
from paddle_fp4.integrations.given_keys import GivenKeys, asks_for_something
from paddle_fp4.integrations.trainer.callback import logger

Stock = Callable[..., Any]

# A process that has loaded one of these applies the keys by itself.
_SELF_SERVING = ("paddle_fp4.cli", "paddle_fp4.integrations.trainer.prepare", "paddle_fp4.nlp.arguments")
# Not FLAGS_NPU_MC2: Ascend's stock scripts set it, so by itself it asks for nothing of ours.
_VARIABLES = ("FLAGS_FP4_", "MSAMP_USE_")
_ATTRIBUTE = "fp4_keys"


class Hook:
    """Until it is awake, the patched methods do what the library's do."""

    def __init__(self) -> None:
        self.awake = self.saw_trainer = False
        self.given = GivenKeys()
        patches.patch_libraries(
            {
                "trainer.argparser": self._patch_parser,
                "trainer.training_args": lambda module: patches.wrap(
                    module.TrainingArguments, "__post_init__", self._start_arguments
                ),
                "trainer.trainer": self._patch_trainer,
            }
        )

    def wake(self) -> None:
        self.awake = True
        patches.stop_download_counter()
        cpu_norm.supply_rms_norm()
        patches.patch_libraries({"trainer.training_args": lambda _: patches.enable_fleet_on_cpu()})

    def _acts(self, brings_key: Callable[[], bool] = bool) -> bool:
        """The first FP4 key wakes it."""
        waiting = not self.awake and not any(module in sys.modules for module in _SELF_SERVING)
        if waiting and (_environment_has_key() or brings_key()):
            self.wake()
            atexit.register(self._check_at_exit)
        return self.awake

    def check_keys_were_taken(self) -> None:
        """Call it when the script has ended."""
        if names := self.given.untaken():
            cause = "no Trainer got them" if self.saw_trainer else "the script built no Trainer"
            raise ConfigError(
                f"FP4 keys were given ({_as_typed(names)}), but {cause}. "
                "Give a Trainer the arguments that were parsed with them, or remove them and call "
                "paddle_fp4.convert(model) in the script."
            )

    def _check_at_exit(self) -> None:
        if hasattr(sys, "last_value"):  # A script that failed has said why.
            return
        try:
            self.check_keys_were_taken()
        except ConfigError as error:
            print(f"paddle-fp4: error: {error}", file=sys.stderr)
            _exit_last_with(2)
        else:
            # Variables reach every process that a job starts, and `convert` reads them too.
            if _environment_has_key() and not self.saw_trainer and "paddle_fp4.nn" not in sys.modules:
                logger().warning("FP4 variables are set, but the script built no Trainer.")

    def _patch_trainer(self, module: ModuleType) -> None:
        patches.wrap(module.Trainer, "__init__", self._start_trainer)
        for name in filter(functools.partial(hasattr, module.Trainer), ("train", "evaluate", "predict")):
            patches.wrap(module.Trainer, name, self._use_trainer)

    def _patch_parser(self, module: ModuleType) -> None:
        parser = module.PdArgumentParser
        for name in filter(functools.partial(hasattr, parser), ("read_json", "read_yaml")):
            patches.wrap(parser, name, self._read_file)
        patches.wrap(parser, "common_parse", self._parse_words)
        patches.wrap(parser, "parse_dict", self._parse_dict)

    def _read_file(self, stock: Stock, parser: Any, *args: Any, **named: Any) -> list[str]:
        (path,) = (*args, *named.values())
        return _as_words(path, parser) if self._acts(lambda: _file_has_key(path)) else stock(parser, path)

    def _parse_words(
        self, stock: Stock, parser: Any, args: Sequence[str] | None, return_remaining_strings: bool
    ) -> Any:
        words = [str(word) for word in (sys.argv[1:] if args is None else args)]
        if not self._acts(lambda: _words_have_key(words)):
            return self._carrying({}, stock(parser, args, return_remaining_strings))
        # Scripts pass on a config that they don't know as one: YAML, or a name in capitals.
        if words and files.is_config(words[0]):
            words[:1] = _as_words(words[0], parser)
        ours, others = keys.split_arguments(words)
        if not return_remaining_strings:
            keys.reject_unknown_keys(others, parser)
        parser.error = keys.raise_config_error
        dumped = self.given.dumped_in(_as_config(others)) or {}
        parsed = stock(parser, others, return_remaining_strings)
        return self._carrying(dumped | ours, parsed, return_remaining_strings)

    def _parse_dict(
        self, stock: Stock, parser: Any, args: Mapping[str, Any], *more: Any, **named: Any
    ) -> Any:
        # `vars(arguments)` holds their keys under the attribute's name.
        if not self._acts(lambda: _has_key(name for name in args if name != _ATTRIBUTE)):
            return self._carrying({}, stock(parser, args, *more, **named))
        ours, others = keys.split_config({name: args[name] for name in args if name != _ATTRIBUTE})
        inherited = (self.given.dumped_in(others) or {}) | args.get(_ATTRIBUTE, {})
        parsed = stock(parser, others if isinstance(args, dict) else args, *more, **named)
        return self._carrying(inherited | ours, parsed)

    def _carrying(self, texts: dict[str, str], parsed: Sequence[Any], leaves_rest: bool = False) -> Any:
        self.given.attach(texts, parsed, leaves_rest)
        return parsed

    def _start_arguments(self, stock: Stock, arguments: Any) -> None:
        self._acts()  # Fleet starts here, and on the CPU must have been patched by then.
        if (inherited := self.given.inherited_by(vars(arguments))) is not None:
            vars(arguments).setdefault(_ATTRIBUTE, inherited)
        stock(arguments)

    def _keys_for(self, arguments: Any) -> dict[str, Any]:
        words, parsed = sys.argv[1:], getattr(arguments, _ATTRIBUTE, None)
        if parsed is None:
            # Arguments that the script made by itself still get what it was started with.
            parsed = options.default_keys() | (keys.of_command_line(words) if _words_have_key(words) else {})
        return keys.split_arguments(words)[0] | self.given.unattached() | parsed

    def _start_trainer(self, stock: Stock, trainer: Any, *args: Any, **named: Any) -> None:
        acts = self._acts()
        stock(trainer, *args, **named)
        if not acts or trainer.model is None:
            return
        from paddle_fp4.integrations.trainer.prepare import prepare_with

        self.saw_trainer = True
        prepare_with(self._keys_for(trainer.args), trainer)
        self.given.note_taken(trainer.fp4_keys)
        if names := self.given.untaken():
            logger().warning(f"This Trainer's arguments were made without the FP4 keys ({_as_typed(names)}).")

    def _use_trainer(self, stock: Stock, trainer: Any, *args: Any, **named: Any) -> Any:
        if hasattr(trainer, "fp4_keys"):  # which `prepare` leaves
            self.saw_trainer = True
            self.given.note_taken(trainer.fp4_keys)
        elif self.awake and asks_for_something(self._keys_for(trainer.args)):
            raise ConfigError(
                f"FP4 keys were given, but this {type(trainer).__name__} has not applied them, since it did "
                "not pass its model to Trainer.__init__. Do that, or call paddle_fp4.nlp.prepare(trainer)."
            )
        return stock(trainer, *args, **named)


@functools.cache
def hook() -> Hook:
    """Patch the libraries, once for the process."""
    return Hook()


def _as_words(path: str, parser: Any) -> list[str]:
    ours, others = keys.split_config(files.read_config(path))
    return keys.config_to_arguments(ours | others, parser)


def _as_config(words: Sequence[str]) -> dict[str, Any]:
    rest = itertools.dropwhile(lambda word: not word.startswith("--"), words)
    return keys.arguments_to_config([word for word in rest if word != "--"])


def _as_typed(names: Iterable[str]) -> str:
    return ", ".join(name.removeprefix("FLAGS_").lower() for name in names)


def _exit_last_with(status: int) -> None:
    """An exit handler can't set the status, and `os._exit` would lose what open files have not written."""
    libc = ctypes.CDLL(None)
    libc.fflush(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(status), None)  # runs once Python has shut down


def _environment_has_key() -> bool:
    return any(text and name.upper().startswith(_VARIABLES) for name, text in os.environ.items())


def _has_key(names: Iterable[Any]) -> bool:
    try:
        return any(options.key_of(str(name)) for name in names)
    except ValueError:  # Misspelt, which our parser will say.
        return True


def _file_has_key(path: str) -> bool:
    try:
        return _has_key(files.read_config(path))
    except ConfigError:  # The stock parser may still read it, and reports it if not.
        return False


def _words_have_key(words: Sequence[str]) -> bool:
    if words and files.is_config(words[0]) and _file_has_key(words[0]):
        return True
    return _has_key(word[2:].partition("=")[0] for word in words if word.startswith("--"))
