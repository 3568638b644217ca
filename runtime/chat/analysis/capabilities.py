"""Which shapes of conversation a chat template takes. Each is found by trying the template when first asked."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from infc.errors import RequestError
from infc.runtime.requests.conversation import REASONING_KEYS, Json, Tool

Render = Callable[[list[Json], list[Json]], str]
"""From messages and tools to the prompt. It raises RequestError."""

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}


def say(role: str, mark: str) -> Json:
    return {"role": role, "content": f"mark-{mark}"}


def _calls(count: int = 1, id: str = "abcdefgh", **fields: Any) -> list[Json]:
    """A message with calls, and their results."""
    calls = [
        {
            "id": f"{id}{n}",
            "type": "function",
            "function": {"name": "probe", "arguments": {"key": f"value-{n}"}},
        }
        for n in range(count)
    ]
    results = [say("tool", f"r{n}") | {"tool_call_id": f"{id}{n}", "name": "probe"} for n in range(count)]
    return [{"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


_SYSTEM, _USER, _ANSWER, _NEXT = say("system", "s"), say("user", "a"), say("assistant", "b"), say("user", "c")
_THOUGHT: Json = dict.fromkeys(REASONING_KEYS, "mark-t")


class TemplateCapabilities:
    """For requests with tools or for those without, since a template may treat the two differently."""

    def __init__(self, render: Render, with_tools: bool, knows_tools: bool) -> None:
        self.render, self._knows_tools = render, knows_tools
        self._tools = [Tool(name="probe", parameters=_SCHEMA).plain()] * (with_tools and knows_tools)

    def written(self, *messages: Json) -> str:
        """The prompt, or nothing unless the text and the calls of every message are there in their order."""
        try:
            text = self.render(list(messages), self._tools)
        except RequestError:
            return ""
        marks = [
            mark
            for message in messages
            for mark in (
                message["content"],
                *(call["function"]["arguments"]["key"] for call in message.get("tool_calls", ())),
            )
        ]
        places = [text.find(mark) for mark in marks if mark]
        return text if places == sorted(places) and -1 not in places else ""

    def _takes(self, *messages: Json) -> bool:
        return bool(self.written(*messages))

    @cached_property
    def writes_calls(self) -> bool:
        """If not, infc writes the calls and their results into the text of messages."""
        return self._knows_tools and (self.takes_results or "mark-r" in self._with_result_inside)

    @cached_property
    def takes_results(self) -> bool:
        """If not, results go inside the message that has the calls, as `tool_responses`."""
        apart, inside = self.written(_USER, *_calls()), self._with_result_inside
        return bool(apart) and ("mark-r" not in inside or inside == apart)

    @cached_property
    def _with_result_inside(self) -> str:
        call, result = _calls()
        return self.written(
            _USER, call | {"tool_responses": [{"name": "probe", "response": result["content"]}]}
        )

    def _turn(self, count: int = 1, id: str = "abcdefgh", **fields: Any) -> list[Json]:
        """Calls with their results, unless those would have to be inside the same message."""
        return _calls(count, id, **fields)[: None if self.takes_results else 1]

    @cached_property
    def takes_any_id(self) -> bool:
        return self._takes(_USER, *self._turn(id="call_long-id"))

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return self._takes(_USER, *self._turn(2))

    @cached_property
    def takes_lone_results(self) -> bool:
        """Whether a result may follow a message that has no call."""
        result = _calls()[1]
        return self._takes(_USER, result) and self._takes(_USER, _ANSWER, result)

    @cached_property
    def takes_user_after_result(self) -> bool:
        return self._takes(_USER, *self._turn(), _NEXT)

    @cached_property
    def keeps_words_before_calls(self) -> bool:
        return self._takes(_USER, *self._turn(content="mark-w", **_THOUGHT))

    @cached_property
    def joins_answers(self) -> bool:
        """Whether an assistant's words, and its calls in the next message, are written as one turn."""
        both = self.written(_USER, _ANSWER, *self._turn())
        return bool(both) and both.replace(_ANSWER["content"], "") == self.written(_USER, *self._turn())

    @cached_property
    def keeps_reasoning(self) -> dict[str | None, bool]:
        """Whether a call's reasoning is written: with nothing after its result, and after a message of each role."""
        later = {None: [], "user": [_NEXT], "assistant": [_ANSWER]}
        return {
            role: "mark-t" in self.written(_USER, *self._turn(**_THOUGHT), *messages)
            for role, messages in later.items()
        }

    @cached_property
    def takes_first_system(self) -> bool:
        return self._takes(_SYSTEM, _USER)

    @cached_property
    def keeps_system(self) -> bool:
        """Whether the system message is still there when the last message is not the user's."""
        return self._takes(_SYSTEM, _USER, _ANSWER)

    @cached_property
    def takes_later_system(self) -> bool:
        later = say("system", "l")
        return self._takes(_USER, _ANSWER, later, _NEXT) and self._takes(_SYSTEM, later, _USER)

    @cached_property
    def takes_greeting(self) -> bool:
        return self._takes(_ANSWER, _USER)

    @cached_property
    def takes_call_first(self) -> bool:
        return self._takes(*self._turn(), _ANSWER, _USER)

    @cached_property
    def takes_no_user(self) -> bool:
        return self._takes(_SYSTEM)

    @cached_property
    def takes_empty_answer(self) -> bool:
        return self._takes(_USER, {"role": "assistant", "content": ""}, _NEXT)

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._takes(_USER, _NEXT, _ANSWER, say("assistant", "d"), say("user", "e"))

    @cached_property
    def between_turns(self) -> str:
        """What the template writes from one message of the user, through an answer, to the next."""
        return (
            self.written(_USER, _ANSWER, _NEXT).partition(_USER["content"])[2].partition(_NEXT["content"])[0]
        )

    @cached_property
    def writes_names(self) -> bool:
        """Whether the `name` of a message's author is written."""
        return "mark-n" in self.written(_USER | {"name": "mark-n"})
