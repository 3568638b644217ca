"""Rewrites messages into ones that a template takes, and of which it leaves nothing out.

As far as the template allows, a later message never changes how an earlier one reads, so the prompt stays cached.
"""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import groupby, takewhile

from infc.runtime.chat.analysis.capabilities import TemplateCapabilities
from infc.runtime.chat.rendering.content import tagged
from infc.runtime.requests.client_text import paragraphs, unique_name
from infc.runtime.requests.conversation import REASONING_KEYS, SYSTEM_ROLES, Json

_EMPTY_USER: Json = {"role": "user", "content": ""}
_NO_ANSWER = " "
"""The answer for a template that refuses an empty one."""
_NO_RESULT = "[This call has no result.]"


def adapt_messages(messages: list[Json], has_tools: bool, caps: TemplateCapabilities) -> list[Json]:
    messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    messages = _pair_results(_with_authors(messages, caps))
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
    return list(map(_merge_messages, runs))


def _merged(messages: list[Json]) -> list[Json]:
    return [
        message
        for role, run in groupby(messages, lambda each: each["role"])
        for message in (run if role == "tool" else [_merge_messages(list(run))])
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
            message = _with_reasoning(message | {"content": ""}, reasoning)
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


def _with_reasoning(message: Json, reasoning: str) -> Json:
    return message | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else message


def _merge_messages(messages: list[Json]) -> Json:
    """One message with the reasoning, text and calls of several."""
    if len(messages) == 1:
        return messages[0]
    merged = {name: value for message in messages for name, value in message.items()}
    merged["content"] = paragraphs(*(each["content"] for each in messages))
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for each in messages for call in each.get("tool_calls", ())]
    return _with_reasoning(merged, paragraphs(*(each.get("reasoning", "") for each in messages)))


def _pair_results(messages: list[Json]) -> list[Json]:
    """Gives every call an id of its own and, straight after it, one result: most templates pair them only by order.

    A result whose call is not in the assistant's turn before it stays in its place, and is marked `is_lone`.
    """
    pairer, rewritten = _ResultPairer(), []
    for answers, following in _turns(messages):
        if any(each["role"] == "tool" for each in following):
            # Some clients send each call, and the text after one, as a message of its own.
            first = next((place for place, each in enumerate(answers) if "tool_calls" in each), len(answers))
            answers = [*answers[:first], _merge_messages(answers[first:])] if answers[first:] else answers
        for message in answers[:-1]:
            rewritten += pairer.turn(message, [])
        rewritten += pairer.turn(answers[-1] if answers else None, following)
    return rewritten


def _turns(messages: list[Json]) -> Iterator[tuple[list[Json], list[Json]]]:
    """Each run of the assistant's messages, with the others that follow it."""
    answers: list[Json] = []
    for is_assistant, run in groupby(messages, lambda each: each["role"] == "assistant"):
        if is_assistant:
            answers = list(run)
        else:
            yield answers, list(run)
            answers = []
    if answers:
        yield answers, []


class _ResultPairer:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        """The names of the calls so far, by the client's ids."""
        self._uses: Counter[str] = Counter()
        """The ids given so far. Some clients send none, and some send the same ones in every turn."""

    def turn(self, message: Json | None, following: list[Json]) -> list[Json]:
        calls = message.get("tool_calls", []) if message else []
        self._names |= {call["id"]: call["function"]["name"] for call in calls if call["id"]}
        results, others = _matched(calls, following)
        others = [self._orphan(each) if each["role"] == "tool" else each for each in others]
        if not (message and calls):
            return [message, *others] if message else others
        calls = [call | {"id": unique_name(call["id"] or "call", self._uses)} for call in calls]
        answers = [
            (_merge_messages(own) if own else {"role": "tool", "content": _NO_RESULT})
            | {"tool_call_id": call["id"], "name": call["function"]["name"]}
            for call, own in zip(calls, results, strict=True)
        ]
        return [message | {"tool_calls": calls}, *answers, *others]

    def _orphan(self, result: Json) -> Json:
        name = self._names.get(result["tool_call_id"]) or str(result.get("name") or "")
        label = f"[A result of an earlier call to {name}:]" if name else ""
        content = paragraphs(label, result["content"], between="\n")
        id = unique_name(result["tool_call_id"] or "call", self._uses)
        return result | {"content": content, "name": name, "tool_call_id": id, "is_lone": True}


def _matched(calls: list[Json], following: list[Json]) -> tuple[list[list[Json]], list[Json]]:
    """Each call's results, and the messages that are left. Without ids, they go by name and then by order."""
    results: list[list[Json]] = [[] for _ in calls]
    waiting: dict[tuple[str, str], deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        waiting["id", call["id"]].append(place)
        waiting["name", call["function"]["name"]].append(place)
        waiting["any", ""].append(place)
    last = {call["id"]: place for place, call in enumerate(calls) if call["id"]}

    def take(result: Json, *keys: tuple[str, str]) -> bool:
        for queue in (waiting[key] for key in keys):
            while queue:
                if not results[place := queue.popleft()]:
                    results[place].append(result)
                    return True
        return False

    def take_by_id(result: Json) -> bool:
        if (id := result["tool_call_id"]) not in last:
            return False
        # A tool that runs for long may report more than once.
        if not take(result, ("id", id)):
            results[last[id]].append(result)
        return True

    def take_by_order(result: Json) -> bool:
        if result["tool_call_id"]:
            return take(result, ("id", ""))
        return take(result, ("name", str(result.get("name"))), ("any", ""))

    for method in take_by_id, take_by_order:
        following = [each for each in following if not (each["role"] == "tool" and method(each))]
    return results, following
