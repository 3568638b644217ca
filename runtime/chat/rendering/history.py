"""Rewrites messages into ones that a template takes, and of which it leaves nothing out.

As far as the template allows, a later message never changes how an earlier one reads, so the prompt stays cached.
"""

import hashlib
from itertools import groupby, takewhile

from infc.runtime.chat.analysis.capabilities import TemplateCapabilities
from infc.runtime.chat.rendering.tool_results import as_one, paired, with_reasoning
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.text_parts import paragraphs

_EMPTY_USER: Json = {"role": "user", "content": ""}
_NO_ANSWER = " "
"""For a template that refuses an empty one."""


def fitted(messages: list[Json], tools: list[Json], shapes: TemplateCapabilities) -> list[Json]:
    messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    messages = paired(_with_authors(messages, shapes))
    messages = _with_fit_results(messages, shapes) if shapes.writes_calls else _results_as_the_users(messages)
    if any(map(_is_empty_answer, messages)) and not shapes.takes_empty_answer:
        messages = [each | {"content": _NO_ANSWER} if _is_empty_answer(each) else each for each in messages]
    messages = _with_fit_system(_with_a_user(messages, shapes), shapes, bool(tools))
    if shapes.writes_calls and not shapes.takes_user_after_result:
        messages = _remarks_in_results(messages)
    if not shapes.takes_repeated_roles:
        messages = _merged(messages)
    if shapes.writes_calls and not shapes.keeps_words_before_calls:
        messages = _with_words_moved(messages, shapes)
    if shapes.writes_calls and not shapes.takes_parallel_calls:
        messages = _one_call_at_a_time(messages)
    return _results_beside_calls(messages) if shapes.writes_calls and not shapes.takes_results else messages


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _is_empty_answer(message: Json) -> bool:
    return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)


def _with_authors(messages: list[Json], shapes: TemplateCapabilities) -> list[Json]:
    """A `name` starts its message's text. The first assistant is the model itself, which would copy the habit."""
    own = next((each.get("name") for each in messages if each["role"] == "assistant"), None)
    return [
        each | {"content": f"{name}: {each['content']}"}
        if (name := each.get("name"))
        and each["content"]
        and each["role"] != "tool"
        and name != each["role"]
        and (each["role"], name) != ("assistant", own)
        and not shapes.writes_names
        else each
        for each in messages
    ]


def _with_fit_results(messages: list[Json], shapes: TemplateCapabilities) -> list[Json]:
    """Mistral's templates refuse any id but nine letters and digits, and others drop a result with no call."""

    def spelled(id: str) -> str:
        is_fit = (len(id) == 9 and id.isalnum()) or shapes.takes_any_id
        return id if is_fit else hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]

    rewritten: list[Json] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [call | {"id": spelled(call["id"])} for call in calls]}
        elif message.get("is_lone") and not (rewritten and shapes.takes_lone_results):
            message = {"role": "user", "content": _tagged("tool_response", message["content"])}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": spelled(message["tool_call_id"])}
        rewritten.append(message)
    return rewritten


def _opening(messages: list[Json]) -> int:
    return len(list(takewhile(lambda each: each["role"] == "system", messages)))


def _with_a_user(messages: list[Json], shapes: TemplateCapabilities) -> list[Json]:
    """Adds an empty message of the user after the system's, where the template needs the user to have spoken."""
    opening = _opening(messages)
    first = messages[opening] if messages[opening:] else {"role": "system"}
    # Qwen's templates take a user's message that is all in these tags for a tool's result.
    has_user = any(
        each["role"] == "user" and not each["content"].lstrip().startswith("<tool_response>")
        for each in messages
    )
    is_fit = (has_user or shapes.takes_no_user) and (
        first["role"] in ("user", "system")
        or (shapes.takes_call_first if "tool_calls" in first else shapes.takes_greeting)
    )
    return messages if is_fit else [*messages[:opening], _EMPTY_USER, *messages[opening:]]


