"""Namespace, custom, deferred and built-in tools: how the model sees them, and how its calls come back."""

import json
import logging
import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import support
from infc.runtime.server.tools.definitions import InputDecoder
from infc.runtime.server.tools.lark_regex import lark_pattern
from scripted import CHAT, MESSAGES, RESPONSES, WEATHER, conforms, user
from sdk_types import samples

GRAMMAR = """
start: "BEGIN" LF change+ "END" LF?  // One or more changes.
change: ("+" | "-") /(.*)/ LF -> line
    | "@" NUMBER ~ 1..2 [" of " WORD] LF
WORD: "a".."z"+
%import common.LF
%import common.NUMBER
"""
PATCH = 'BEGIN\n+say "Köln" \\ 😀\t\n@12 of three\nEND\n'
CUSTOM = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": GRAMMAR},
}
DEEP = "start: " + "(" * 110 + '"a"' + ")" * 110
SEARCH = {"type": "tool_search", "execution": "client"}


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": WEATHER, "strict": False, **fields}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": list(tools)}


def calling(name, **arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def listed(prompt):
    return [tool["function"]["name"] for tool in json.loads(re.search("tools: (.*?)<end>", prompt)[1])]


def respond(server, **fields):
    """The whole response's items, which the stream must also give."""

    def bare(items):
        return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in items]

    fields = {"model": "any", "input": "Hello", "extra_body": {"seed": 1}} | fields
    whole = conforms(server.openai.responses.create(**fields))
    events = list(map(conforms, server.openai.responses.create(stream=True, **fields)))
    added, done = (
        [each.item for each in events if each.type.endswith(end)] for end in ("item.added", "item.done")
    )
    assert bare(done) == bare(whole.output) and [each.id for each in added] == [each.id for each in done]
    return whole.output, events


def test_a_namespaces_functions_are_seen_called_and_read_back(server, script, prompts):
    tools = [
        function("harbour__tide"),
        namespace("harbour", function("tide")),
        namespace("mcp__lake__", function("tide"), function("depth")),
        namespace("functions", function("clock")),
    ]
    names = ["harbour__tide", "harbour__tide_2", "mcp__lake__tide", "mcp__lake__depth", "clock"]
    script.say(said := "\n".join(calling(name, city="Kiel") for name in names))
    calls, _ = respond(server, tools=tools)
    assert listed(prompts[0]) == names and prompts[0].count("All about mcp__lake__.") == 1
    assert [(call.namespace, call.name) for call in calls] == [
        (None, "harbour__tide"),
        ("harbour", "tide"),
        ("mcp__lake__", "tide"),
        ("mcp__lake__", "depth"),
        (None, "clock"),
    ]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls]
    server.openai.responses.create(
        model="any", input=user() + calls + results, tools=tools, max_output_tokens=1
    )
    assert prompts[-1].startswith(prompts[0] + said)


@pytest.mark.parametrize(
    ("choice", "called"),
    [
        ({"type": "function", "name": "tide", "namespace": "lake"}, ("lake", "tide")),
        ({"type": "function", "name": "depth"}, ("sea", "depth")),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "lake"}]},
            ("lake", "tide"),
        ),
        ({"type": "custom", "name": "patch"}, (None, "patch")),
    ],
)
def test_a_choice_may_name_a_tool_of_any_kind(server, choice, called):
    tools = [
        namespace("sea", function("tide"), function("depth")),
        namespace("lake", function("tide")),
        CUSTOM,
    ]
    fields = {
        "tools": tools,
        "tool_choice": choice,
        "reasoning": {"effort": "none"},
        "max_output_tokens": 300,
    }
    call = server.openai.responses.create(model="any", input="Hello", temperature=0, **fields).output[0]
    assert (call.namespace, call.name) == called


