"""The Responses API, as OpenAI's SDK sees it."""

import json
import logging

from pydantic import BaseModel

import support
from scripted import ANSWER, CALLS, REASONED, RESPONSES_TOOLS, THOUGHT, WRITTEN_CALLS, conforms, user

TOOLS = [tool | {"strict": False} for tool in RESPONSES_TOOLS]


def both_ways(server, **fields):
    whole = conforms(server.openai.responses.create(model="any", **fields))
    with server.openai.responses.stream(model="any", **fields) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for index, said in enumerate(gist(streamed)):
        pieces = (
            each.delta for each in events if each.type.endswith(".delta") and each.output_index == index
        )
        assert "".join(pieces) == (said if isinstance(said, str) else streamed.output[index].arguments)
    return whole, streamed


def gist(response):
    return [
        (item.name, json.loads(item.arguments)) if item.type == "function_call" else item.content[0].text
        for item in response.output
    ]


def test_a_two_turn_tool_conversation_wherever_the_tokens_are_cut(server, script):
    fields, items = {"tools": TOOLS, "instructions": "Be brief."}, user()
    for seed in range(8):
        script.say(f"{REASONED}{ANSWER}\n{WRITTEN_CALLS['hermes']}", ragged=seed > 0)
        for first in both_ways(server, input=items, extra_body={"seed": seed}, **fields):
            assert (gist(first), first.status, first.output_text) == (
                [THOUGHT, ANSWER, *CALLS],
                "completed",
                ANSWER,
            )
    items += first.output
    items += [
        {"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in first.output[2:]
    ]
    script.say(ANSWER)
    for second in both_ways(server, input=items, **fields):
        assert gist(second) == [ANSWER]
    said = f"{REASONED}{ANSWER}\n{WRITTEN_CALLS['hermes']}<end>tool:\nok<end>tool:\nok<end>assistant:\n"
    assert second.usage.input_tokens - first.usage.input_tokens == len(
        server.engine.processor.codec.encode(said, False)
    )


def test_every_event_has_its_documented_shape(server, script):
    script.say(f"{REASONED}Hi\n{WRITTEN_CALLS['hermes']}")
    fields = {
        "input": "Hello",
        "tools": TOOLS,
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 1,
    }
    events = list(map(conforms, server.openai.responses.create(model="any", stream=True, **fields)))
    assert len({event.type for event in events}) == 13
    assert events[-1].response.output[1].content[0].logprobs[-1].token == "i"


def test_other_kinds_of_tool_are_logged_and_functions_still_work(server, script, caplog):
    script.say(WRITTEN_CALLS["hermes"])
    tools = [{"type": "web_search"}, *TOOLS, {"type": "image_generation"}]
    with caplog.at_level(logging.INFO, "infc.requests"):
        assert gist(server.openai.responses.create(model="any", input="Hello", tools=tools)) == CALLS
        support.wait_until(lambda: "ignored_tools=image_generation,web_search" in caplog.text)


def test_an_answer_cut_by_its_limit_says_so(server, script):
    script.say(ANSWER)
    fields = {"model": "any", "input": "Hello", "max_output_tokens": 3}
    *_, last = map(conforms, server.openai.responses.create(stream=True, **fields))
    for response in last.response, server.openai.responses.create(**fields):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.output_text, response.output[0].status) == ("Yes", "incomplete")
    assert last.type == "response.incomplete"


def test_the_sdk_parses_structured_output(server):
    class Verdict(BaseModel):
        good: bool

    response = server.openai.responses.parse(
        model="any", input="Hi", text_format=Verdict, reasoning={"effort": "none"}
    )
    assert isinstance(response.output_parsed, Verdict)
