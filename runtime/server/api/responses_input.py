"""Turns the items of a Responses request into messages, and declares the tools that they bring."""

import base64
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from infc.errors import RequestError
from infc.runtime.chat.rendering.content import ENCRYPTED_REASONING, as_json, summary_note
from infc.runtime.requests.client_text import paragraphs, text_part
from infc.runtime.requests.conversation import MAX_MESSAGES, MAX_TOOLS, Json, parts_of
from infc.runtime.server.fields.parser import BodyModel, without_nulls
from infc.runtime.server.tools.builtin import RESPONSES_TOOLS, arguments_of
from infc.runtime.server.tools.definitions import ToolList
from infc.runtime.server.tools.registry import ToolRegistry

_SUMMARY_PREFIX = "infc:"
_SUMMARISE = (
    "The conversation is about to be replaced by a summary. Write that summary now, for yourself to go on from: "
    "what the user wants, what has been done and found, the names, paths and values that matter, and what is left."
)
_BOOKKEEPING = "type", "id", "call_id", "caller", "agent", "execution", "created_by", "async", "fingerprint"
_RESULT_KEYS = "output", "outputs", "result", "results", "error"
_CALLS_WITH_OUTPUT_ITEM = "function_call", "custom_tool_call", "tool_search_call", "local_shell_call"
"""Calls whose result is another item, even if they have no `call_id`."""
_Content = str | list[Any]


def _as_items(input: Any) -> Any:
    return [{"role": "user", "content": input}] if isinstance(input, str) else input


class _ResponsesRequest(BodyModel):
    input: Annotated[list[Json], Field(max_length=MAX_MESSAGES, fail_fast=True), BeforeValidator(_as_items)]
    instructions: str = ""
    tools: ToolList = Field(default_factory=list)


class _MessageItem(BodyModel):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content


class _ReasoningItem(BodyModel):
    content: _Content = ""
    summary: _Content = ""
    encrypted_content: str = ""


class _CallItem(BodyModel):
    spell_checked = "arguments", "input", "namespace"
    name: str
    namespace: str | None = None
    arguments: str | Json = ""
    input: str = ""


class _ToolsItem(BodyModel):
    tools: ToolList = Field(default_factory=list)


class _ToolEntry(BodyModel):
    definition: Json | None = None
    reference: Json = Field(default_factory=dict)


class _ToolUpdate(BodyModel):
    add: list[_ToolEntry] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    remove: ToolList = Field(default_factory=list)
    replace: list[_ToolEntry] | None = Field(default=None, max_length=MAX_TOOLS, fail_fast=True)


class _ConfigurationItem(BodyModel):
    reasoning: Json = Field(default_factory=dict)
    text: Json = Field(default_factory=dict)
    tools: _ToolUpdate = Field(default_factory=_ToolUpdate)


def encode_summary(summary: str) -> str:
    """A compaction item's `encrypted_content`. It is only encoded, as the client has seen all that it sums up."""
    return _SUMMARY_PREFIX + base64.b64encode(summary.encode()).decode()


def _decode_summary(content: Any) -> str:
    if isinstance(content, str) and content.startswith(_SUMMARY_PREFIX):
        with suppress(ValueError):
            summary = base64.b64decode(content.removeprefix(_SUMMARY_PREFIX), validate=True)
            return summary_note(summary.decode())
    return "[The conversation so far was summarised by another server, in a form that this one cannot read.]"


