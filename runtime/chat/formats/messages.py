"""Converts the fields of messages to the types and places in which one template expects them."""

import json
from dataclasses import dataclass
from itertools import count
from typing import Literal

from infc.runtime.chat.formats.response_template import HERMES, CallWriter
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.text_parts import paragraphs, text_part

ToolsPlacement = Literal["tools", "flat tools", "system field"]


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