@pytest.mark.parametrize("form", ["hermes", "xml"])
def test_a_custom_tool_gets_raw_text_and_its_history_reads_as_it_was_written(
    server_for, script, prompts, form
):
    xml = (
        f"<tool_call>\n<function=patch>\n<parameter=input>\n{PATCH}\n</parameter>\n</function>\n</tool_call>"
    )
    script.say(said := xml if form == "xml" else calling("patch", input=PATCH), ragged=True)
    server, fields = server_for(form), {"tools": [CUSTOM], "reasoning": {"effort": "none"}}
    [call], events = respond(server, **fields)
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", PATCH)
    inputs = [each for each in events if each.type.startswith("response.custom_tool_call_input.")]
    assert "".join(each.delta for each in inputs[:-1]) == inputs[-1].input == PATCH and len(inputs) > 5
    assert json.dumps(GRAMMAR.strip())[1:-1] in prompts[0] and "pattern" not in prompts[0]
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    server.openai.responses.create(model="any", input=[*user(), call, result], max_output_tokens=1, **fields)
    assert f"{said}<end>tool:\nDone.<end>" in prompts[-1]


@pytest.mark.parametrize(
    ("syntax", "definition", "pattern"),
    [("regex", r"[a-c]{3}/\d", r"[a-c]{3}/\d"), ("lark", 'start: ("x." | "\\"") ~ 2 "\\n"', r'(x\.|"){2}\n')],
)
def test_a_custom_tools_grammar_binds_a_model_that_writes_noise(server, syntax, definition, pattern):
    tool = {
        "type": "custom",
        "name": "f",
        "format": {"type": "grammar", "syntax": syntax, "definition": definition},
    }
    fields = {
        "tools": [tool],
        "tool_choice": {"type": "custom", "name": "f"},
        "reasoning": {"effort": "none"},
    }
    for seed in range(3):
        [call] = server.openai.responses.create(
            model="any", input="Hi", extra_body={"seed": seed}, **fields
        ).output
        assert re.fullmatch(pattern, call.input)


@pytest.mark.parametrize(
    "definition", ['start: "(" start ")" | "x"', "start: /(?=a)a/", "start: (", "%what", DEEP]
)
def test_a_grammar_that_cannot_be_enforced_is_still_shown(read, definition, caplog):
    caplog.set_level(logging.INFO, "infc.requests")
    tool = CUSTOM | {"format": CUSTOM["format"] | {"definition": definition}}
    assert json.dumps(definition)[1:-1] in read(RESPONSES, input="Hello", tools=[tool])
    support.wait_until(lambda: "ignored_tools=custom.grammar" in caplog.text)


@pytest.mark.parametrize(
    ("grammar", "letters"),
    [
        (GRAMMAR, ["BEGIN\n", "END", "\n", "+", "-a\n", "@1", ".5", " of ", "b"]),
        (
            'start: A ("," A)* ";"?\nA: "a" "b"i+\n%import common.WS\n%ignore WS',
            ["ab", "B", "a", ",", ";", " "],
        ),
    ],
)
def test_a_grammars_pattern_takes_what_llguidance_takes(server, grammar, letters):
    from llguidance import LLMatcher

    tokenizer, pattern, taken = (
        server.engine.processor.grammars.tokenizer,
        re.compile(lark_pattern(grammar)),
        0,
    )
    options = '%llguidance {"allow_initial_skip": true}\n'
    fresh = LLMatcher(tokenizer, options + grammar, log_level=0)
    for text in map("".join, product(letters, repeat=3)):
        text = letters[0] + text.rstrip(" ")
        tokens = [*tokenizer.greedy_tokenize(text), tokenizer.eos_token]
        is_taken = fresh.validate_tokens(tokens) == len(tokens)
        assert bool(pattern.fullmatch(text)) == is_taken, text
        taken += is_taken
    assert taken > 3


