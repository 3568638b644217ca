"""How a model writes its answers, and how its template takes messages and tools. `analyze_template` finds it."""

import json
from dataclasses import dataclass
from itertools import count
from typing import Literal

from infc.errors import RequestError
from infc.runtime.chat.formats import ContentTags, ReasoningTags, ToolCallFormat
from infc.runtime.chat.markup import CONTROL, marked
from infc.runtime.chat.response_template import HERMES, CallWriter
from infc.runtime.requests.client_text import paragraphs, text_part
from infc.runtime.requests.conversation import SYSTEM_ROLES, Json

ToolsPlacement = Literal["tools", "flat tools", "system field"]
EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
_TOOL_PROMPT = """You can call these functions, which are described in JSON:
<tools>
{}
</tools>

To call one, write its name and arguments like this:
{}"""


@dataclass(frozen=True)
class MessageFormat:
    """How a template wants calls, reasoning and tools given to it. The defaults are what most templates take."""

    arguments_as_text: bool = False
    null_content: bool = False
    """Whether a message that has only calls needs None for its content."""
    names_in_ids: bool = False
    """Whether the template writes only a call's id, which must then be `functions.NAME:NUMBER`, as for Kimi K2."""
    thinking_parts: bool = False
    """Whether reasoning is a part of the content, as for Mistral's models."""
    tools_as: ToolsPlacement = "tools"
    """Apertus's template takes tools with no `function` around them, and Phi-4's in the system message."""
    calls_need_tools: bool = False
    """Whether the template leaves out earlier calls when a request has no tools, as Hunyuan's does."""
    writer: CallWriter | None = None
    """For a template that writes no calls, it puts them into their message's text."""

    def apply(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], Json]:
        """The messages, and the template's variables for the tools."""
        writer = self.writer or (HERMES if self.calls_need_tools and not tools else None)
        messages = _with_names_in_ids(messages) if self.names_in_ids else messages
        messages = [self._convert(each, writer) for each in messages]
        functions = [tool["function"] for tool in tools]
        variables: Json = {"tools": functions if self.tools_as == "flat tools" else tools} if tools else {}
        if tools and self.tools_as == "system field":
            system = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
            messages.insert(0, system | {"tools": json.dumps(functions, ensure_ascii=False)})
        return messages, variables

    def _convert(self, message: Json, writer: CallWriter | None) -> Json:
        if (calls := message.get("tool_calls")) and writer:
            written = writer.write(
                [(each["function"]["name"], each["function"]["arguments"]) for each in calls]
            )
            message = {name: value for name, value in message.items() if name != "tool_calls"}
            message["content"] = paragraphs(message["content"], written, between="\n")
        elif calls:
            if self.arguments_as_text:
                message = message | {"tool_calls": list(map(_with_arguments_as_text, calls))}
            if self.null_content:
                message = message | {"content": message["content"] or None}
        if self.thinking_parts and (reasoning := message.get("reasoning")):
            text = [text_part(message["content"])] * bool(message["content"])
            message = message | {"content": [{"type": "thinking", "thinking": reasoning}, *text]}
        return message


def _with_arguments_as_text(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_names_in_ids(messages: list[Json]) -> list[Json]:
    ids: dict[str, str] = {}
    numbers, rewritten = count(), []
    for message in messages:
        if calls := message.get("tool_calls"):
            named = [call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"} for call in calls]
            ids.update((call["id"], new["id"]) for call, new in zip(calls, named, strict=True))
            message = message | {"tool_calls": named}
        elif (id := message.get("tool_call_id")) in ids:
            message = message | {"tool_call_id": ids[id]}
        rewritten.append(message)
    return rewritten


@dataclass(frozen=True)
class ChatFormat:
    """All that the analysis of a model's templates has found."""

    call_format: ToolCallFormat | None
    """It is None if the model has a way of its own to call tools, which could not be derived."""
    reasoning: ReasoningTags | None
    content_tags: ContentTags
    message_format: MessageFormat
    knows_tools: bool
    """Whether the template lists tools or writes calls."""
    example: str | None
    """A call in the model's format. It is set if the template does not list tools, so that infc has to."""
    controls: tuple[tuple[str, int], ...]
    """The control tokens in the markup, with their ids."""
    is_harmony: bool = False
    efforts: tuple[str, ...] = ()
    """The levels of reasoning effort that the template takes."""

    def marked(self, text: str) -> str:
        """The text with the spellings of the markup's control tokens turned into the tokens."""
        return marked(text, dict(self.controls))

    @property
    def has_channels(self) -> bool:
        """Whether an answer makes no sense as one text, as it is wrapped or its parts lie between control tokens."""
        is_hidden = self.reasoning and CONTROL.search(self.marked(self.reasoning.closer))
        return self.is_harmony or bool(is_hidden or self.content_tags.openers)

    def effort(self, asked: str | None) -> Json:
        """The template's variables for the nearest reasoning effort that the model knows."""
        if not (self.efforts and asked in EFFORTS):
            return {}
        # An effort that is asked for never switches the reasoning off.
        levels = [each for each in self.efforts if each != "none" or asked == "none"] or self.efforts
        nearest = min(levels, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(asked)))
        return {"reasoning_effort": nearest}

    def with_tool_prompt(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """Lists the tools in the system message, if the template does not."""
        if tools and not self.call_format:
            raise RequestError(
                "tools are not supported for this model: its chat template has a way of its own to call them, which "
                "infc cannot read. Leave out tools, or compile with a template that writes calls: --chat-template FILE."
            )
        if not (tools and self.example):
            return messages
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        prompt = _TOOL_PROMPT.format(listed, self.example)
        if messages[0]["role"] not in SYSTEM_ROLES:
            return [{"role": "system", "content": prompt}, *messages]
        return [messages[0] | {"content": paragraphs(messages[0]["content"], prompt)}, *messages[1:]]

    def template_inputs(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], Json]:
        """The messages and the variables to render the template with."""
        return self.message_format.apply(messages, tools if self.knows_tools else [])
