"""Rewrites messages into ones that a template takes, and of which it leaves nothing out.

As far as the template allows, a later message never changes how an earlier one reads, so the prompt stays cached.
"""

import hashlib
from itertools import groupby, takewhile

from infc.runtime.chat.analysis.capabilities import TemplateCapabilities
from infc.runtime.chat.rendering.content import tagged
from infc.runtime.chat.rendering.tool_results import merge_messages, pair_results, with_reasoning
from infc.runtime.requests.conversation import SYSTEM_ROLES, Json
from infc.runtime.requests.text_parts import paragraphs

_EMPTY_USER: Json = {"role": "user", "content": ""}
_NO_ANSWER = " "
"""The answer for a template that refuses an empty one."""


def adapt_messages(messages: list[Json], has_tools: bool, caps: TemplateCapabilities) -> list[Json]:
    messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    messages = pair_results(_with_authors(messages, caps))
    has_calls = caps.supports_tool_calls
    messages = _with_accepted_results(messages, caps) if has_calls else _results_as_user_messages(messages)
    if any(map(_is_empty_answer, messages)) and not caps.supports_empty_answer:
        messages = [each | {"content": _NO_ANSWER} if _is_empty_answer(each) else each for each in messages]
    messages = _with_accepted_system(_with_a_user(messages, caps), caps, has_tools)
    if has_calls and not caps.supports_user_after_result:
        messages = _user_text_in_results(messages)
    if not caps.supports_repeated_roles:
        messages = _merged(messages)
    if has_calls and not caps.supports_text_before_calls:
        messages = _with_call_text_moved(messages, caps)
    if has_calls and not caps.supports_parallel_calls:
        messages = _one_call_at_a_time(messages)
    return _results_beside_calls(messages) if has_calls and not caps.supports_tool_role else messages


def _is_empty_answer(message: Json) -> bool:
    return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)


def _with_authors(messages: list[Json], caps: TemplateCapabilities) -> list[Json]:
    """Puts each `name` before its message's text, but for the first assistant's: the model would copy the habit."""
    own = next((each.get("name") for each in messages if each["role"] == "assistant"), None)

    def with_author(message: Json) -> Json:
        role, name, text = message["role"], message.get("name"), message["content"]
        is_shown = name and text and role not in ("tool", name) and (role, name) != ("assistant", own)
        return message | {"content": f"{name}: {text}"} if is_shown and not caps.supports_names else message

    return list(map(with_author, messages))


def _with_accepted_results(messages: list[Json], caps: TemplateCapabilities) -> list[Json]:
    """Mends ids and results: Mistral's templates want nine letters and digits, and others drop orphan results."""

    def accepted_id(id: str) -> str:
        is_accepted = (len(id) == 9 and id.isalnum()) or caps.supports_any_call_id
        return id if is_accepted else hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]

    rewritten: list[Json] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [call | {"id": accepted_id(call["id"])} for call in calls]}
        elif message.get("is_lone") and not (rewritten and caps.supports_orphan_results):
            message = {"role": "user", "content": tagged("tool_response", message["content"])}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": accepted_id(message["tool_call_id"])}
        rewritten.append(message)
    return rewritten


def count_leading_system(messages: list[Json]) -> int:
    return len(list(takewhile(lambda each: each["role"] in SYSTEM_ROLES, messages)))


def _with_a_user(messages: list[Json], caps: TemplateCapabilities) -> list[Json]:
    """Adds an empty message of the user after the system's, where the template needs the user to have spoken."""
    leading = count_leading_system(messages)
    first = messages[leading] if messages[leading:] else {"role": "system"}
    # Qwen's templates take a user's message that is all in these tags for a tool's result.
    has_user = any(
        each["role"] == "user" and not each["content"].lstrip().startswith("<tool_response>")
        for each in messages
    )
    is_accepted = (has_user or caps.supports_system_alone) and (
        first["role"] in ("user", "system")
        or (caps.supports_call_first if "tool_calls" in first else caps.supports_assistant_first)
    )
    return messages if is_accepted else [*messages[:leading], _EMPTY_USER, *messages[leading:]]


def _with_accepted_system(messages: list[Json], caps: TemplateCapabilities, has_tools: bool) -> list[Json]:
    """A system message that the template would refuse, drop or move becomes the user's in the same place."""
    loses_system = not caps.keeps_system_before_answer and (has_tools or messages[-1]["role"] != "user")
    if caps.supports_later_system and not loses_system:
        return messages
    leading = count_leading_system(messages) if caps.supports_system_role and not loses_system else 0
    later = [each | {"role": "user"} if each["role"] == "system" else each for each in messages[leading:]]
    return _merged(messages[:leading]) + later


def _user_text_in_results(messages: list[Json]) -> list[Json]:
    runs: list[list[Json]] = []
    for message in messages:
        if message["role"] == "user" and runs and runs[-1][0]["role"] == "tool":
            runs[-1].append({"content": message["content"]})
        else:
            runs.append([message])
    return list(map(merge_messages, runs))


def _merged(messages: list[Json]) -> list[Json]:
    return [
        message
        for role, run in groupby(messages, lambda each: each["role"])
        for message in (run if role == "tool" else [merge_messages(list(run))])
    ]


def _with_call_text_moved(messages: list[Json], caps: TemplateCapabilities) -> list[Json]:
    """Moves the text before a call, for templates that drop it or take it for the answer to the call's result.

    The text becomes a message of its own if that makes one turn with the call. Otherwise it joins the call's
    reasoning for as long as the template writes that, and after that it starts the call's result.
    """
    backwards: list[Json] = []
    keeps_reasoning = caps.keeps_reasoning[None]
    for message in reversed(messages):
        if "tool_calls" not in message:
            keeps_reasoning &= caps.keeps_reasoning.get(message["role"], True)
        elif (text := message["content"]) and caps.joins_answers:
            backwards.append({"role": "assistant", "content": "", "tool_calls": message["tool_calls"]})
            message = {name: value for name, value in message.items() if name != "tool_calls"}
        elif text and keeps_reasoning:
            reasoning = paragraphs(message.get("reasoning", ""), text)
            message = with_reasoning(message | {"content": ""}, reasoning)
        elif text:
            note = f"[Before this call, the assistant wrote: {text}]"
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
    """Puts calls, their results and the answer into one message, as Gemma 4's first template has them."""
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


def _results_as_user_messages(messages: list[Json]) -> list[Json]:
    """Gives tools' results to the user, for a template that has no place for them."""
    rewritten: list[Json] = []
    for is_result, run in groupby(messages, lambda each: each["role"] == "tool"):
        if is_result:
            results = "\n".join(tagged("tool_response", each["content"]) for each in run)
            rewritten.append({"role": "user", "content": results})
        else:
            rewritten += run
    return rewritten
