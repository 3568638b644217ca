"""The table of fields, held against the SDKs' types, the docs and the server."""

import importlib
import typing
from collections.abc import Iterable

import pytest
from typing_extensions import is_typeddict

import field_docs
from infc.runtime.server.api.chat import ChatHandler
from infc.runtime.server.api.completions import CompletionsHandler
from infc.runtime.server.api.messages import MessagesHandler
from infc.runtime.server.api.request_builder import RequestBuilder
from infc.runtime.server.api.responses import ResponsesHandler
from infc.runtime.server.fields.parser import Api, Honoured, Ignored
from infc.runtime.server.fields.table import FIELDS, TABLE
from scripted import CHAT_TOOLS, MESSAGES_TOOLS, RESPONSES_TOOLS, user

TURNS = [*user("a"), {"role": "assistant", "content": "b"}, *user("c")]
ROUTES = {
    Api.CHAT: ("/v1/chat/completions", ChatHandler, {"messages": TURNS}),
    Api.COMPLETIONS: ("/v1/completions", CompletionsHandler, {"prompt": "a"}),
    Api.RESPONSES: ("/v1/responses", ResponsesHandler, {"input": TURNS}),
    Api.MESSAGES: ("/v1/messages", MessagesHandler, {"messages": TURNS}),
}
every_api = pytest.mark.parametrize("api", ROUTES, ids=str)
SDK_TYPES = [
    (Api.CHAT, "openai.types.chat.completion_create_params.CompletionCreateParamsStreaming"),
    (Api.COMPLETIONS, "openai.types.completion_create_params.CompletionCreateParamsStreaming"),
    (Api.RESPONSES, "openai.types.responses.response_create_params.ResponseCreateParamsStreaming"),
    (Api.RESPONSES, "openai.types.beta.response_create_params.ResponseCreateParamsStreaming"),
    (Api.MESSAGES, "anthropic.types.message_create_params.MessageCreateParamsStreaming"),
    (Api.MESSAGES, "anthropic.types.beta.message_create_params.MessageCreateParamsStreaming"),
    (Api.MESSAGES, "anthropic.types.message_count_tokens_params.MessageCountTokensParams"),
    (Api.MESSAGES, "anthropic.types.beta.message_count_tokens_params.MessageCountTokensParams"),
]


def objects_in(kind):
    if is_typeddict(kind):
        return [kind]
    is_list = typing.get_origin(kind) in (list, Iterable)
    return [] if is_list else [each for inner in typing.get_args(kind) for each in objects_in(inner)]


def sdk_fields(kind, prefix=""):
    """An object is opened where the table has rows for its fields."""
    for name, inner in typing.get_type_hints(kind).items():
        is_opened = any(each.startswith(f"{prefix}{name}.") for row in TABLE for each in row.names)
        if is_opened and (objects := objects_in(inner)):
            for each in objects:
                yield from sdk_fields(each, f"{prefix}{name}.")
        else:
            yield prefix + name


@pytest.mark.parametrize(("api", "path"), SDK_TYPES, ids=str)
def test_every_field_of_an_sdk_has_a_row_for_its_api(api, path):
    module, _, name = path.rpartition(".")
    names = set(sdk_fields(getattr(importlib.import_module(module), name)))
    assert len(names) > 12
    assert not {name for name in names if not ((row := FIELDS[api].row(name)) and api in row.apis)}


def test_the_docs_have_the_table():
    page = field_docs.PAGE.read_text()
    assert page[page.index(field_docs.START) :] == field_docs.tables()


