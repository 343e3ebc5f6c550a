"""Follows the FP4 keys that a script was given into the arguments that it makes from the parsed ones."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.core.settings import Settings

_FOLDERS = ("output_dir", "logging_dir")
# PaddleFormers' commands that read a training config and train nothing.
_NOT_FOR_TRAINING = {"ExportArguments", "ServerArguments"}


class _Parsed(NamedTuple):
    folders: dict[str, str]
    fields: frozenset[str]
    keys: dict[str, str]


class GivenKeys:
    """`asdict` and `replace` drop the attribute `fp4_keys`, but hand on the very strings of the fields.

    So parsed arguments get strings of their own for their folders, by which their descendants are known.
    Arguments that are parsed from another dict share none, even if they name the same folder.
    """

    def __init__(self) -> None:
        self._parsed: list[_Parsed] = []
        self._unattached: dict[str, str] = {}  # read by a parser that makes no TrainingArguments
        self._waiting: dict[str, str] = {}  # given, and taken by no Trainer
        self._any_taken = False

    def inherited_by(self, values: Mapping[str, Any]) -> dict[str, str] | None:
        """The keys of the parsed arguments that these values come from, or None if there are none."""
        for parsed in reversed(self._parsed):
            if any(values.get(name) is folder for name, folder in parsed.folders.items()):
                return parsed.keys
        return None

    def dumped_in(self, config: Mapping[str, Any]) -> dict[str, str] | None:
        """The same, also for values that have been through a file. No hand-written config has most fields."""
        if (keys := self.inherited_by(config)) is not None:
            return keys
        for parsed in reversed(self._parsed):
            same_folders = all(config.get(name) == folder for name, folder in parsed.folders.items())
            if same_folders and 2 * len(parsed.fields & config.keys()) > len(parsed.fields):
                return parsed.keys
        return None

    def attach(self, keys: dict[str, str], parsed: Sequence[Any], leaves_rest: bool) -> None:
        """Leave a parser's keys on the TrainingArguments among its results, or else keep them for the next.

        `leaves_rest` is for a parser that hands the words that it does not know on to another.
        """
        if not _NOT_FOR_TRAINING & {type(arguments).__name__ for arguments in parsed}:
            self.expect(keys)
        carriers = [arguments for arguments in parsed if hasattr(arguments, "to_sanitized_dict")]
        if not carriers:
            is_read_again = any(keys.items() <= earlier.keys.items() for earlier in self._parsed)
            if leaves_rest or not is_read_again:
                self._unattached |= keys
            return
        keys, self._unattached = self._unattached | keys, {}
        for arguments in carriers:
            # A plain dict, since the Trainer pickles its arguments, and they must load without this package.
            own = vars(arguments)["fp4_keys"] = getattr(arguments, "fp4_keys", {}) | keys
            fields = frozenset(field.name for field in dataclasses.fields(arguments))
            self._parsed.append(_Parsed(_give_own_folders(arguments), fields, own))

    def unattached(self) -> dict[str, str]:
        return self._unattached

    def expect(self, keys: dict[str, str]) -> None:
        self._waiting |= keys

    def note_taken(self, keys: Mapping[str, object]) -> None:
        self._any_taken = self._any_taken or asks_for_something(keys)

    def untaken(self) -> list[str]:
        """The names of the keys, if they ask something of a Trainer and none has taken them."""
        is_due = self._waiting and not self._any_taken and asks_for_something(self._waiting)
        return sorted(self._waiting) if is_due else []


def asks_for_something(keys: Mapping[str, object]) -> bool:
    """Whether a Trainer would train otherwise under these keys and the environment."""
    try:
        settings = Settings.parse(keys)
    except ConfigError:  # Keys of several configs need not go together.
        return True
    return bool(settings.recipe or settings.optimizer or settings.distill)


def _give_own_folders(arguments: Any) -> dict[str, str]:
    folders = {}
    for name in _FOLDERS:
        folder = getattr(arguments, name, None)
        if isinstance(folder, str) and len(folder) > 1:  # Python has one object for all shorter ones.
            folders[name] = vars(arguments)[name] = folder[:1] + folder[1:]
    return folders
