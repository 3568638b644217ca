"""A failed request's log line says why it failed, and has none of its text."""

import logging

import pytest

import support
from infc.errors import RequestError
from infc.runtime.generation.input_processor import InputProcessor
from infc.runtime.generation.request_state import ChoiceState
from scripted import CHAT_TOOLS, user

SECRET = "zebra 4711"
HELLO = {"messages": user(SECRET), "max_tokens": 2}


@pytest.fixture
def logged(server, caplog):
    def post(body):
        caplog.set_level(logging.INFO, "infc.requests")
        response = server.post("/v1/chat/completions", body)
        support.wait_until(lambda: response.headers["x-request-id"] in caplog.text)
        assert "zebra" not in caplog.text and " 4711" not in caplog.text
        return caplog.text

    return post


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"zebra" 4711', "The body is not JSON"),
        (HELLO | {"temperature": -1}, "temperature: greater_than_equal"),
        (HELLO | {"logit_bias": {SECRET: SECRET}}, "logit_bias"),
        (HELLO | {"messages": user(SECRET * 410)}, "tokens, and the context holds 4,096"),
        (HELLO | {"mirostat": 2, "user": SECRET}, "mirostat is not supported."),
        (HELLO | {"continue_final_messagezebr": 1}, "... is not a field of Chat Completions."),
        (HELLO | {"regex": f"({SECRET}"}, "Invalid schema"),
        (HELLO | {"messages": user([{"type": SECRET}])}, "support"),
        (HELLO | {"tools": CHAT_TOOLS, "tool_choice": {"type": "function", "name": SECRET}}, "tool_choice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors(logged, body, cause):
    assert cause in logged(body).partition("cause=")[2]


def test_a_stream_that_fails_in_the_engine(logged, monkeypatch):
    def accept(*arguments):
        raise RequestError(f"The schema or pattern is too complex to follow: {SECRET}")

    monkeypatch.setattr(ChoiceState, "append", accept)
    assert 'cause="The schema or pattern is too complex to follow"' in logged(HELLO | {"stream": True})


def test_a_bug_is_logged_with_its_place_and_without_its_message(logged, monkeypatch):
    monkeypatch.setattr(InputProcessor, "prompt", lambda *arguments: {}[SECRET])
    log = logged(HELLO)
    assert "status=500" in log and "KeyError" in log and "request_state.py" in log
