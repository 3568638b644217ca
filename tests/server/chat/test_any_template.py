"""A turn that transformers renders reads back, with real templates and with made-up ones."""

import json

import pytest

import scripted
import support
from declared_skips import SAMPLE_DATA
from infc.runtime.server.tools.registry import ToolRegistry
from made_up_templates import LAYOUTS, made_up
from written_turns import CONTEXT, MARKER_KINDS, QUESTION, TOOLS, TURNS, VOCABULARY, Case, Turn

SAMPLE = sorted(SAMPLE_DATA.glob("templates/*.jinja"))


def made_up_case(seed):
    template = made_up(seed)
    case = Case(template.source, template.markers)
    assert [turn for _, turn in case.turns] == list(TURNS)
    return case


@pytest.mark.parametrize("seed", [*range(len(LAYOUTS)), 81], ids=[*LAYOUTS, "brackets beyond ASCII"])
def test_a_made_up_templates_turns_read_back(seed):
    made_up_case(seed).check(MARKER_KINDS[(seed + seed // len(LAYOUTS)) % 3], cuts=[seed])


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [*range(len(LAYOUTS)), *map(support.exhaustive, range(len(LAYOUTS), 6 * len(LAYOUTS)))]
)
def test_many_made_up_templates_read_back_with_every_kind_of_marker(seed):
    case = made_up_case(seed)
    for kind in MARKER_KINDS:
        case.check(kind)
        case.check_by_schema(kind)
        case.check_markers_in_values(kind)


every_real_template = pytest.mark.parametrize("path", SAMPLE, ids=lambda path: path.stem)


def real_case(path):
    case = Case.real(path)
    assert case.writes_calls == ("tool_calls" in case.source)
    return case


@pytest.mark.slow
@every_real_template
def test_a_real_templates_turns_read_back_with_every_kind_of_marker(path):
    case = real_case(path)
    for kind in MARKER_KINDS:
        case.check(kind)
        if case.writes_calls:
            case.check_by_schema(kind)
            case.check_markers_in_values(kind)


@pytest.mark.slow
@every_real_template
def test_a_real_templates_turns_read_back(path):
    real_case(path).check("control tokens", cuts=[0])


def test_calls_can_end_where_their_last_tag_begins_as_another_call_would():
    source = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% if m.tool_calls %}<use>"
        "{% for c in m.tool_calls %}<{{ c.function.name }}>{% for key, value in c.function.arguments.items() %}"
        "<{{ key }}>{{ value if value is string else value | tojson }}</{{ key }}>{% endfor %}</{{ c.function.name }}>"
        "{% endfor %}</use>{% endif %}<end>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    Case(source).check("plain text", cuts=[0])


@pytest.fixture(scope="module")
def server(once):
    """Its model has room for any of the tokenizers and prompts, so one artifact serves every template."""

    def build(folder):
        sizes = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "max_position_embeddings": CONTEXT}
        scripted.save_checkpoint(checkpoint := folder.with_suffix(".model"), sizes=sizes)
        support.compile_for_here(checkpoint, "cpu", folder)

    with scripted.serving(once("chat-any-template", build), speculate="ngram") as served:
        yield served


def through_the_sdk(server, monkeypatch, case, kind, turns):
    """Whole, and streamed both a byte at a time and in tokens of random lengths."""
    model, script = case.model(kind), scripted.Script()
    script.install(monkeypatch)
    for name in "codec", "prompt_builder", "grammars":
        monkeypatch.setattr(server.engine.processor, name, getattr(model.setting, name))
    ending = server.engine.processor.model.model_copy(update={"stop_tokens": model.codec.stop_tokens})
    monkeypatch.setattr(server.engine.processor, "model", ending)
    for written, expected in turns:
        switch = {"chat_template_kwargs": {"enable_thinking": case.switch(expected)}}
        fields = {
            "model": "any",
            "messages": QUESTION,
            "tools": TOOLS,
            "extra_body": switch,
            "max_tokens": 999,
        }
        script.say(written)
        choices = server.openai.chat.completions.create(**fields).choices
        for script.ragged in False, True:
            with server.openai.chat.completions.stream(seed=1, **fields) as stream:
                choices += stream.until_done().current_completion_snapshot.choices
        for choice in choices:
            message = choice.message
            calls = [
                (call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()
            ]
            assert Turn(getattr(message, "reasoning", None), message.content or "", calls) == expected
            assert choice.finish_reason == ("tool_calls" if calls else "stop")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15))
def test_a_made_up_templates_turns_reach_the_sdk(server, monkeypatch, seed):
    case = made_up_case(seed)
    through_the_sdk(server, monkeypatch, case, MARKER_KINDS[seed // 6], case.turns[:2])


@pytest.mark.slow
@every_real_template
def test_a_real_templates_turns_reach_the_sdk(server, monkeypatch, path):
    case = real_case(path)
    through_the_sdk(server, monkeypatch, case, "control tokens", case.turns)


@pytest.mark.slow
@every_real_template
def test_a_custom_tools_grammar_lets_its_text_through_in_a_real_templates_format(path):
    grammar = 'start: "BEGIN\\n" line+ "END" "\\n"?\nline: ("+" | " ") /.*/ "\\n"'
    tools, case = ToolRegistry(), Case.real(path)
    tools.declare([{"type": "custom", "name": "get", "format": {"type": "grammar", "definition": grammar}}])
    tools, model = tools.request_fields([], None)["tools"], case.model("added tokens")

    def read(text):
        written, expected = case.render(Turn(calls=[("get", {"input": text})]))
        assert model.read(written, 1, reasoning=case.switch(expected), tools=tools) == expected

    if case.writes_calls:
        read("BEGIN\n+say(\"K\u00f6ln \\ \U0001f600\", '<b>')\t\n </parameter></arg_value>}\nEND\n")
        with pytest.raises(AssertionError, match="the grammar refuses"):
            read("BEGIN\n-a\nEND")
