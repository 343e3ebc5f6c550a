"""`FP4Arguments`: the options as a dataclass for `PdArgumentParser`."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from paddle_fp4.config.options import OPTIONS
from paddle_fp4.core.settings import Settings


class _AnySpelling(argparse.Action):
    """Accepts an option's usual spellings, since `PdArgumentParser` takes config keys letter for letter."""

    def __init__(self, option_strings: list[str], dest: str, **kwargs: Any) -> None:
        variable = OPTIONS[dest].variable.removeprefix("FLAGS_")
        stems = dict.fromkeys([dest, variable, variable.upper()])
        spellings = [f"--{prefix}{stem}" for prefix in ("", "FLAGS_", "flags_") for stem in stems]
        kwargs["nargs"] = "*"
        super().__init__(spellings, dest, **kwargs)

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        text = ",".join(values) if values else "true"
        # The parser passes a JSON null on as this word.
        setattr(namespace, self.dest, None if text == "None" else text)


_Fields: Any = dataclasses.make_dataclass(
    "_Fields",
    [
        (key, str, dataclasses.field(default=None, metadata={"help": option.help, "action": _AnySpelling}))
        for key, option in OPTIONS.items()
    ],
)
_HELP = "\n        ".join(f"{key}: {option.help}." for key, option in OPTIONS.items())


@dataclasses.dataclass
class FP4Arguments(_Fields):
    __doc__ = f"""The FP4 keys as a dataclass for `prepare`: parsed by `PdArgumentParser`, or built by hand.

    Each field takes what a config would hold. None, the default, leaves the key to the environment.

    Args:
        {_HELP}

    Raises:
        ValueError: If a value is not valid.

    Example:
        >>> from paddle_fp4.nlp import FP4Arguments
        >>> arguments = FP4Arguments(fp4_recipe="nvfp4", fp4_keep_last=1)
    """

    def __post_init__(self) -> None:
        Settings.parse(dataclasses.asdict(self))
