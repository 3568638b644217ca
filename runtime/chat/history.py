"""Rewrites messages into ones that a template takes. A later message never changes how an earlier one reads."""

import hashlib
import json
from itertools import takewhile
from typing import Any

from infc.runtime.chat.calls import properties_of
from infc.runtime.chat.conversation import Json
from infc.runtime.chat.dialect import Dialect
from infc.runtime.chat.forms import Gemma, Harmony, MistralList, MistralNamed

_TOOL_MANUAL = """You can call these functions, which are described in JSON:
<tools>
{}
</tools>

To call one, write its name and arguments between tags, like this:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def fitted(messages: list[Json], tools: list[Json], dialect: Dialect) -> list[Json]:
    messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    messages = _with_ids(messages, short=isinstance(dialect.form, MistralList | MistralNamed))
    if not dialect.knows_tools:
        messages = _in_hermes_form(messages, tools)
    elif not dialect.takes_parallel_calls:
        messages = _one_call_at_a_time(messages)
    opening = len(list(takewhile(lambda each: each["role"] == "system", messages)))
    if not dialect.takes_greeting and [each["role"] for each in messages[opening:][:1]] == ["assistant"]:
        messages = [*messages[:opening], {"role": "user", "content": ""}, *messages[opening:]]
    loses_system = not dialect.keeps_system and (bool(tools) or messages[-1]["role"] != "user")
    if loses_system or not dialect.takes_later_system:
        opening *= dialect.takes_first_system and not loses_system
        later = [each | {"role": "user"} if each["role"] == "system" else each for each in messages[opening:]]
        messages = _merged(messages[:opening]) + later
    if not dialect.takes_user_after_tool:
        messages = _remarks_in_results(messages)
    if not dialect.takes_no_user and all(each["role"] == "system" for each in messages):
        messages = [*messages, {"role": "user", "content": ""}]
    if not dialect.takes_repeated_roles:
        messages = _merged(messages)
    if isinstance(dialect.form, Gemma):
        messages = _words_before_calls(messages, dialect.joins_answers)
        return messages if dialect.takes_results else _results_beside_calls(messages)
    return list(map(_with_thinking, messages)) if isinstance(dialect.form, Harmony) else messages


def fitted_tools(tools: list[Json], dialect: Dialect) -> list[Json]:
    """Harmony's template fails on a choice whose default is not a string."""

    def fit(schema: Any) -> Any:
        is_choice = isinstance(schema, dict) and schema.keys() & {"enum", "oneOf"}
        is_unfit = is_choice and not isinstance(schema.get("default", ""), str)
        return schema | {"default": json.dumps(schema["default"])} if is_unfit else schema

    def fit_all(function: Json) -> Json:
        properties = {name: fit(each) for name, each in properties_of(function["parameters"]).items()}
        return function | {"parameters": function["parameters"] | {"properties": properties}}

    if not isinstance(dialect.form, Harmony):
        return tools
    return [tool | {"function": fit_all(tool["function"])} for tool in tools]


def _with_thinking(message: Json) -> Json:
    """Harmony's template has one place for all that comes before a call."""
    thinking = str(message.get("reasoning") or message.get("thinking") or "")
    if "tool_calls" in message:
        return message | {"thinking": _paragraphs(thinking, message["content"]), "content": ""}
    return message | {"thinking": thinking} if thinking else message


def _words_before_calls(messages: list[Json], joins_answers: bool) -> list[Json]:
    """Gemma 4's template takes the words beside a call for the answer to its result, and ends the turn there."""
    rewritten: list[Json] = []
    for message in messages:
        if not (message["content"] and "tool_calls" in message):
            rewritten.append(message)
        elif joins_answers:
            words = {name: value for name, value in message.items() if name != "tool_calls"}
            rewritten += [words, {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}]
        else:
            thought = _paragraphs(message.get("reasoning", ""), message["content"])
            rewritten.append(message | {"content": "", "reasoning": thought, "reasoning_content": thought})
    return rewritten


