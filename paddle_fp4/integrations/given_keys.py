"""Follows a script's FP4 keys from its parser to its Trainers, so that none is ignored in silence."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paddle_fp4.config.errors import ConfigError
from paddle_fp4.config.options import Keys, merge_keys
from paddle_fp4.core.settings import Settings

ATTRIBUTE = "fp4_keys"  # of parsed `TrainingArguments`
_FOLDER_FIELDS = ("output_dir", "logging_dir")
# The arguments of PaddleFormers' commands that read a training config and train nothing.
_NOT_FOR_TRAINING = {"ExportArguments", "ServerArguments"}


class _ParsedArguments(NamedTuple):
    folders: dict[str, str]  # the very string objects in its folder fields
    fields: frozenset[str]
    keys: Keys


class GivenKeys:
    """Remembers which `TrainingArguments` were parsed with which keys.

    Scripts often rebuild their arguments, with `dataclasses.replace`, `asdict` or a second parse. That drops
    the attribute that holds the keys, but passes on the fields' string objects. So a copy is recognized by
    the identity of its folders' strings. Equality would not do: a baseline's config may name the same folder.
    """

    def __init__(self) -> None:
        self.unattached: Keys = {}  # read by a parser that made no TrainingArguments
        self._parsed: list[_ParsedArguments] = []
        self._expected: Keys = {}  # all that some Trainer should apply
        self._any_applied = False

    def keys_of_copy(self, values: Mapping[str, Any]) -> Keys | None:
        """Return the keys of the parsed arguments that these values were copied from, if there are any."""
        for parsed in reversed(self._parsed):
            if any(values.get(name) is folder for name, folder in parsed.folders.items()):
                return parsed.keys
        return None

    def keys_of_dump(self, config: Mapping[str, Any]) -> Keys:
        """Like `keys_of_copy`, and also for arguments that were written to a file and read back."""
        if (keys := self.keys_of_copy(config)) is not None:
            return keys
        for parsed in reversed(self._parsed):
            has_same_folders = all(config.get(name) == folder for name, folder in parsed.folders.items())
            # No hand-written config sets most of the hundreds of fields.
            has_most_fields = len(parsed.fields & config.keys()) > len(parsed.fields) / 2
            if has_same_folders and has_most_fields:
                return parsed.keys
        return {}

    def attach(self, keys: Keys, results: Sequence[Any], has_next_parser: bool = False) -> Sequence[Any]:
        """Put a parser's keys on the `TrainingArguments` among its results, and return the results.

        If there are none, the keys wait for the next that are parsed. `has_next_parser` says that this parser
        passes the words that it does not know on to another.
        """
        if not any(type(result).__name__ in _NOT_FOR_TRAINING for result in results):
            self.expect(keys)
        training_arguments = [result for result in results if hasattr(result, "to_sanitized_dict")]
        if not training_arguments:
            is_read_again = any(keys.items() <= earlier.keys.items() for earlier in self._parsed)
            if has_next_parser or not is_read_again:
                self.unattached = merge_keys(self.unattached, keys)
            return results
        for arguments in training_arguments:
            own = merge_keys(getattr(arguments, ATTRIBUTE, {}), self.unattached, keys)
            vars(arguments)[ATTRIBUTE] = own
            fields = frozenset(field.name for field in dataclasses.fields(arguments))
            self._parsed.append(_ParsedArguments(_make_folder_strings_unique(arguments), fields, own))
        self.unattached = {}
        return results

    def expect(self, keys: Keys) -> None:
        """Note keys that a Trainer should apply."""
        self._expected = merge_keys(self._expected, keys)

    def note_applied(self, keys: Keys) -> None:
        self._any_applied = self._any_applied or changes_training(keys)

    def ignored(self) -> str:
        """Return the keys' names, for a message, if they would change training and no Trainer has any."""
        if self._expected and not self._any_applied and changes_training(self._expected):
            return ", ".join(sorted(self._expected))
        return ""


def changes_training(keys: Keys) -> bool:
    """Whether a Trainer would train differently under these keys and the environment."""
    try:
        settings = Settings.parse(keys)
    except ConfigError:  # The keys of several configs need not go together.
        return True
    return bool(settings.recipe or settings.optimizer or settings.distill)


def _make_folder_strings_unique(arguments: Any) -> dict[str, str]:
    """Replace the folders' strings with equal ones that nothing else holds, and return those."""
    folders = {}
    for name in _FOLDER_FIELDS:
        folder = getattr(arguments, name, None)
        if isinstance(folder, str) and len(folder) > 1:  # Python shares one object for each shorter string.
            folders[name] = vars(arguments)[name] = "".join(list(folder))
    return folders
