"""The Messages API, as Anthropic's SDK sees it."""

import anthropic
import pytest

from scripted import ANSWER, CALLS, CONTEXT, MESSAGES_TOOLS, REASONED, THOUGHT, WRITTEN_CALLS, conforms, user

ANY = {"model": "claude-any", "max_tokens": 500}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 100}}


def both_ways(server, **fields):
    whole = conforms(server.anthropic.messages.create(**ANY | fields))
    with server.anthropic.messages.stream(**ANY | fields) as stream:
        return whole, stream.get_final_message()


def gist(message):
    read = {
        "thinking": lambda b: b.thinking,
        "text": lambda b: b.text,
        "tool_use": lambda b: (b.name, b.input),
    }
    return [read[block.type](block) for block in message.content], message.stop_reason


def test_a_two_turn_tool_conversation_wherever_the_tokens_are_cut(server, script):
    fields, messages = {"tools": MESSAGES_TOOLS, "system": "Be brief.", **THINKING}, user()
    for seed in range(8):
        script.say(f"{REASONED}{ANSWER}\n{WRITTEN_CALLS['hermes']}", ragged=seed > 0)
        for first in both_ways(server, messages=messages, extra_body={"seed": seed}, **fields):
            assert gist(first) == ([THOUGHT, ANSWER, *CALLS], "tool_use") and first.content[0].signature
    results = [
        {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "rain"},
        {
            "type": "tool_result",
            "tool_use_id": first.content[3].id,
            "content": [{"type": "text", "text": "noon"}],
        },
    ]
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    script.say(ANSWER)
    for second in both_ways(server, messages=messages, **fields):
        assert gist(second) == ([ANSWER], "end_turn")
    counted = server.anthropic.messages.count_tokens(model="any", messages=messages, **fields).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens
    said = f"{REASONED}{ANSWER}\n{WRITTEN_CALLS['hermes']}<end>tool:\nrain<end>tool:\nnoon<end>assistant:\n"
    before = server.anthropic.messages.count_tokens(model="any", messages=messages[:1], **fields).input_tokens
    assert counted - before == len(server.engine.processor.codec.encode(said, False))


def test_the_raw_events_come_in_the_documented_order(server, script):
    script.say(REASONED + "Hi")
    events = list(
        map(conforms, server.anthropic.messages.create(messages=user(), stream=True, **THINKING, **ANY))
    )
    kinds = [event.type for event in events]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert [kind for kind, after in zip(kinds, [*kinds[1:], ""], strict=True) if kind != after] == [
        *("message_start", *block, *block, "message_delta", "message_stop")
    ]


def test_each_api_counts_96_cached_tokens_of_100_in_its_own_way(server):
    messages = user("u" * 81)
    for _ in range(2):
        chat = server.openai.chat.completions.create(messages=messages, model="any", max_tokens=1).usage
    assert (chat.prompt_tokens, chat.prompt_tokens_details.cached_tokens) == (100, 96)
    for message in both_ways(server, messages=messages, max_tokens=1):
        assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (4, 96)
    usage = server.openai.responses.create(input=messages, model="any", max_output_tokens=1).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (100, 96)


def test_a_billing_header_that_differs_does_not_spoil_the_cache(server):
    for mark in "abc", "defgh":
        blocks = [f"x-anthropic-billing-header: cc_version=2.1; cch={mark};", "s" * 200]
        system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in blocks]
        usage = server.anthropic.messages.create(
            system=system, messages=user(), **ANY | {"max_tokens": 1}
        ).usage
    assert usage.cache_read_input_tokens == 224 and usage.input_tokens <= 16


def test_stop_reasons_and_a_final_message_that_is_continued(server, script):
    script.say(ANSWER)
    for message in both_ways(server, messages=user(), stop_sequences=["never", "Stop"]):
        assert (*gist(message), message.stop_sequence) == (
            [ANSWER.partition("Stop")[0]],
            "stop_sequence",
            "Stop",
        )
    for message in both_ways(
        server, messages=[*user(), {"role": "assistant", "content": "Well"}], max_tokens=3
    ):
        assert gist(message) == (["Yes"], "max_tokens")
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == 2 + len(
            "user:\nHelloassistant:\nWell"
        )
    script.say(WRITTEN_CALLS["hermes"])
    for message in both_ways(server, messages=user(), tools=MESSAGES_TOOLS, max_tokens=45):
        assert gist(message) == ([("weather", {})], "max_tokens")


def test_tool_choice_and_structured_output(server):
    choice = {"type": "tool", "name": "clock"}
    searching = {"type": "web_search_20250305", "name": "web_search"}
    for message in both_ways(server, messages=user(), tools=[*MESSAGES_TOOLS, searching], tool_choice=choice):
        assert gist(message) == ([("clock", {})], "tool_use")
    output = {"format": {"type": "json_schema", "schema": {"const": "yes"}}}
    for message in both_ways(server, messages=user(), output_config=output):
        assert gist(message) == (['"yes"'], "end_turn")


def test_errors_and_models_have_anthropics_shape(server):
    with pytest.raises(
        anthropic.BadRequestError, match="prompt is too long: 4115 tokens > 4095 maximum"
    ) as refusal:
        server.anthropic.messages.create(messages=user("a" * CONTEXT), **ANY)
    assert (
        refusal.value.body["type"] == "error"
        and refusal.value.body["error"]["type"] == "invalid_request_error"
    )
    assert refusal.value.request_id.startswith("req_")
    assert (
        server.anthropic.messages.count_tokens(model="any", messages=user("a" * CONTEXT)).input_tokens == 4115
    )
    [model] = map(conforms, server.anthropic.models.list())
    assert model.max_input_tokens == CONTEXT and server.anthropic.models.retrieve("any") == model
    conforms(server.openai.models.retrieve("any/name"))
