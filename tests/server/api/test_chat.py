"""Chat Completions, as OpenAI's SDK sees it."""

import json

import jsonschema
import openai
import pytest

import infc
from scripted import (
    ANSWER,
    CALLS,
    CHAT_TOOLS,
    CONTEXT,
    REASONED,
    THOUGHT,
    WRITTEN_CALLS,
    conforms,
    every_form,
    user,
)

ANY = {"model": "any"}


def both_ways(server, **fields):
    """The whole response, and what the SDK's helper makes of the stream."""
    whole = conforms(server.openai.chat.completions.create(**ANY, **fields))
    with server.openai.chat.completions.stream(
        **ANY, stream_options={"include_usage": True}, **fields
    ) as stream:
        for event in stream:
            if event.type == "chunk":
                conforms(event.chunk)
        return whole, stream.current_completion_snapshot


def gist(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason


def test_streamed_equals_whole_with_choices_seeds_and_logprobs(server):
    fields = {
        "messages": user(),
        "n": 3,
        "seed": 5,
        "max_completion_tokens": 30,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole, streamed = both_ways(server, **fields)
    advised = {"temperature": 0.7, "top_k": 40, "top_p": 0.95}
    expected = server.engine.generate(reasoning="auto", **advised, **fields)
    assert len({choice.text for choice in expected.choices}) == 3
    for response in whole, streamed:
        assert [choice.message.content for choice in response.choices] == [
            each.text for each in expected.choices
        ]
        for choice, own in zip(response.choices, expected.choices, strict=True):
            assert [entry.logprob for entry in choice.logprobs.content] == [
                entry.logprob for entry in own.logprobs
            ]
            assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}
        assert response.usage.completion_tokens == expected.usage.completion_tokens
        assert response.usage.prompt_tokens == len("user:\nHelloassistant:\n") + 2
    assert whole.timings["predicted_n"] == whole.usage.completion_tokens


def test_logprobs_spell_the_bytes_of_split_characters(server, script):
    script.say(ANSWER)
    [choice] = server.openai.chat.completions.create(messages=user(), logprobs=True, **ANY).choices
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content) == f"{ANSWER}<end>".encode()


@every_form
def test_two_calls_read_the_same_wherever_the_tokens_are_cut(server_for, script, form):
    server, lead = server_for(form), "" if form == "llama" else ANSWER + "\n"
    thinking = REASONED.removeprefix("<think>\n") if form == "xml" else REASONED
    ids, lengths = [], set()
    for seed in range(12):
        script.say(thinking + lead + WRITTEN_CALLS[form], ragged=seed > 0)
        for response in both_ways(server, messages=user(), tools=CHAT_TOOLS, seed=seed):
            assert gist(response.choices[0]) == (THOUGHT, lead.strip() or None, CALLS, "tool_calls")
            ids += [call.id for call in response.choices[0].message.tool_calls]
            lengths.add(response.usage.completion_tokens)
    assert len(set(ids)) == 12 * 2 * 2 and len(lengths) > 5


@every_form
def test_a_two_turn_tool_conversation(server_for, script, form):
    server, messages = server_for(form), user("Weather and time?")
    fields = {"tools": CHAT_TOOLS, "reasoning_effort": "none"}
    script.say(WRITTEN_CALLS[form])
    first, _ = both_ways(server, messages=messages, **fields)
    message = first.choices[0].message
    assert message.content is None
    messages += [message.to_dict()]
    messages += [
        {"role": "tool", "tool_call_id": call.id, "content": f"<{n}>"}
        for n, call in enumerate(message.tool_calls)
    ]
    script.say(ANSWER)
    for response in both_ways(server, messages=messages, **fields):
        assert gist(response.choices[0]) == (None, ANSWER, [], "stop")
    prompt = server.prompt_of(messages=messages, **fields)
    calls = WRITTEN_CALLS[form].split("; ") if form == "llama" else [WRITTEN_CALLS[form]]
    assert all(call in prompt for call in calls) and prompt.index("<0>") < prompt.index("<1>")


