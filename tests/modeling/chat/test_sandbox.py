"""Chat templates that are made to take all time or memory."""

import tracemalloc

import pytest

from lmkiln.errors import InputError
from lmkiln.modeling.chat import sandbox
from lmkiln.modeling.chat.rendering import ConversationRefused, Renderer
from support import command, dialogues, write_jsonl, write_recipe
from support.chat_templates import STYLES

LOOP = "{% for a in range(99999) %}"
TIME, SIZE = "takes more than the limit of", "a text or a list of more than the limit of 1,00"


def repeated(start, step):
    return f"{{% set n = namespace(x={start}) %}}{LOOP}{{% set n.x = {step} %}}{{% endfor %}}{{{{ n.x }}}}"


def render(template, messages=({"role": "user", "content": "Hello"},)):
    return Renderer(template, {"bos": "<s>", "eos": "</s>"}, ["</s>"]).render(list(messages), None)


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (LOOP * 3 + "{% endfor %}" * 3, TIME),
        (LOOP + "{% for b in range(99999) if false %}{% endfor %}{% endfor %}", TIME),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", TIME),
        (LOOP + "x" * 100 + "{% endfor %}", SIZE),
        ("{{ 'a' * 10**9 }}", SIZE),
        ("{{ [['a' * 1000] * 900] * 900 }}", SIZE),
        (repeated("'a'", "n.x ~ n.x"), SIZE),
        (repeated("'a'", "n.x + n.x"), SIZE),
        (repeated("'a' * 1000", "[n.x, n.x]"), SIZE),
        *(
            (f"{{{{ {expression} }}}}", SIZE)
            for expression in (
                "'a'.ljust(10**9)",
                "'a' | center(10**9)",
                "'%999999999s' % 'a'",
                "'{:999999999}'.format('a')",
                "('a' * 30000).replace('a', 'a' * 30000)",
                "('a' * 30000) | replace('a', 'a' * 30000)",
                "range(30000) | join('a' * 30000)",
                "('a\n' * 30000) | indent(30000)",
                "[1] | batch(10**9, 0) | list",
                "messages | tojson(indent=10**9)",
                "strftime_now('%999999999Y')",
            )
        ),
        ("{{ 9 ** (9 ** 9) }}", "more than the limit of 1,000 digits"),
        (repeated("9", "n.x * n.x"), "more than the limit of 1,000 digits"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ 1 % (messages | length - 1) }}", "by zero"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nested too deeply"),
        (LOOP * 30 + "{% endfor %}" * 30, "too many statically nested blocks"),
        ("a" * 200_001, "longer than the limit of 200,000 characters"),
    ],
    ids=lambda text: text[:40],
)
def test_a_template_past_a_limit_is_refused_before_it_takes_the_memory(template, said, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05 if said == TIME else 60)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"tokenizer.chat_template: .*{said}") as raised:
            render(template)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
    assert not isinstance(raised.value, ConversationRefused)  # which would only drop one row after another


@pytest.mark.parametrize("style", STYLES)
def test_the_limits_grow_with_the_conversation(style):
    turns = [{"role": role, "content": "word " * 2000} for role in ("user", "assistant")] * 300
    assert render(STYLES[style].template, turns).count("word") == 2000 * 600


def test_the_command_says_the_limit_and_exits_with_2(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", dialogues(50))
    tokenizer = {"kind": "bpe", "vocab_size": 300, "chat_template": LOOP * 3 + "{% endfor %}" * 3}
    write_recipe(tmp_path, [{"name": "a", "files": "a.jsonl"}], task="sft", tokenizer=tokenizer)
    assert f"tokenizer.chat_template: it {TIME} 1 s" in command(tmp_path, "plan", status=2).stderr
