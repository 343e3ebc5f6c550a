"""A template that the export writes renders as PaddleNLP renders its parts."""

import json
import random

import pytest
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from harness import launcher
from paddle_fp4.exporting import chat_template, export
from tests.exporting.folders import make_model

TEXT = [
    "{",
    "}",
    "}}",
    "%}",
    "#}",
    "{#",
    "{%",
    "%",
    "#",
    '"',
    "'",
    "\\",
    "\\n",
    "\n",
    "\r\n",
    "\r",
    "  ",
    "\t",
    "a",
]
TEXT += ["问", "😀", "\u2028", "\x7f", "@query@", "-", "system"]
TAGS = ["{{ @ }}", "{{- @ -}}", "{{ index }}", "{{ bos_token }}", "{{ messages }}", "{{ '%}' }}", "{# x #}"]
TAGS += ["{% raw %}{{ a }}\n{% endraw %}", "{% raw -%} {# {%- endraw %}", "{{ {'a': {'b': 1}}.a.b }}"]
TAGS += ["{% if is_first %}\n  1\n  {% endif %}", "{%- if index -%} 2 {%+ endif +%}", "{% set index = 9 %}"]


def render(template, *contents):
    """As transformers does."""
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return environment.from_string(template).render(messages=messages, bos_token="<s>")


def compare_random_templates():
    from paddlenlp.transformers.tokenizer_utils import ChatTemplate

    rng, compared = random.Random(0), 0

    def part(variable):
        pieces = (rng.choice(rng.choice([TEXT, TEXT, TAGS])) for _ in range(rng.randrange(1, 7)))
        return "".join(pieces).replace(" @ ", f" {variable} ")

    for _ in range(400):
        parts = {
            "system": part("is_first"),
            "conversation": [part("user"), part("bot")],
            "query": part("query"),
        }
        texts = [part("'{{ 1 }}'") for _ in range(5)]
        try:
            wanted = ChatTemplate(**parts)([texts[:2], texts[2:4], texts[4:]], {})
        except TemplateError:
            with pytest.raises(ValueError, match="the file has a part that is broken Jinja"):
                chat_template.from_parts(parts, "the file")
        else:
            assert render(chat_template.from_parts(parts, "the file"), *texts) == wanted, parts
            compared += 1
    return compared


def test_random_parts_render_as_in_paddlenlp():
    assert launcher.call(compare_random_templates, nproc=1, preload=launcher.PADDLENLP)[0] > 150


def test_a_question_may_end_in_a_brace(source, out):
    make_model(source)
    (source / "chat_template.json").write_text(json.dumps({"query": "Q: {{query}}\nJSON: {"}))
    export(source, out, "fp8")
    assert render((out / "chat_template.jinja").read_text(), "Why?") == "Q: Why?\nJSON: {"


def test_a_template_loses_its_byte_order_mark(source, out):
    make_model(source)
    (source / "chat_template.jinja").write_text("新\n", "utf-8-sig")
    export(source, out, "fp8")
    assert (out / "chat_template.jinja").read_text("utf-8") == "新\n"


def test_a_template_in_the_tokenizers_config_is_not_hidden_by_named_ones(source, out):
    make_model(source)
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/rag.jinja").write_text("rag")
    (source / "tokenizer.model").write_text("pieces")
    (source / "tokenizer_config.json").write_text('{"chat_template": "plain"}')
    export(source, out, "fp8")
    assert (out / "chat_template.jinja").read_text() == "plain"
