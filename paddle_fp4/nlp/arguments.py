"""`FP4Arguments`: the flags as a dataclass for `PdArgumentParser`."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from paddle_fp4.config.settings import Settings
from paddle_fp4.core import flags


class _FlagAction(argparse.Action):
    """Answers to a flag's usual spellings, since `PdArgumentParser` takes config keys letter for letter."""

    def __init__(self, option_strings: list[str], dest: str, **options: Any) -> None:
        name = str(flags.flag_name(dest)).removeprefix("FLAGS_")
        spellings = [
            prefix + stem for prefix in ("", "FLAGS_", "flags_") for stem in (dest, name, name.upper())
        ]
        options["nargs"] = "*"
        super().__init__([f"--{word}" for word in dict.fromkeys(spellings)], dest, **options)

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        text = ",".join(values) if values else "true"
        # The parser passes a JSON null on as this word.
        setattr(namespace, self.dest, None if text == "None" else text)


def _check(arguments: Any) -> None:
    Settings.parse(dataclasses.asdict(arguments))


def _field(name: str, flag: flags.Flag) -> tuple[str, Any, Any]:
    metadata = {"help": flag.help, "action": _FlagAction}
    return name.removeprefix("FLAGS_").lower(), str, dataclasses.field(default=None, metadata=metadata)


FP4Arguments = dataclasses.make_dataclass(
    "FP4Arguments",
    [_field(name, flag) for name, flag in flags.FLAGS.items()],
    namespace={
        "__doc__": "A field for each flag, such as `fp4_recipe`. None leaves it to the environment.",
        "__post_init__": _check,
    },
)
FP4Arguments.__module__ = __name__
