"""Finds which conversations a chat template can render in full, by trying it on short ones."""

from functools import cached_property
from typing import Any

from infc.errors import RequestError
from infc.runtime.chat.chat_format import ChatFormat
from infc.runtime.requests.conversation import REASONING_KEYS, Json, Tool, template_call
from infc.tokenizer.codec import TextCodec

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}


def probe_message(role: str, mark: str) -> Json:
    return {"role": role, "content": f"mark-{mark}"}


def _calls(count: int = 1, id: str = "abcdefgh", **fields: Any) -> list[Json]:
    """A message with calls, and their results."""
    calls = [template_call(f"{id}{n}", "probe", {"key": f"value-{n}"}) for n in range(count)]
    results = [
        probe_message("tool", f"r{n}") | {"tool_call_id": f"{id}{n}", "name": "probe"} for n in range(count)
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


_SYSTEM, _LATER_SYSTEM = probe_message("system", "s"), probe_message("system", "l")
_USER, _NEXT = probe_message("user", "a"), probe_message("user", "c")
_ANSWER = probe_message("assistant", "b")
_CALL, _RESULT = _calls()
_REASONING: Json = dict.fromkeys(REASONING_KEYS, "mark-t")


def _renders(*messages: Json) -> "cached_property[bool]":
    """A capability that a template has if it renders all of this conversation."""
    return cached_property(lambda self: bool(self.render_turns(*messages)))


class TemplateCapabilities:
    """What a template supports in requests with tools, or in those without. Each is probed when first needed."""

    supports_system_role = _renders(_SYSTEM, _USER)
    supports_system_alone = _renders(_SYSTEM)
    keeps_system_before_answer = _renders(_SYSTEM, _USER, _ANSWER)
    supports_assistant_first = _renders(_ANSWER, _USER)
    supports_empty_answer = _renders(_USER, {"role": "assistant", "content": ""}, _NEXT)
    supports_repeated_roles = _renders(
        _USER, _NEXT, _ANSWER, probe_message("assistant", "d"), probe_message("user", "e")
    )
    supports_call_first = _renders(_CALL, _RESULT, _ANSWER, _USER)
    supports_any_call_id = _renders(_USER, *_calls(id="call_long-id"))
    supports_parallel_calls = _renders(_USER, *_calls(2))
    supports_user_after_result = _renders(_USER, _CALL, _RESULT, _NEXT)
    supports_text_before_calls = _renders(_USER, *_calls(content="mark-w", **_REASONING))

    def __init__(self, codec: TextCodec, chat_format: ChatFormat, with_tools: bool) -> None:
        self._codec, self._format = codec, chat_format
        self._tools = [Tool(name="probe", parameters=_SCHEMA).for_template()] * with_tools

    def render(self, messages: list[Json], tools: list[Json]) -> str:
        messages, variables = self._format.template_inputs(messages, tools)
        return self._codec.template.render(messages, variables=variables)

    def render_fully(self, *messages: Json) -> str:
        """The prompt, or nothing unless the text and the calls of every message are there in their order."""
        try:
            text = self.render(list(messages), self._tools)
        except RequestError:
            return ""
        marks = []
        for message in messages:
            marks += [message["content"]]
            marks += [call["function"]["arguments"]["key"] for call in message.get("tool_calls", ())]
        places = [text.find(mark) for mark in marks if mark]
        return text if places == sorted(places) and -1 not in places else ""

    def render_turns(self, *messages: Json) -> str:
        """The same, without tools' results if the template has no messages for them."""
        kept = (each for each in messages if each["role"] != "tool" or self.supports_tool_role)
        return self.render_fully(*kept)

    @cached_property
    def supports_tool_calls(self) -> bool:
        """Whether it writes calls and their results. If not, infc writes them into the text of messages."""
        return self._format.knows_tools and (self.supports_tool_role or "mark-r" in self._with_result_inside)

    @cached_property
    def supports_tool_role(self) -> bool:
        """Whether a result is a message. If not, it goes into the `tool_responses` of the one with its call."""
        apart, inside = self.render_fully(_USER, _CALL, _RESULT), self._with_result_inside
        return bool(apart) and ("mark-r" not in inside or inside == apart)

    @cached_property
    def _with_result_inside(self) -> str:
        responses = [{"name": "probe", "response": _RESULT["content"]}]
        return self.render_fully(_USER, _CALL | {"tool_responses": responses})

    @cached_property
    def supports_orphan_results(self) -> bool:
        """Whether a result may follow a message that has no call."""
        return bool(self.render_fully(_USER, _RESULT) and self.render_fully(_USER, _ANSWER, _RESULT))

    @cached_property
    def supports_later_system(self) -> bool:
        in_the_middle = self.render_fully(_USER, _ANSWER, _LATER_SYSTEM, _NEXT)
        return bool(in_the_middle and self.render_fully(_SYSTEM, _LATER_SYSTEM, _USER))

    @cached_property
    def supports_names(self) -> bool:
        """Whether it writes the `name` of a message's author."""
        return "mark-n" in self.render_fully(_USER | {"name": "mark-n"})

    @cached_property
    def joins_answers(self) -> bool:
        """Whether an assistant's text, and its calls in the next message, are written as one turn."""
        both = self.render_turns(_USER, _ANSWER, _CALL, _RESULT)
        return bool(both) and both.replace(_ANSWER["content"], "") == self.render_turns(_USER, _CALL, _RESULT)

    @cached_property
    def keeps_reasoning(self) -> dict[str | None, bool]:
        """Whether a call's reasoning is written: with nothing after its result, and after a message of each role."""
        later = {None: [], "user": [_NEXT], "assistant": [_ANSWER]}
        turn = _USER, _CALL | _REASONING, _RESULT
        return {role: "mark-t" in self.render_turns(*turn, *messages) for role, messages in later.items()}

    @cached_property
    def between_turns(self) -> str:
        """What the template writes from one message of the user, through an answer, to the next."""
        text = self.render_fully(_USER, _ANSWER, _NEXT)
        return text.partition(_USER["content"])[2].partition(_NEXT["content"])[0]
