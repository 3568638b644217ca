from itertools import count
from types import SimpleNamespace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from infc.errors import InfcError, RequestError
from infc.tokenizer import chat_template
from infc.tokenizer.chat_template import ChatTemplate

MESSAGES = [{"role": "user", "content": "{{ 7 * 7 }} é <b>"}, {"role": "assistant", "content": "ok"}]


def test_a_template_renders_as_in_transformers():
    source = """{{ bos_token }}{{ strftime_now("%Y") }}
    {% for message in messages %}
        {% if loop.index > 5 %}{% break %}{% endif %}
        {% generation %}{{ message | tojson }}{% endgeneration %}{{ "-" * 3 }}
    {% endfor %}
    {% if tools is not none %}tools{% endif %}{% if add_generation_prompt %}>{% endif %}"""
    [expected], _ = render_jinja_template(
        [MESSAGES], chat_template=source, add_generation_prompt=True, bos_token="<s>"
    )
    assert ChatTemplate(source, {"bos_token": "<s>"}).render(MESSAGES) == expected


def test_a_broken_template_names_its_line():
    with pytest.raises(InfcError, match="broken at line 2"):
        ChatTemplate("fine\n{% for %}", {})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__ }}", "not allowed"),
        ("{{ messages.append(1) }}", "not allowed"),
        (
            "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
            "ran for more than",
        ),
        ("{{ ([range(99999)] * 99999) | map('join') | map('length') | sum }}", "ran for more than"),
        (
            "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
            "ran for more than",
        ),
        ("{{ [1] | slice(99999999999) | max }}", "ran for more than"),
        ("{{ lipsum(99999999999) }}", "undefined"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{{ 'a' * 10000000000 }}", "too large"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
)
def test_a_template_that_misbehaves_is_an_error(monkeypatch, source, message):
    monkeypatch.setattr(chat_template, "SECONDS_ALLOWED", 0.2)
    with pytest.raises(RequestError, match=message):
        ChatTemplate(source, {}).render(MESSAGES)


def test_time_spent_waiting_for_a_processor_does_not_count(monkeypatch):
    monkeypatch.setattr(
        chat_template, "time", SimpleNamespace(monotonic=count(step=1000).__next__, thread_time=lambda: 0)
    )
    assert (
        ChatTemplate("{% for n in range(3) %}{{ n }}/{{ loop.length }}{% endfor %}", {}).render(MESSAGES)
        == "0/31/32/3"
    )


def test_a_failing_request_is_tried_once_more_with_tool_variables_under_the_same_deadline():
    template, deadlines = ChatTemplate("{{ note() }}{{ missing.name }}", {}), []
    with pytest.raises(RequestError, match="'missing' is undefined"):
        template.render(MESSAGES, variables={"note": lambda: deadlines.append(chat_template._DEADLINE.get())})
    first, second = deadlines
    assert first is second


def test_a_template_that_always_lists_tools_takes_a_request_with_none():
    assert ChatTemplate("{% for tool in tools %}?{% endfor %}!", {}).render(MESSAGES) == "!"
