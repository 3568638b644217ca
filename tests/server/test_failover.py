"""A client's stream, when the replicas under it stop."""

import json

import pytest

import scripted
from infc.errors import DeviceError
from infc.runtime.generation.request_state import ChoiceState
from scripted import ANSWER, CALLS, CHAT_TOOLS, REASONED, THOUGHT, WRITTEN_CALLS, user


@pytest.mark.parametrize("cuts", [("Is 1", "我"), ("</think>", '"Köln')])
def test_reasoning_text_and_calls_go_on_where_they_were_cut(chat_artifact, script, monkeypatch, cuts):
    script.say(f"{REASONED}{ANSWER}\n{WRITTEN_CALLS['hermes']}", ragged=True)
    waiting, at = list(cuts), ChoiceState.sampling_at

    def failing(generation, *arguments):
        said = generation.tokens[generation.prompt_length :]
        if waiting and waiting[0].encode() in b"".join(map(generation._codec.token_bytes, said)):
            raise DeviceError(f"The card failed after {waiting.pop(0)}.")
        return at(generation, *arguments)

    monkeypatch.setattr(ChoiceState, "sampling_at", failing)
    fields = {
        "model": "any",
        "messages": user(),
        "tools": CHAT_TOOLS,
        "stream_options": {"include_usage": True},
    }
    with scripted.serving(chat_artifact(), replicas=3) as server:
        responses = []
        for _ in range(2):
            with server.openai.chat.completions.stream(**fields, seed=1) as stream:
                stream.until_done()
                responses.append(stream.current_completion_snapshot)
        assert sum(worker.resumed for worker in server.engine.statistics().workers) == 2
    for response in responses:
        message = response.choices[0].message
        assert (message.reasoning_content, message.content.strip()) == (THOUGHT, ANSWER)
        assert [
            (call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls
        ] == CALLS
    cut, whole = (response.usage for response in responses)
    assert cut.completion_tokens == whole.completion_tokens
    assert cut.completion_tokens_details.reasoning_tokens == whole.completion_tokens_details.reasoning_tokens
    assert cut.prompt_tokens_details.cached_tokens == 0