@every_form
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_tool_choice_makes_an_unwilling_model_call(server_for, form, choice):
    small = {
        "type": "object",
        "properties": {"days": {"enum": [1, 2]}, "city": {"type": "string", "enum": ["Rome"]}},
    }
    tools = [
        {"type": "function", "function": {"name": "weather", "parameters": small | {"required": ["days"]}}}
    ]
    fields = {"tools": [*tools, CHAT_TOOLS[1]], "tool_choice": choice, "parallel_tool_calls": False, "n": 8}
    response = server_for(form).openai.chat.completions.create(
        messages=user(), reasoning_effort="none", seed=1, temperature=2, **fields, **ANY
    )
    for each in response.choices:
        _, content, [(name, arguments)], reason = gist(each)
        assert (content, reason) == (None, "tool_calls")
        if name == "weather" or choice != "required":
            assert arguments.pop("days") in (1, 2) and arguments in ({}, {"city": "Rome"})
        else:
            assert (name, arguments) == ("clock", {})


@every_form
def test_tool_choice_none_and_unknown_names_cannot_be_called(server_for, script, form):
    create = server_for(form).openai.chat.completions.create
    fields = {"messages": user(), "reasoning_effort": "none", "max_tokens": 200, "seed": 1, **ANY}
    script.say(WRITTEN_CALLS[form])
    [choice] = create(tools=CHAT_TOOLS, tool_choice="none", **fields).choices
    assert not choice.message.tool_calls and "<tool_call>" not in choice.message.content
    [choice] = create(tools=CHAT_TOOLS[1:], **fields).choices
    assert {call.function.name for call in choice.message.tool_calls or ()} <= {"clock"}


def test_a_template_with_no_tool_format_gets_the_hermes_one_with_a_notice(chat_artifact, caplog):
    with infc.Engine(chat_artifact("plain")) as engine:
        engine.generate(messages=user(), tools=CHAT_TOOLS, max_tokens=1)
    assert "Hermes form" in caplog.text


