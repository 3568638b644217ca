"""Puts each tool's result straight after its call, since most templates pair the two only by their order."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import groupby

from infc.runtime.requests.conversation import REASONING_KEYS, Json
from infc.runtime.requests.text_parts import paragraphs, unique_name

NO_RESULT = "[This call has no result.]"


def with_reasoning(message: Json, reasoning: str) -> Json:
    return message | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else message


def merge_messages(messages: list[Json]) -> Json:
    """One message with the reasoning, text and calls of several."""
    if len(messages) == 1:
        return messages[0]
    merged = {name: value for message in messages for name, value in message.items()}
    merged["content"] = paragraphs(*(each["content"] for each in messages))
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for each in messages for call in each.get("tool_calls", ())]
    return with_reasoning(merged, paragraphs(*(each.get("reasoning", "") for each in messages)))


def pair_results(messages: list[Json]) -> list[Json]:
    """Gives every call an id of its own, and one result that has the call's name.

    A result whose call is not in the assistant's turn before it stays in its place, and is marked `is_lone`.
    """
    pairer, rewritten = _ResultPairer(), []
    for answers, following in _turns(messages):
        if any(each["role"] == "tool" for each in following):
            # Some clients send each call, and the text after one, as a message of its own.
            first = next((place for place, each in enumerate(answers) if "tool_calls" in each), len(answers))
            answers = [*answers[:first], merge_messages(answers[first:])] if answers[first:] else answers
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
            (merge_messages(own) if own else {"role": "tool", "content": NO_RESULT})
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