@given(st.text('a"\\/\n\0é😀u', max_size=8), st.booleans(), st.integers(1, 7))
def test_raw_input_is_decoded_wherever_its_json_is_cut(text, escaped, size):
    decoder, arguments = InputDecoder(), json.dumps({"input": text}, ensure_ascii=escaped)
    assert "".join(decoder.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)) == text


def test_a_tools_schema_is_never_dropped(server, read):
    tool = {"name": "tide", "inputSchema": WEATHER}
    assert json.dumps(WEATHER) in read(CHAT, messages=user(), tools=[tool])
    response = server.post(CHAT, {"messages": user(), "tools": [{"name": "tide", "paramters": WEATHER}]})
    assert response.status_code == 400 and "'parameters'" in response.text


def test_chat_completions_has_custom_tools_and_odd_names(server, script, prompts):
    format = {"type": "grammar", "grammar": {"syntax": "lark", "definition": GRAMMAR}}
    tools = [
        {"type": "custom", "custom": {"name": "patch", "format": format}},
        {"type": "function", "function": {"name": 'Get "weather" now', "parameters": WEATHER}},
    ]
    script.say(said := calling("patch", input=PATCH) + "\n" + calling("Get__weather__now"), ragged=True)
    fields = {"model": "any", "messages": user(), "tools": tools}
    message = conforms(server.openai.chat.completions.create(**fields)).choices[0].message
    patch, weather = message.tool_calls
    assert (patch.custom.name, patch.custom.input, weather.function.name) == (
        "patch",
        PATCH,
        'Get "weather" now',
    )
    chunks = server.openai.chat.completions.create(stream=True, **fields)
    pieces = [
        piece.to_dict(warnings=False) for each in chunks for piece in each.choices[0].delta.tool_calls or ()
    ]
    assert pieces[0]["type"] == "custom"
    assert "".join(piece["custom"]["input"] for piece in pieces if piece["index"] == 0) == PATCH
    server.post(CHAT, fields | {"messages": [*user(), message.to_dict()], "max_tokens": 1}).raise_for_status()
    assert prompts[-1].startswith(prompts[0] + said)


def test_tools_that_a_search_finds_can_be_called_and_leave_the_prefix_alone(server, script, prompts):
    tools = [function("clock"), function("hidden", defer_loading=True), SEARCH]
    script.say(said := calling("tool_search", query="tide"))
    [search], _ = respond(server, tools=tools)
    assert (search.type, search.execution, search.arguments) == (
        "tool_search_call",
        "client",
        {"query": "tide"},
    )
    assert listed(prompts[0]) == ["clock", "tool_search"]
    found = [namespace("harbour", function("tide", defer_loading=True))]
    history = [*user(), search, {"type": "tool_search_output", "call_id": search.call_id, "tools": found}]
    script.say(calling("harbour__tide", city="Kiel"))
    [call], _ = respond(server, tools=tools, input=history)
    assert (call.namespace, call.name) == ("harbour", "tide") and prompts[-1].startswith(prompts[0] + said)
    assert json.dumps(WEATHER) in prompts[-1].removeprefix(prompts[0])


def test_deferred_tools_are_listed_where_nothing_could_load_them(read):
    tools = [function("clock"), function("tide", defer_loading=True), {"type": "tool_search"}]
    assert listed(read(RESPONSES, input="Hello", tools=tools)) == ["clock", "tide"]
    tools[-1] = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert listed(read(MESSAGES, messages=user(), tools=tools)) == ["clock", "tide"]


def test_items_add_and_remove_tools_and_leave_the_prefix_alone(server, read):
    def adding(name):
        return {
            "type": "additional_tools",
            "role": "developer",
            "tools": [namespace("functions", function(name))],
        }

    first = read(RESPONSES, input=[adding("clock"), *user()])
    removal = {"type": "configuration_update", "tools": {"remove": [{"type": "function", "name": "clock"}]}}
    history = [adding("clock"), *user(), adding("tide"), removal]
    later = read(RESPONSES, input=history).removeprefix(first.removesuffix("assistant:\n"))
    assert listed(first) == ["clock"] and later.startswith("system:\nThese functions can now be called")
    assert "can no longer be called: clock" in later
    fields = {"tool_choice": "required", "reasoning": {"effort": "none"}, "max_output_tokens": 300}
    for seed in range(3):
        response = server.openai.responses.create(
            model="any", input=history, extra_body={"seed": seed}, **fields
        )
        assert response.output[0].name == "tide"