@pytest.mark.parametrize("form", ["hermes", "xml"])
def test_reasoning_comes_apart_and_has_a_switch_and_a_budget(server_for, script, form):
    server = server_for(form)
    script.say((REASONED if form == "hermes" else REASONED.removeprefix("<think>\n")) + ANSWER)
    for response in both_ways(server, messages=user(), stop=["Stop"]):
        assert gist(response.choices[0]) == (THOUGHT, ANSWER.partition("Stop")[0], [], "stop")
        assert response.usage.completion_tokens_details.reasoning_tokens >= len(THOUGHT)
    for response in both_ways(server, messages=user(), extra_body={"reasoning_budget": 8}):
        reasoning, content, _, _ = gist(response.choices[0])
        assert reasoning == THOUGHT[: 8 - (form == "hermes")].strip() and content.endswith(ANSWER)
    for off in {"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}:
        assert gist(both_ways(server, messages=user(), extra_body=off)[0].choices[0])[0] is None


def test_an_answer_cut_by_its_limit_says_so_even_inside_a_call(server, script):
    script.say(WRITTEN_CALLS["hermes"])
    for response in both_ways(server, messages=user(), tools=CHAT_TOOLS, max_tokens=45):
        [choice] = response.choices
        assert (
            choice.finish_reason == "length"
            and choice.message.tool_calls[0].function.arguments == '{"city": "'
        )


def test_the_context_is_never_cut(server):
    create, frame = server.openai.chat.completions.create, len("user:\nassistant:\n") + 2
    with pytest.raises(openai.BadRequestError, match="4,096 tokens, and the context holds 4,096") as refusal:
        create(messages=user("a" * (CONTEXT - frame)), **ANY)
    assert refusal.value.code == "context_length_exceeded"
    response = create(
        messages=user("a" * (CONTEXT - frame - 3)), max_tokens=10**6, extra_body={"ignore_eos": True}, **ANY
    )
    assert (response.choices[0].finish_reason, response.usage.total_tokens) == ("length", CONTEXT)


def test_the_sdk_parses_structured_output(server, script):
    from pydantic import BaseModel

    class Weather(BaseModel):
        city: str
        days: int

    script.say(REASONED + '{"city": "Köln", "days": 3}')
    [choice] = server.openai.chat.completions.parse(messages=user(), response_format=Weather, **ANY).choices
    assert (choice.message.parsed, choice.message.reasoning) == (Weather(city="Köln", days=3), THOUGHT)


def only_call(server, script, written, schema, **more):
    script.say(written)
    tools = [
        {
            "type": "function",
            "function": {"name": "f", "parameters": schema, "strict": more.pop("strict", False)},
        }
    ]
    fields = {
        "messages": user(),
        "tools": tools,
        "parallel_tool_calls": False,
        "seed": 1,
        "max_tokens": 300,
        **more,
    }
    reasoning, _, [(_, arguments)], _ = gist(
        server.openai.chat.completions.create(**fields, **ANY).choices[0]
    )
    return reasoning, arguments


def in_xml(**values):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize("thought", ["", "Hm, a <tool_call> is due."])
def test_a_call_may_end_the_reasoning_and_hold_markers_as_text(server_for, script, thought):
    text = "a<think>b</tool_call>"
    written = f"{thought}\n{in_xml(a=text)}".lstrip()
    assert only_call(server_for("xml"), script, written, {}) == (thought or None, {"a": text})


def test_a_strict_tools_bare_values_keep_to_its_schema(server_for, script):
    properties = {
        "code": {"type": "string", "pattern": "^[0-9]+$", "maxLength": 3},
        "kind": {"type": ["string", "null"], "enum": ["a", None]},
        "fixed": {"const": "z"},
        "size": {"type": "integer", "minimum": 1, "maximum": 3},
        "other": {"$ref": "#/properties/size"},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    fields = {"strict": True, "reasoning_effort": "none"}
    good = {"code": "007", "kind": None, "fixed": "z", "size": 2, "other": 3}
    assert (
        only_call(server_for("xml"), script, in_xml(**good | {"kind": "null"}), schema, **fields)[1] == good
    )
    bad = in_xml(code="hello", kind="zzz", fixed="no", size=9, other=9)
    jsonschema.validate(only_call(server_for("xml"), script, bad, schema, **fields)[1], schema)
    with pytest.raises(openai.BadRequestError, match="leave out strict"):
        only_call(
            server_for("xml"),
            script,
            bad,
            {"properties": {"a": {"type": "string", "format": "iri"}}},
            **fields,
        )


def test_a_forced_call_is_made_even_if_its_schema_cannot_be_enforced(server, script):
    schema = {"type": "object", "properties": {"a": {"type": "string", "pattern": "^(?!x)"}}}
    written = '<tool_call>\n{"name": "f", "arguments": {"a": "b"}}\n</tool_call>'
    assert only_call(server, script, written, schema, tool_choice="required")[1] == {"a": "b"}


def test_a_model_may_escape_letters_in_its_json(server, script):
    written = json.dumps({"name": "f", "arguments": {"a": "Köln 😀"}})
    assert only_call(server, script, f"<tool_call>\n{written}\n</tool_call>", {})[1] == {"a": "Köln 😀"}


def test_reasoning_that_a_final_message_began_is_read_as_reasoning(server, script):
    script.say(" so.\n</think>\n\nYes")
    messages = [*user(), {"role": "assistant", "content": "<think>\nHm,"}]
    for response in both_ways(server, messages=messages, extra_body={"continue_final_message": True}):
        assert gist(response.choices[0])[:2] == (" so.", "Yes")


def test_white_space_is_not_held_back_where_no_marker_can_follow(server, script):
    script.say("a \nb")
    whole = server.openai.chat.completions.create(model="any", messages=user(), stop="\n")
    assert (whole.choices[0].message.content, whole.usage.completion_tokens) == ("a ", 3)
