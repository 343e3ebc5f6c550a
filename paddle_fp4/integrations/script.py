"""Makes a stock script's parser take the FP4 keys, and its Trainers apply them.

The keys travel on the `TrainingArguments` that they were parsed with, so each Trainer has its own.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from paddle_fp4.config import files, keys
from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.settings import texts_of
from paddle_fp4.core import flags
from paddle_fp4.integrations import patches
from paddle_fp4.integrations.trainer.callback import logger

Stock = Callable[..., Any]

# A process that has loaded one of these applies the keys by itself.
_SELF_SERVING = ("paddle_fp4.cli", "paddle_fp4.integrations.trainer.prepare", "paddle_fp4.nlp.arguments")
# Not FLAGS_NPU_MC2: Ascend's stock scripts set it, so by itself it asks for nothing of ours.
_VARIABLES = ("FLAGS_FP4_", "MSAMP_USE_")


class Hook:
    """Until it is awake, the patched methods do what the library's do."""

    def __init__(self) -> None:
        self.awake = self.saw_trainer = False
        patches.patch_libraries(
            {
                "trainer.argparser": self._patch_parser,
                "trainer.training_args": lambda module: patches.wrap(
                    module.TrainingArguments, "__post_init__", self._start_arguments
                ),
                "trainer.trainer": lambda module: patches.wrap(
                    module.Trainer, "__init__", self._start_trainer
                ),
            }
        )

    def wake(self) -> None:
        self.awake = True
        patches.stop_download_counter()
        patches.patch_libraries({"trainer.training_args": lambda _: patches.enable_fleet_on_cpu()})

    def _acts(self, brings_key: Callable[[], bool] = bool) -> bool:
        """The first FP4 key wakes it."""
        waiting = not self.awake and not any(module in sys.modules for module in _SELF_SERVING)
        if waiting and (_environment_has_key() or brings_key()):
            self.wake()
            atexit.register(self._warn_of_no_trainer)
        return self.awake

    def _warn_of_no_trainer(self) -> None:
        if not self.saw_trainer and not hasattr(sys, "last_value"):  # A script that failed has said why.
            logger().warning(
                "FP4 keys were given, but the script built no Trainer, so no layer was converted."
            )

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
            return _carrying({}, stock(parser, args, return_remaining_strings))
        # Scripts pass on a config that they don't know as one: YAML, or a name in capitals.
        if words and files.is_config(words[0]):
            words[:1] = _as_words(words[0], parser)
        ours, others = keys.split_arguments(words)
        if not return_remaining_strings:
            keys.reject_unknown_keys(others, parser)
        parser.error = keys.raise_config_error
        return _carrying(texts_of(ours), stock(parser, others, return_remaining_strings))

    def _parse_dict(
        self, stock: Stock, parser: Any, args: Mapping[str, Any], *more: Any, **named: Any
    ) -> Any:
        if not self._acts(lambda: _has_key(args)):
            return _carrying({}, stock(parser, args, *more, **named))
        ours, others = keys.split_config(args)
        return _carrying(
            texts_of(ours), stock(parser, others if isinstance(args, dict) else args, *more, **named)
        )

    def _start_arguments(self, stock: Stock, arguments: Any) -> None:
        self._acts()  # Fleet starts here, and on the CPU must have been patched by then.
        stock(arguments)

    def _start_trainer(self, stock: Stock, trainer: Any, *args: Any, **named: Any) -> None:
        acts = self._acts()
        stock(trainer, *args, **named)
        if not acts or trainer.model is None:
            return
        from paddle_fp4.integrations.trainer.prepare import prepare_with

        self.saw_trainer = True
        words, parsed = sys.argv[1:], getattr(trainer.args, "fp4_keys", None)
        if parsed is None:
            # Arguments that the script made or copied by itself still get what it was started with.
            parsed = flags.defaults() | (keys.of_command_line(words) if _words_have_key(words) else {})
        prepare_with(keys.split_arguments(words)[0] | (parsed or {}), trainer)


@functools.cache
def hook() -> Hook:
    """Patch the libraries, once for the process."""
    return Hook()


def _as_words(path: str, parser: Any) -> list[str]:
    ours, others = keys.split_config(files.read_config(path))
    return keys.config_to_arguments(ours | others, parser)


def _carrying(texts: dict[str, str], parsed: Sequence[Any]) -> Sequence[Any]:
    # A plain dict, since the Trainer pickles its arguments, and they must load without this package.
    for arguments in parsed:
        if hasattr(arguments, "to_sanitized_dict"):
            vars(arguments)["fp4_keys"] = texts
    return parsed


def _environment_has_key() -> bool:
    return any(text and name.upper().startswith(_VARIABLES) for name, text in os.environ.items())


def _has_key(names: Iterable[Any]) -> bool:
    try:
        return any(flags.flag_name(str(name)) for name in names)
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
