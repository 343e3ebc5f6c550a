"""Gives a chat_template.json as the one Jinja template that transformers and vLLM read."""

from __future__ import annotations

import re
from pathlib import Path

from paddle_fp4.config import files
from paddle_fp4.config.errors import ConfigError

JINJA_FILE = "chat_template.jinja"
_JSON_FILE = "chat_template.json"

# PaddleNLP renders a system part, then two parts for each past round, then the last question.
_FRAME = """\
{% set is_training = false %}
{% set turns = messages | rejectattr("role", "equalto", "system") | list %}
{% set length = (turns | length + 1) // 2 %}
{% if messages[0].role == "system" %}
@on_system@
{% endif %}
@system@
{% for round in turns | batch(2) %}
{% set index = loop.index0 %}
{% if round[0].role != "user" or round[1:] and round[1].role != "assistant" %}
{{ raise_exception("The user and the assistant must take turns.") }}
{% elif round[1:] %}
{% set user, bot, is_first, is_last = round[0].content, round[1].content, loop.first, loop.last %}
@conversation@
{% else %}
{% set query, is_first, is_last = round[0].content, index == 1, false %}
@query@
{% endif %}
{% endfor %}
"""


def find_template(folders: list[Path]) -> str | None:
    """The first template that has a file of its own. One in tokenizer_config.json travels with that."""
    for folder in folders:
        path = folder / _JSON_FILE
        parts = files.read_config(path) if path.is_file() else {}
        # transformers once used the same file name, for a whole template.
        if parts and not isinstance(parts.get("chat_template"), str):
            return _joined(path, **{key: parts.get(key) for key in ("system", "conversation", "query")})
        if (folder / JINJA_FILE).is_file():
            return files.read_text(folder / JINJA_FILE)
        if parts:
            return parts["chat_template"]
    return None


def _joined(path: Path, system: object, conversation: object, query: object) -> str:
    rounds = conversation if isinstance(conversation, list) else [conversation]
    if not any((system, conversation, query)) or not all(
        isinstance(part, str | None) for part in (system, *rounds, query)
    ):
        raise ConfigError(f'{path} is no chat template: it needs "system", "conversation" or "query" as text')
    takes_system = re.search(r"\{[{%][^}]*\bsystem\b", f"{system}{rounds}{query}")
    slots = {
        "on_system": "{% set system = messages[0].content %}" if takes_system else _refusal("system message"),
        "system": _part(system or ""),
        "conversation": "\n".join(map(_part, rounds)) if conversation else _refusal("earlier rounds"),
        "query": _part("{{ query }}" if query is None else query),
    }
    return re.sub(r"@(\w+)@", lambda slot: slots[slot[1]], _FRAME)


def _part(template: object) -> str:
    """The block keeps a part's variables to itself, and the empty string its last line's white space."""
    return f'{{% with %}}\n{template}{{{{ "" }}}}{{% endwith %}}'


def _refusal(what: str) -> str:
    return f'{{{{ raise_exception("This chat template takes no {what}.") }}}}'