ODD = [True, -1, 0, 1.5, 10**30, "x", [None], [[1, {}]], [-1], {"type": []}]
SCHEMA = {"type": "array"}
KEEPS, CLEARS = ({"preserve_thinking": keeps, "clear_thinking": not keeps} for keeps in (True, False))
EXAMPLES = {
    "suffix": ("b", "suffix", "b"),
    "add_special_tokens": (False, "add_special_tokens", False),
    "add_generation_prompt": (False, "add_generation_prompt", False),
    "chat_template_kwargs": ({"a": 1}, "chat_template_kwargs", {"a": 1}),
    "truncate_prompt_tokens": (5, "truncate_prompt_tokens", 5),
    "truncation_side": ("right", "truncation_side", "right"),
    "truncation": ("auto", "truncation", "auto"),
    "parallel_tool_calls": (False, "parallel_tool_calls", False),
    "max_tokens": (7, "max_tokens", 7),
    "prompt_cache_options.prewarm": (True, "max_tokens", 0),
    "generate": (False, "max_tokens", 0),
    "min_tokens": (3, "min_tokens", 3),
    "stop": ("x", "stop", ["x"]),
    "stop_token_ids": ([5], "stop_token_ids", [5]),
    "include_stop_str_in_output": (True, "include_stop_str_in_output", True),
    "ignore_eos": (True, "ignore_eos", True),
    "n": (2, "n", 2),
    "temperature": (0.25, "temperature", 0.25),
    "do_sample": (False, "temperature", 0),
    "top_k": (3, "top_k", 3),
    "top_p": (0.5, "top_p", 0.5),
    "min_p": (0.5, "min_p", 0.5),
    "seed": (3, "seed", 3),
    "repetition_penalty": (1.5, "repetition_penalty", 1.5),
    "presence_penalty": (1.5, "presence_penalty", 1.5),
    "frequency_penalty": (1.5, "frequency_penalty", 1.5),
    "repeat_last_n": (64, "repeat_last_n", 64),
    "logit_bias": ([[5, 1.5], [6, False]], "logit_bias", {5: 1.5, 6: -100}),
    "allowed_token_ids": ([5], "allowed_token_ids", [5]),
    "bad_words": (["x"], "bad_words", ["x"]),
    "response_format": ({"type": "json_schema", "schema": SCHEMA}, "json_schema", SCHEMA),
    "json_schema": ('{"type": "array"}', "json_schema", SCHEMA),
    "format": (SCHEMA, "json_schema", SCHEMA),
    "structured_outputs.json_object": (True, "json_schema", {"type": "object"}),
    "regex": ("a+", "regex", "a+"),
    "choice": (["a"], "choice", ["a"]),
    "grammar": ('root ::= "a"', "grammar", 'root ::= "a"'),
    "whitespace_pattern": (" ", "whitespace_pattern", " "),
    "structured_outputs.disable_any_whitespace": (True, "whitespace_pattern", ""),
    "enable_thinking": (True, "reasoning", True),
    "thinking.type": ("adaptive", "reasoning", True),
    "reasoning_effort": ("high", "reasoning", True),
    "reasoning_budget": (9, "reasoning_budget", 9),
    "thinking.budget_tokens": (9, "reasoning_budget", 9),
    "include_reasoning": (False, "include_reasoning", False),
    "reasoning.exclude": (True, "include_reasoning", False),
    "reasoning_format": ("hidden", "include_reasoning", False),
    "preserve_thinking": (True, "chat_template_kwargs", KEEPS),
    "thinking.clear_thinking": (True, "chat_template_kwargs", CLEARS),
    "reasoning.context": ("current_turn", "chat_template_kwargs", CLEARS),
    "context_management.edits": (
        [{"type": "clear_thinking_20251015", "keep": "all"}],
        "chat_template_kwargs",
        KEEPS,
    ),
    "stream": (True, "stream", True),
    "stream_options.include_usage": (True, "include_usage", True),
    "logprobs": (2, "logprobs", 2),
    "top_logprobs": (2, "top_logprobs", 2),
    "include": (["message.output_text.logprobs"], "logprobs", True),
    "echo": (True, "echo", True),
    "skip_special_tokens": (False, "skip_special_tokens", False),
    "return_token_ids": (True, "with_token_ids", True),
    "return_tokens_as_token_ids": (True, "tokens_as_ids", True),
    "priority": (3, "priority", 3),
    "tenant": ("a", "tenant", "a"),
    "cache_group": ("a", "cache_group", "a"),
    "cache_salt": ("a", "cache_salt", "a"),
}
"""By a row's first spelling: a value, and the setting that it must give."""
TOOLS = {Api.CHAT: CHAT_TOOLS, Api.RESPONSES: RESPONSES_TOOLS, Api.MESSAGES: MESSAGES_TOOLS}
IN_THE_PROMPT = {
    "messages": lambda api: user("other"),
    "system": lambda api: "other",
    "input": lambda api: "other",
    "instructions": lambda api: "other",
    "prompt": lambda api: "other",
    "tools": TOOLS.get,
    "functions": lambda api: [tool["function"] for tool in CHAT_TOOLS],
}
WITH_THEIR_OWN_TESTS = {
    *("model", "continue_final_message", "documents", "output_config.effort", "cache_prompt"),
    *("best_of", "samplers", "tool_choice", "function_call"),
}
"""They need an adapter, a template or other fields."""


def with_field(api, name, value):
    for key in reversed(name.split(".")):
        value = {key: value}
    return ROUTES[api][2] | value


def made_of(server, api, body):
    builder = RequestBuilder("base", server.engine.processor, None, None)
    [state] = ROUTES[api][1](body, builder).states
    return dict(state.request) | vars(builder.options) | {"tokens": state.prompt.tokens}


def fields_of(api):
    names = dict.fromkeys(name for row in TABLE for name in row.names)
    return [(name, FIELDS[api].row(name)) for name in names]


@every_api
def test_an_honoured_field_changes_the_request_under_each_spelling(server, api):
    usual = made_of(server, api, ROUTES[api][2])
    for name, row in fields_of(api):
        if not (isinstance(row, Honoured) and api in row.apis) or name in WITH_THEIR_OWN_TESTS:
            continue
        if name in IN_THE_PROMPT:
            made = made_of(server, api, with_field(api, name, IN_THE_PROMPT[name](api)))
            assert made["tokens"] != usual["tokens"], name
        else:
            value, setting, expected = EXAMPLES[row.names[0]]
            assert (
                made_of(server, api, with_field(api, name, value))[setting] == expected != usual[setting]
            ), name


@every_api
def test_a_refused_field_gets_a_400_that_names_it(server, api):
    names = [
        name
        for name, row in fields_of(api)
        if not (isinstance(row, Ignored) or (isinstance(row, Honoured) and api in row.apis))
    ]
    assert len(names) > 50
    for name in names:
        response = server.post(ROUTES[api][0], with_field(api, name, 2))
        assert response.status_code == 400, name
        assert response.json()["error"]["message"].startswith(f"{name} is not supported")


@every_api
def test_ignored_fields_and_neutral_values_change_nothing(server, api):
    usual = made_of(server, api, ROUTES[api][2])
    for name, row in fields_of(api):
        if not (isinstance(row, Honoured) and api in row.apis):
            for value in [2] if isinstance(row, Ignored) else [*row.neutral, []]:
                assert made_of(server, api, with_field(api, name, value)) == usual, name


@pytest.mark.slow
@every_api
def test_no_odd_value_of_any_field_gives_a_5xx(server, api):
    statuses = set()
    for name, row in fields_of(api):
        for value in ODD if isinstance(row, Honoured) and api in row.apis and name == row.names[0] else ():
            response = server.post(ROUTES[api][0], {"n_predict": 2} | with_field(api, name, value))
            assert response.status_code in (200, 400) and "server failed" not in response.text, (name, value)
            statuses.add(response.status_code)
    assert statuses == {200, 400}
