"""Translates PaddleNLP's chat_template.json into the one Jinja template that transformers and vLLM read."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paddle_fp4.config.errors import ConfigError

_PARTS = ("system", "conversation", "query")
# The same options as PaddleNLP's.
_ENVIRONMENT = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)

# PaddleNLP renders a system part, then two parts for each past round, then the last question.
_SKELETON = """\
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
# Variables that our template or transformers defines. Under PaddleNLP they are undefined, and must stay so.
_HIDDEN_VARIABLES = re.compile(
    r"messages|turns|round|tools|documents|add_generation_prompt|(bos|eos|unk|pad)_token"
)


def from_parts(parts: Mapping[str, Any], source: object) -> str:
    """A template that renders as PaddleNLP renders these parts. `source` names their file in errors."""
    system, conversation, query = map(parts.get, _PARTS)
    rounds = conversation if isinstance(conversation, list) else [conversation]
    texts = [text for text in (system, *rounds, query) if text is not None]
    if not any(texts) or not all(isinstance(text, str) for text in texts):
        raise ConfigError(
            f'{source} is no chat template: it needs "system", "conversation" or "query" as text'
        )
    try:
        takes_system = any("system" in _variables(text) for text in texts)
    except TemplateSyntaxError as error:
        raise ConfigError(f"{source} has a part that is broken Jinja: {error.message}") from None
    except RecursionError:
        raise ConfigError(f"{source} has a part that is nested too deeply for Jinja") from None
    past_rounds = "\n".join(_part(text or "") for text in rounds)
    slots = {
        "on_system": "{% set system = messages[0].content %}" if takes_system else _refusal("system message"),
        "system": _part(system or ""),
        "conversation": past_rounds if conversation else _refusal("earlier rounds"),
        "query": _part("{{ query }}" if query is None else query),
    }
    return re.sub(r"@(\w+)@", lambda slot: slots[slot[1]], _SKELETON)


def _variables(template: str) -> set[str]:
    return meta.find_undeclared_variables(_ENVIRONMENT.parse(template))


def _part(template: str) -> str:
    """Wrap one part for use in the skeleton. A `with` block keeps its variables from the other parts.

    Its literal text is quoted, so that it can't merge with the tags around it, nor lose white space to them.
    """
    pieces = []
    for _, kind, value in _ENVIRONMENT.lex(template):
        if kind == "data":
            pieces.append(f"{{{{ {json.dumps(value, ensure_ascii=False)} }}}}")
        elif kind.endswith(("_begin", "_end")) and kind.startswith(("block", "variable")):
            pieces.append(value.strip())
        elif not kind.startswith(("comment", "raw")):
            pieces.append(value)
    hidden = ",".join(
        f" {name} = undefined" for name in sorted(filter(_HIDDEN_VARIABLES.fullmatch, _variables(template)))
    )
    return f"{{% with{hidden} %}}{''.join(pieces)}{{% endwith %}}"


def _refusal(what: str) -> str:
    return f'{{{{ raise_exception("This chat template takes no {what}.") }}}}'
