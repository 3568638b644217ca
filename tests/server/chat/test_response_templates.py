"""A model's `response_template` tells its form. transformers' `parse_response` is the reference."""

import json

import pytest

import scripted
from infc.errors import RequestError
from written_turns import MARKER_KINDS, QUESTION, TOOLS, Model, Turn, model_for

NO_CALLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
ARGUMENTS = '{"city": "Köln \\"a\\"", "days": 3, "hours": [1, {"a": null}]}'
PARSED = {"name": "json", "args": {"allow_non_json": True}}
CALLS = {
    "JSON": (
        {
            "open": ["<do>", "<run>"],
            "close": "</do>",
            "transform": {"type": "function", "function": "{content}"},
        },
        f'<run>{{"name": "get_weather", "arguments": {ARGUMENTS}}}</do><do>{{"name": "get", "arguments": {{}}}}</do>',
    ),
    "a list": (
        {
            "open": "<do>",
            "close": "</do>",
            "repeats": False,
            "transform_each": True,
            "transform": {"type": "function", "function": {"name": "{tool}", "arguments": "{with}"}},
        },
        f'<do>[{{"tool": "get_weather", "with": {ARGUMENTS}}}, {{"tool": "get", "with": {{}}}}]</do>',
    ),
    "quote markers": (
        {
            "open_pattern": r"<do>call:(?P<name>\w+)",
            "close": "</do>",
            "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "</q>"]]},
            "transform": NAMED,
        },
        '<do>call:get_weather{city:<q>a, "b"\n</q>,hours:[1,{a:true}]}</do><do>call:get{}</do>',
    ),
    "tags": (
        {
            "open_pattern": r"<do>\s*<tool=(?P<name>[^>\n]+)>",
            "close": "</do>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<a=(?P<key>\w+)>\s*(?P<value>.*?)\s*</a>",
                "value_parser": PARSED,
            },
            "transform": NAMED,
        },
        "<do>\n<tool=get_weather>\n<a=city>\n Köln\nRhein \n</a>\n<a=hours>[1]</a>\n</tool>\n</do>"
        "\n<do><tool=get></do>",
    ),
    "typed tags": (
        {
            "open_pattern": r'<do name="(?P<name>[^"]+)">',
            "close": "</do>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r'<a name="(?P<key>[^"]+)" text="(?P<text>true|false)">(?P<value>.*?)</a>',
                "value_parser_by": {
                    "group": "text",
                    "parsers": {
                        "true": {"name": "text", "args": {"strip": False}},
                        "false": {"name": "json"},
                    },
                },
            },
            "transform": NAMED,
        },
        '<do name="get_weather"><a name="city" text="true"> 7 </a><a name="days" text="false">7</a></do>',
    ),
    "lines": (
        {"open_pattern": r"<do>(?P<name>\w+)\n", "close": "</do>", "content": "kv-lines", "transform": NAMED},
        "<do>get_weather\ncity: Köln am Rhein\ndays: 3\n</do>",
    ),
    "Python": (
        {
            "open": "<do>",
            "close": "</do>",
            "repeats": False,
            "content": "python-call-list",
            "transform_each": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        },
        """<do>[get_weather(city='it\\'s "a"\\n', exact=True, filter={'a': [None]}), get()]</do>""",
    ),
}


def response_template(calls):
    fields = {
        "thinking": {"open_pattern": r"(?:^\0|<muse>\s*)", "close": "</muse>"},
        "content": {"open": "<say>\n", "close_pattern": r"\n?</say>"},
        "tool_calls": {"repeats": True, "content": "json"} | calls,
    }
    return {"start_anchor": "assistant:", "fields": fields}


def reference(written, template):
    from transformers.utils.chat_parsing import parse_response

    message = parse_response(written, template, prefix="", tools=TOOLS)
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    return Turn(message.get("thinking"), message.get("content", ""), calls)


@pytest.mark.parametrize("name", CALLS)
def test_an_answer_reads_as_in_transformers(name):
    field, calls = CALLS[name]
    template, written = response_template(field), f"<muse>\nHm, é.\n</muse>\n<say>\nWait.\n</say>\n{calls}"
    expected = reference(written, template)
    assert (expected.reasoning, expected.text) == ("Hm, é.", "Wait.") and expected.calls
    markers = ["<muse>", "</muse>", "<say>", "</say>", "<do>", "</do>", "<q>", "</q>"]
    for seed, kind in enumerate(MARKER_KINDS):
        model = model_for(NO_CALLS, kind, markers, [written], response_template=template)
        assert model.read(written + "<end>", seed) == expected

    earlier = [{"id": "a", "name": name, "arguments": own} for name, own in expected.calls]
    prompt = model.prompt([*QUESTION, {"role": "assistant", "tool_calls": earlier}], tools=TOOLS)
    assert (
        reference(prompt.partition("assistant:")[2].partition("<end>")[0], template).calls == expected.calls
    )


def test_it_wins_over_a_chat_template_that_writes_calls_otherwise():
    field, calls = CALLS["JSON"]
    model = Model(scripted.TEMPLATES["hermes"], response_template=response_template(field))
    assert model.read(calls + "<end>").calls == reference(calls, response_template(field)).calls


def test_a_chat_template_that_agrees_with_it_keeps_the_white_space_of_values():
    field = CALLS["tags"][0] | {"open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>"}
    model = Model(scripted.TEMPLATES["xml"], response_template={"fields": {"tool_calls": field}})
    written = "<tool_call>\n<function=get_weather>\n<parameter=city>\n  a\n</parameter>\n</function>\n</tool_call><end>"
    assert model.read(written, reasoning=False).calls == [("get_weather", {"city": "  a"})]


@pytest.mark.parametrize(
    "calls",
    [{"open": "<do>", "content": "text"}, {"open_pattern": "("}, {"open": 5}, {"transform": []}, "x"],
    ids=json.dumps,
)
def test_calls_that_cannot_be_followed_are_refused_and_get_no_other_format(calls):
    source = NO_CALLS.removeprefix("{{ tools | tojson if tools }}")
    model = Model(source, response_template={"fields": {"tool_calls": calls}})
    with pytest.raises(RequestError, match="tools are not supported"):
        model.prompt(tools=TOOLS)
    assert model.prompt() == "user:Well?<end>assistant:"