def _with_fit_system(messages: list[Json], shapes: TemplateCapabilities, has_tools: bool) -> list[Json]:
    """A system message that the template would refuse, drop or move becomes the user's in the same place."""
    loses_system = not shapes.keeps_system and (has_tools or messages[-1]["role"] != "user")
    if shapes.takes_later_system and not loses_system:
        return messages
    opening = _opening(messages) if shapes.takes_first_system and not loses_system else 0
    later = [each | {"role": "user"} if each["role"] == "system" else each for each in messages[opening:]]
    return _merged(messages[:opening]) + later


def _remarks_in_results(messages: list[Json]) -> list[Json]:
    runs: list[list[Json]] = []
    for message in messages:
        if message["role"] == "user" and runs and runs[-1][0]["role"] == "tool":
            runs[-1].append({"content": message["content"]})
        else:
            runs.append([message])
    return list(map(as_one, runs))


def _merged(messages: list[Json]) -> list[Json]:
    return [
        message
        for role, run in groupby(messages, lambda each: each["role"])
        for message in (run if role == "tool" else [as_one(list(run))])
    ]


def _with_words_moved(messages: list[Json], shapes: TemplateCapabilities) -> list[Json]:
    """For templates that drop the words before a call, or take them for the answer to its result.

    The words become a message of their own if that makes one turn with the call. Otherwise they join the call's
    reasoning for as long as the template writes that, and after that they start the call's result.
    """
    backwards: list[Json] = []
    keeps_reasoning = shapes.keeps_reasoning[None]
    for message in reversed(messages):
        if "tool_calls" not in message:
            keeps_reasoning &= shapes.keeps_reasoning.get(message["role"], True)
        elif (words := message["content"]) and shapes.joins_answers:
            backwards.append({"role": "assistant", "content": "", "tool_calls": message["tool_calls"]})
            message = {name: value for name, value in message.items() if name != "tool_calls"}
        elif words and keeps_reasoning:
            message = with_reasoning(
                message | {"content": ""}, paragraphs(message.get("reasoning", ""), words)
            )
        elif words:
            note = f"[Before this call, the assistant wrote: {words}]"
            backwards[-1] = backwards[-1] | {"content": paragraphs(note, backwards[-1]["content"])}
            message = message | {"content": ""}
        backwards.append(message)
    return backwards[::-1]


def _one_call_at_a_time(messages: list[Json]) -> list[Json]:
    """Each call after a message's first moves to just before its result."""
    rewritten: list[Json] = []
    waiting: dict[str, Json] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            message, waiting = message | {"tool_calls": calls[:1]}, {call["id"]: call for call in calls[1:]}
        elif message["role"] == "tool" and (call := waiting.pop(message["tool_call_id"], None)):
            rewritten.append({"role": "assistant", "content": "", "tool_calls": [call]})
        rewritten.append(message)
    return rewritten


def _results_beside_calls(messages: list[Json]) -> list[Json]:
    """Gemma 4's first template has the calls, their results and the answer in one message."""
    rewritten: list[Json] = []
    for message in messages:
        before = rewritten[-1] if rewritten else {}
        is_open = "tool_calls" in before and not before["content"]
        if is_open and message["role"] == "tool":
            before["tool_responses"].append({"name": message["name"], "response": message["content"]})
        elif is_open and message["role"] == "assistant" and "tool_calls" not in message:
            before["content"] = message["content"]
        else:
            rewritten.append(message | {"tool_responses": []} if "tool_calls" in message else message)
    return rewritten


def _results_as_the_users(messages: list[Json]) -> list[Json]:
    """For a template that has no place for a tool's results."""
    rewritten: list[Json] = []
    for is_result, run in groupby(messages, lambda each: each["role"] == "tool"):
        if is_result:
            results = "\n".join(_tagged("tool_response", each["content"]) for each in run)
            rewritten.append({"role": "user", "content": results})
        else:
            rewritten += run
    return rewritten