def _results_beside_calls(messages: list[Json]) -> list[Json]:
    """Gemma 4's first template has the calls, their results and the answer in one message."""
    rewritten: list[Json] = []
    for message in messages:
        before = rewritten[-1] if rewritten else {}
        is_open = "tool_calls" in before and not before["content"]
        if is_open and message["role"] == "tool":
            result = {"name": message["name"], "response": message["content"]}
            rewritten[-1] = before | {"tool_responses": [*before.get("tool_responses", ()), result]}
        elif is_open and message["role"] == "assistant" and "tool_calls" not in message:
            rewritten[-1] = before | {"content": message["content"]}
        else:
            rewritten.append(message)
    return rewritten


def _remarks_in_results(messages: list[Json]) -> list[Json]:
    rewritten: list[Json] = []
    for message in messages:
        if message["role"] == "user" and rewritten and rewritten[-1]["role"] == "tool":
            result = rewritten.pop()
            message = result | {"content": _paragraphs(result["content"], message["content"])}
        rewritten.append(message)
    return rewritten


def _with_ids(messages: list[Json], short: bool) -> list[Json]:
    """Each result gets its call's name. Mistral's templates refuse any id but nine letters and digits."""

    def spelled(id: str) -> str:
        is_fit = not short or (len(id) == 9 and id.isalnum())
        return id if is_fit else hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]

    names: dict[str, str] = {}
    rewritten = []
    for message in messages:
        if calls := message.get("tool_calls"):
            names.update({call["id"]: call["function"]["name"] for call in calls})
            message = message | {"tool_calls": [call | {"id": spelled(call["id"])} for call in calls]}
        elif (id := message.get("tool_call_id")) is not None:
            message = {"name": names.get(id, ""), **message, "tool_call_id": spelled(id)}
        rewritten.append(message)
    return rewritten


def _paragraphs(*texts: str, between: str = "\n\n") -> str:
    return between.join(filter(None, texts))


def _merged(messages: list[Json]) -> list[Json]:
    runs: list[list[Json]] = []
    for message in messages:
        before = runs[-1][-1] if runs else {}
        if before.get("role") == message["role"] != "tool" and "tool_calls" not in before:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] | run[-1] | {"content": _paragraphs(*(each["content"] for each in run))} for run in runs]


def _one_call_at_a_time(messages: list[Json]) -> list[Json]:
    """Each call after a message's first moves to just before the next result."""
    rewritten: list[Json] = []
    waiting: list[Json] = []
    for message in messages:
        if message["role"] != "tool" or rewritten[-1:] and rewritten[-1]["role"] == "tool":  # noqa: RUF021
            count = 1 if message["role"] == "tool" else len(waiting)
            rewritten += [
                {"role": "assistant", "content": "", "tool_calls": [call]} for call in waiting[:count]
            ]
            del waiting[:count]
        if calls := message.get("tool_calls"):
            message, waiting = message | {"tool_calls": calls[:1]}, calls[1:]
        rewritten.append(message)
    return rewritten


def _in_hermes_form(messages: list[Json], tools: list[Json]) -> list[Json]:
    def tagged(tag: str, text: str) -> str:
        return f"<{tag}>\n{text}\n</{tag}>"

    rewritten: list[Json] = []
    results: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            del rewritten[len(rewritten) - bool(results) :]
            results.append(tagged("tool_response", message["content"]))
            rewritten.append({"role": "user", "content": "\n".join(results)})
            continue
        results, message = [], message.copy()
        calls = [
            tagged("tool_call", json.dumps(call["function"], ensure_ascii=False))
            for call in message.pop("tool_calls", ())
        ]
        rewritten.append(message | {"content": _paragraphs(message["content"], *calls, between="\n")})
    if tools:
        manual = _TOOL_MANUAL.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
        system = rewritten.pop(0)["content"] if rewritten[0]["role"] == "system" else ""
        rewritten.insert(0, {"role": "system", "content": _paragraphs(system, manual)})
    return rewritten
