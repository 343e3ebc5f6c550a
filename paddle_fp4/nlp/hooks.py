"""Patches PaddleNLP as a script imports it, so that the script needs no change."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from paddle_fp4.nlp import config, files
from paddle_fp4.nlp.library import LIBRARIES

Patch = Callable[[ModuleType], None]


class _PatchOnImport(importlib.abc.MetaPathFinder):
    """Waits for the script's own imports: it may set variables first, and may use either library."""

    def __init__(self, patches: dict[str, Patch]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        patch = self._patches.pop(name, None)
        if patch is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._patches[name] = patch
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def patch_libraries(patches: Mapping[str, Patch]) -> None:
    """Apply each patch to that submodule of PaddleNLP and of PaddleFormers, now or when it is imported."""
    pending = {}
    for library in LIBRARIES:
        for submodule, patch in patches.items():
            name = f"{library}.{submodule}"
            if name in sys.modules:
                patch(sys.modules[name])
            else:
                pending[name] = patch
    sys.meta_path.insert(0, _PatchOnImport(pending))


def stop_download_counter() -> None:
    """PaddleNLP reports each model that it loads to its makers' server, unless it thinks it has already."""

    def mark_as_reported(module: ModuleType) -> None:
        vars(module)["DOWNLOAD_CHECK"] = True

    patch_libraries({"utils.downloader": mark_as_reported, "taskflow.utils": mark_as_reported})


def install(on_trainer: Callable[[Any], object]) -> None:
    """Make `PdArgumentParser` take this package's flags, and pass each new Trainer to `on_trainer`."""
    stop_download_counter()
    patch_libraries(
        {
            "trainer.argparser": lambda module: _patch_parser(module.PdArgumentParser),
            "trainer.training_args": lambda _: enable_fleet_on_cpu(),
            "trainer.trainer": lambda module: _patch_trainer(module.Trainer, on_trainer),
        }
    )


def enable_fleet_on_cpu() -> None:
    import paddle

    from paddle_fp4.compat.cpu_fleet import enable_cpu_fleet

    if paddle.distributed.get_world_size() > 1 and paddle.get_device() == "cpu":
        enable_cpu_fleet()


def _patch_parser(parser_class: Any) -> None:
    stock_parse, stock_parse_dict = parser_class.common_parse, parser_class.parse_dict

    def read_file(parser: Any, path: str) -> list[str]:
        ours, others = config.split_config(files.read_config(path))
        return config.config_to_arguments(ours | others, parser)

    def common_parse(parser: Any, args: Sequence[str] | None, return_remaining_strings: bool) -> Any:
        arguments = list(sys.argv[1:] if args is None else args)
        # Scripts pass on a config that they don't know as one: YAML, or a name in capitals.
        if arguments and files.is_config(arguments[0]):
            arguments[:1] = read_file(parser, arguments[0])
        ours, others = config.split_arguments(arguments)
        config.export(ours)
        if not return_remaining_strings:
            config.reject_unknown_keys(others, parser)
        parser.error = config.raise_config_error
        return stock_parse(parser, others, return_remaining_strings)

    def parse_dict(parser: Any, args: Mapping[str, Any], *options: Any, **named: Any) -> Any:
        ours, others = config.split_config(args)
        config.export(ours)
        return stock_parse_dict(parser, others if isinstance(args, dict) else args, *options, **named)

    parser_class.read_json = parser_class.read_yaml = read_file
    parser_class.common_parse, parser_class.parse_dict = common_parse, parse_dict


def _patch_trainer(trainer_class: Any, on_trainer: Callable[[Any], object]) -> None:
    stock_init = trainer_class.__init__

    @functools.wraps(stock_init)
    def init(trainer: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(trainer, *args, **kwargs)
        if trainer.model is not None:
            on_trainer(trainer)

    trainer_class.__init__ = init
