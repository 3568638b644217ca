"""A bad request gets a 4xx that names the cause, in its API's shape."""

import copy
import gzip
import json
import random

import pytest

from scripted import CHAT_TOOLS, MESSAGES_TOOLS, RESPONSES_TOOLS, user

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
HELLO = {"messages": user(), "max_tokens": 1}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def with_schema(schema):
    return HELLO | {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    }


@pytest.mark.parametrize(
    ("route", "body", "status", "phrase"),
    [
        (CHAT, b"{", 400, "not JSON"),
        (MESSAGES, b'{"temperature": NaN}', 400, "not JSON"),
        (CHAT, with_schema({"const": "a" * 300_000}), 400, "200,000 characters"),
        (CHAT, with_schema({"properties": {str(n): {} for n in range(401)}}), 400, "400 properties"),
        (CHAT, with_schema({"oneOf": [{"type": "string"}, {"maxLength": 1}]}), 400, "Use anyOf"),
        (MESSAGES, {"messages": user([{"type": "text", "text": ""}] * 30_001)}, 400, "30,000 blocks"),
        (
            MESSAGES,
            {"messages": [*user(), {"role": "assistant", "content": "{"}], "regex": "a"},
            400,
            "continued",
        ),
        (CHAT, HELLO | {"tools": CHAT_TOOLS, "tool_choice": "required", "regex": "("}, 400, "pattern"),
        (RESPONSES, b"[]", 400, "object"),
        (CHAT, {}, 400, "messages"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"content": "a"}]}, 400, "role"),
        (CHAT, HELLO | {"temperature": "1"}, 400, "temperature"),
        (CHAT, HELLO | {"max_tokens": -3}, 400, "max_tokens"),
        (CHAT, HELLO | {"n": 65}, 400, "64"),
        (CHAT, HELLO | {"stream": "yes"}, 400, "stream"),
        (CHAT, HELLO | {"logit_bias": {"99999": 1}}, 400, "no token 99999"),
        (CHAT, HELLO | {"tool_choice": "required"}, 400, "no tools"),
        (CHAT, HELLO | {"tools": CHAT_TOOLS, "tool_choice": {"type": "function", "name": "x"}}, 400, "'x'"),
        (CHAT, with_schema({"type": "text"}), 400, "schema"),
        (CHAT, with_schema(nested(70)), 400, "nested over 64"),
        (CHAT, with_schema(nested(400)), 400, "nested too deeply"),
        (CHAT, with_schema({"enum": list(range(30_000))}), 400, "20,000 values"),
        (CHAT, with_schema({"$ref": "https://schemas.invalid/a.json"}), 400, "schema"),
        (CHAT, HELLO | {"response_format": {"type": "json_schema"}}, 400, "needs a schema"),
        (
            CHAT,
            {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])},
            400,
            "image_url content",
        ),
        (CHAT, HELLO | {"modalities": ["audio"]}, 400, "Audio"),
        (CHAT, {"messages": user("word " * 2_000_000)}, 400, "10,000,000 characters"),
        (MESSAGES, {"messages": user([{"type": "image", "source": {}}])}, 400, "image content"),
        (MESSAGES, {"messages": user([{"type": "tool_result"}])}, 400, "tool_use_id"),
        (MESSAGES, HELLO | {"thinking": {"type": "enabled", "budget_tokens": -5}}, 400, "budget"),
        (RESPONSES, {"input": "a", "previous_response_id": "resp_1"}, 400, "previous_response_id"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, 400, "item_reference"),
        (RESPONSES, {"input": user([{"type": "input_image", "image_url": "data:,"}])}, 400, "input_image"),
        ("/v1/embeddings", {"input": "a"}, 404, "Embeddings"),
        ("/v1/responses/resp_1/cancel", {}, 404, "Stored responses"),
        ("/v1/models", {}, 405, "Method"),
        ("/tokenize", {}, 400, "prompt"),
        ("/detokenize", {"tokens": [-1]}, 400, "no token -1"),
        ("/v1/completions", {"prompt": [1] * 2_000_000}, 400, "values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors(server, route, body, status, phrase):
    response = server.post(route, body)
    assert response.status_code == status and phrase in response.json()["error"]["message"]
    assert (response.json().get("type") == "error") == (route == MESSAGES)


def test_a_body_as_tools_really_send_it(server):
    plain = json.dumps(
        HELLO | {"max_tokens": 5, "seed": 1, "stop": [""], "top_p": 0, "user": "x", "tools": None}
    ).encode()
    responses = [
        server.post(CHAT, plain),
        server.post(CHAT, b"\xef\xbb\xbf" + plain + b"\r\n"),
        server.post(CHAT, gzip.compress(plain), headers={"Content-Encoding": "gzip"}),
        server.http.post(CHAT, content=iter([plain[:9], plain[9:]])),
    ]
    assert len({response.json()["choices"][0]["message"]["content"] for response in responses}) == 1
    assert (
        server.post(CHAT, gzip.compress(b" " * (17 << 20)), headers={"Content-Encoding": "gzip"}).status_code
        == 413
    )


CALL = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}
FULL = {
    "/v1/completions": {
        "prompt": ["a"],
        "echo": True,
        "logprobs": 1,
        "n": 1,
        "best_of": 1,
        "stop": ["x"],
        "top_p": 1,
        "seed": 1,
    },
    CHAT: {
        "messages": [
            *user(),
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "b"},
        ],
        "tools": CHAT_TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "response_format": SCHEMA,
        "chat_template_kwargs": {"enable_thinking": True},
        "logit_bias": {"5": 1},
        "priority": 1,
        "top_k": 5,
        "reasoning_budget": 1,
        "stream_options": {"include_usage": True},
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "clock", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "b"}]},
        ],
        "tools": MESSAGES_TOOLS,
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "stop_sequences": ["x"],
    },
    RESPONSES: {
        "input": [*user(), {"type": "function_call", "call_id": "a", "name": "clock", "arguments": "{}"}],
        "tools": RESPONSES_TOOLS,
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "weather"}],
        },
        "text": {"format": SCHEMA},
        "reasoning": {"effort": "low"},
    },
}
ODD = [None, True, -1, 0, 1.5, 10**30, "", "x", "\0", [], [None], [[]], {}, {"type": []}, {"": {}}]


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("form", ["xml", "plain"])
@pytest.mark.parametrize("route", FULL)
def test_no_odd_value_anywhere_in_a_request_gives_a_5xx(server_for, route, form):
    rng, statuses = random.Random(0), set()
    for _ in range(150):
        body = copy.deepcopy(FULL[route])
        holder, key = rng.choice(list(places(body)))
        holder[key] = rng.choice(ODD)
        response = server_for(form).post(route, body | {"max_tokens": 2, "stream": rng.random() < 0.5})
        assert response.status_code in (200, 400) and "server failed" not in response.text, body
        statuses.add(response.status_code)
    assert statuses == {200, 400}