def test_a_tool_reference_shows_its_tool_and_leaves_the_prefix_alone(server, script, prompts):
    tools = [
        {"name": "find", "input_schema": {"type": "object"}},
        {"name": "tide", "description": "High water.", "input_schema": WEATHER, "defer_loading": True},
    ]
    fields = {"model": "any", "tools": tools, "max_tokens": 200}
    script.say(said := calling("find"))
    first = server.anthropic.messages.create(messages=user(), **fields)
    references = [{"type": "tool_reference", "tool_name": name} for name in ("tide", "gone")]
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": references}
    script.say(calling("tide", city="Kiel"))
    history = [*user(), {"role": "assistant", "content": first.content}, *user([result])]
    [call] = server.anthropic.messages.create(messages=history, **fields).content
    assert (call.name, call.input) == ("tide", {"city": "Kiel"})
    assert "High water." not in prompts[0] and prompts[1].startswith(prompts[0] + said)
    assert f'"High water.", "parameters": {json.dumps(WEATHER)}' in prompts[1] and "tool gone" in prompts[1]


@pytest.mark.parametrize(
    ("kind", "arguments", "field", "value", "output"),
    [
        (
            "shell",
            {"commands": ["ls"]},
            "action",
            {"commands": ["ls"]},
            [{"stdout": "a.txt", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}],
        ),
        (
            "local_shell",
            {"command": ["ls"]},
            "action",
            {"type": "exec", "command": ["ls"], "env": {}},
            "a.txt",
        ),
        (
            "apply_patch",
            {"operation": "create_file", "path": "a.txt", "diff": "+a\n"},
            "operation",
            {"type": "create_file", "path": "a.txt", "diff": "+a\n"},
            "a.txt",
        ),
    ],
)
def test_built_in_tools_of_responses_come_back_as_their_own_items(
    server, script, prompts, kind, arguments, field, value, output
):
    script.say(said := calling(kind, **arguments))
    [call], _ = respond(server, tools=[{"type": kind}])
    assert (call.type, call.to_dict()[field]) == (f"{kind}_call", value)
    result = {"type": f"{kind}_call_output", "id" if kind == "local_shell" else "call_id": call.call_id}
    history = [*user(), call.to_dict(), result | {"output": output}]
    server.post(RESPONSES, {"input": history, "tools": [{"type": kind}], "max_tokens": 1}).raise_for_status()
    assert "a.txt" in prompts[-1].partition(f"{prompts[0]}{said}<end>tool:\n")[2]


@pytest.mark.slow
def test_every_tool_type_of_the_sdks_is_given_to_the_model_or_named_in_a_note(read):
    from anthropic.types.beta import BetaToolUnionParam
    from openai.types.beta.beta_tool_param import BetaToolParam

    given = set()
    for route, body, union in (
        (MESSAGES, {"messages": user()}, BetaToolUnionParam),
        (RESPONSES, {"input": "Hello"}, BetaToolParam),
    ):
        for tool in {
            json.dumps([each["type"], each.get("execution")]): each for each in samples(union)
        }.values():
            prompt = read(route, tools=[tool], **body)
            if f"cannot be used here: {tool['type']}]" not in prompt:
                assert listed(prompt)
                given.add(re.sub(r"_\d+$", "", tool["type"]))
    assert (
        " ".join(sorted(given))
        == "apply_patch bash custom function local_shell memory namespace text_editor wait"
    )