class ResponsesInput:
    """The conversation of a Responses request, as `messages` in the format of Chat Completions."""

    def __init__(self, body: Json, tools: ToolRegistry) -> None:
        parsed, self._tools = _ResponsesRequest.parse(body), tools
        self.messages: list[Json] = []
        self.settings: dict[str, Json] = {}
        """What the items have changed in the body's `reasoning` and `text`."""
        self.asks_for_summary = bool(parsed.input) and parsed.input[-1].get("type") == "compaction_trigger"
        self._has_begun = False
        self._add_message("system", parsed.instructions)
        items = (item for item in parsed.input if item.get("type") == "additional_tools")
        added = [tool for item in items for tool in _ToolsItem.parse(item).tools]
        tools.can_defer = any(
            (tool.get("type"), tool.get("execution")) == ("tool_search", "client")
            for tool in parsed.tools + added
        )
        tools.declare(parsed.tools)
        self.usable_tools = [tool for tool in parsed.tools if tool.get("type") not in tools.ignored]
        """Those of the body's tools that the model gets."""
        for number, item in enumerate(parsed.input):
            try:
                self._read_item(without_nulls(item))
            except RequestError as error:
                cause = str(error).removeprefix("Invalid request: ")
                raise RequestError(f"Invalid request, in input.{number}: {cause}") from None
        if self.asks_for_summary:
            self._add_message("user", _SUMMARISE)

    def _read_item(self, item: Json) -> None:
        is_reference = item.keys() == {"id"}
        match item.get("type", "item_reference" if is_reference else "message"):
            case "message":
                is_empty = item.keys() <= {"type", "role", "id", "status", "phase"}
                message = _MessageItem.parse(item | {"content": ""} if is_empty else item)
                if message.role == "assistant":
                    self._assistant_message("content")["content"] += parts_of(message.content)
                else:
                    self._add_message(message.role, message.content)
            case "reasoning":
                own = _ReasoningItem.parse(item)
                note = ENCRYPTED_REASONING * bool(own.encrypted_content)
                thought = {"type": "reasoning", "reasoning": own.content or own.summary or note}
                self._assistant_message("reasoning")["content"].append(thought)
            case "function_call" | "custom_tool_call" | "mcp_call" as kind:
                call = _CallItem.parse({"namespace": item.get("server_label")} | item)
                arguments = {"input": call.input} if kind == "custom_tool_call" else call.arguments
                self._add_call(item, self._tools.name_of(call.name, call.namespace), arguments)
            case "tool_search_output":
                names = self._tools.declare(_ToolsItem.parse(item).tools, is_late=True)
                self._add_result(item, self._tools.load(names) or "No tools were found.")
            case "additional_tools":
                names = self._tools.declare(_ToolsItem.parse(item).tools, self._has_begun)
                if self._has_begun:
                    self._add_message("system", self._tools.load(names))
            case "configuration_update":
                self._update(_ConfigurationItem.parse(item))
            case "compaction" | "compaction_summary" | "context_compaction":
                self._add_message("user", _decode_summary(item.get("encrypted_content")))
            case "compaction_trigger":
                pass
            case "agent_message":
                self._add_message("user", [{"content": ""} | item])
            case "item_reference":
                raise RequestError(
                    "an item_reference is not supported, as this server stores nothing. Send the whole item, as "
                    "clients do when store is false."
                )
            case str(kind) if kind.endswith("_output"):
                self._add_result(item, _result_parts(item))
            case str(kind) if kind.endswith("_call") or kind == "program":
                self._add_other_call(kind.removesuffix("_call"), item)
            case str(kind):
                self._add_message("user", f"[{kind}: {as_json(_details(item))}]")
            case _:
                raise RequestError("an item's type must be a string.")

    def _add_message(self, role: str, content: _Content) -> None:
        self._has_begun |= role == "user"
        if content or role == "user":
            self.messages.append({"role": role, "content": content})

    def _assistant_message(self, part: str) -> Json:
        """The message for a part of an answer. Its reasoning, text and calls come as separate items."""
        self._has_begun, last = True, self.messages[-1] if self.messages else {}
        has_ended = part != "call" and any(
            isinstance(each, dict) and each.get("type") != "reasoning"
            for each in last.get("content", ())[-1:]
        )
        if last.get("role") != "assistant" or has_ended:
            self.messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return self.messages[-1]

    def _add_call(self, item: Json, name: str, arguments: str | Json) -> None:
        """Adds a call, and its result if the provider ran the tool and so has both in one item."""
        call = {"id": _call_id(item), "function": {"name": name, "arguments": arguments}}
        self._assistant_message("call")["tool_calls"].append(call)
        if "call_id" not in item and item["type"] not in _CALLS_WITH_OUTPUT_ITEM:
            self._add_result(item, _result_parts(item))

    def _add_other_call(self, kind: str, item: Json) -> None:
        arguments: str | Json = _details(item, "status", *_RESULT_KEYS)
        if kind == "tool_search":
            arguments = own if isinstance(own := item.get("arguments", {}), str | dict) else as_json(own)
        elif kind in RESPONSES_TOOLS:
            arguments = arguments_of(item)
        self._add_call(item, self._tools.name_of(kind, kind=kind), arguments)

    def _add_result(self, item: Json, content: Any) -> None:
        result = {"role": "tool", "tool_call_id": _call_id(item), "content": content}
        if item["type"] == "tool_search_output" and "call_id" not in item:
            del result["tool_call_id"]
        if isinstance(name := item.get("name"), str):
            result["name"] = self._tools.name_of(name, str(item.get("namespace", "")))
        self.messages.append(result)

    def _update(self, update: _ConfigurationItem) -> None:
        for name, key, fields in ("reasoning", "effort", update.reasoning), ("text", "format", update.text):
            if fields.get(key):
                self.settings[name] = {key: fields[key]}
        tools, change = self._tools, update.tools
        added = dict.fromkeys(chain.from_iterable(map(self._added, change.add + (change.replace or []))))
        removed = chain.from_iterable(map(tools.selected, change.remove))
        if change.replace is not None:
            removed = chain(name for name in tools.names if name not in added)
        self._add_message("system", paragraphs(tools.remove(removed), tools.load(added)))

    def _added(self, entry: _ToolEntry) -> list[str]:
        if entry.definition:
            return self._tools.declare([entry.definition], is_late=True)
        return self._tools.selected(entry.reference)


def _call_id(item: Json) -> Any:
    return item.get("call_id") or item.get("id")


def _details(item: Json, *others: str) -> Json:
    return {name: value for name, value in item.items() if name not in (*_BOOKKEEPING, *others)}


def _result_parts(item: Json) -> list[Any]:
    """The content of a tool's result, from an item that has it."""
    status, found = item.get("status", "completed"), [name for name in _RESULT_KEYS if name in item]
    parts: list[Any] = [text_part("" if found and status == "completed" else f"[Status: {status}]")]
    if not found and item["type"].endswith("_output") and (rest := _details(item, "status")):
        parts.append(rest)
    for name in found:
        is_image = (item["type"], name) == ("image_generation_call", "result")
        value = {"type": "image"} if is_image else item[name]
        parts += ["Error:"] * (name == "error") + (value if isinstance(value, list) else [value])
    return parts
