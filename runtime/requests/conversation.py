"""Messages and tools, in the shape of OpenAI's Chat Completions, which chat templates also use."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field, model_validator

from infc.runtime.requests.client_text import (
    TEXT_TYPES,
    joined,
    parse_lenient_json,
    refuse_misspelled,
    text_part,
    whole_characters,
)

Json = dict[str, Any]
MAX_MESSAGES, MAX_TOOLS = 10_000, 512
MAX_SCHEMA_DEPTH, MAX_SCHEMA_VALUES, MAX_OBJECT_KEYS = 64, 20_000, 400

SYSTEM_ROLES = "system", "developer"
ROLES = *SYSTEM_ROLES, "user", "assistant", "tool"
REASONING_KEYS = "reasoning", "reasoning_content", "thinking", "thought", "thoughts", "tool_plan"
"""Templates know a message's reasoning by these names."""
SCHEMA_KEYS = AliasChoices("parameters", "input_schema", "inputSchema")
_ARGUMENT_KEYS = "arguments", "args", "parameters", "input"
_THOUGHT_TYPES = "thinking", "reasoning"
_NEEDED_KEYS = "role", "content", "tool_calls", "tool_call_id"
_OTHER_KEYS = (
    *REASONING_KEYS,
    *("name", "tool_name", "function_call", "refusal", "audio", "images", "id", "annotations"),
    *("reasoning_details", "reasoning_text", "reasoning_items", "thinking_blocks"),
)
"""Keys of a message that real clients send."""


def _bounded(schema: Json) -> Json:
    level: list[Any] = [schema]
    values = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = [each.values() if isinstance(each, dict) else each for each in level]
        if (values := values + sum(map(len, inner))) > MAX_SCHEMA_VALUES:
            raise ValueError(f"the schema has over {MAX_SCHEMA_VALUES:,} values")
        if any(isinstance(each, dict) and len(each) > MAX_OBJECT_KEYS for each in level):
            raise ValueError(f"the schema has an object with over {MAX_OBJECT_KEYS} properties")
        if not (level := [value for each in inner for value in each if isinstance(value, dict | list)]):
            return schema
    raise ValueError(f"the schema is nested over {MAX_SCHEMA_DEPTH} levels deep")


Schema = Annotated[Json, AfterValidator(_bounded)]


class _ConversationModel(BaseModel):
    model_config = ConfigDict(defer_build=True)


class _FunctionCall(_ConversationModel):
    name: str
    arguments: str | Json | None = Field(None, validation_alias=AliasChoices(*_ARGUMENT_KEYS))

    @model_validator(mode="before")
    @classmethod
    def _is_spelled_right(cls, fields: Any) -> Any:
        return refuse_misspelled(fields, _ARGUMENT_KEYS)

    def parsed(self) -> Json:
        """The arguments as an object. Anything else, such as a call that was cut short, is kept as text in one."""
        if not isinstance(self.arguments, str):
            return self.arguments or {}
        try:
            value = parse_lenient_json(whole_characters(self.arguments).strip().encode() or b"{}")
        except ValueError:
            value = None
        return value if isinstance(value, dict) else {"arguments": self.arguments}


class MessageToolCall(_ConversationModel):
    id: str | None = None
    function: _FunctionCall

    @model_validator(mode="before")
    @classmethod
    def _may_be_flat(cls, call: Any) -> Any:
        match call:
            case {"custom": {"name": name, "input": text}}:
                return {**call, "function": {"name": name, "arguments": {"input": text}}}
        return {"function": call} | call if isinstance(call, dict) else call


class Message(_ConversationModel):
    """One message of a conversation. Keys beyond these go to the template as they are."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    role: str
    content: str | list[Any] = ""
    """A text, or parts as `ContentReader` reads them."""
    reasoning: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoningContent")
    )
    tool_calls: list[MessageToolCall] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        if not message.keys() & {"content", "tool_calls", "function_call", "tools"}:
            texts = (key for key, value in message.items() if value and isinstance(value, str | list))
            if key := next((key for key in texts if key not in (*_NEEDED_KEYS, *_OTHER_KEYS)), None):
                raise ValueError(
                    f"this message has {str(key)[:40]!r} and no content. Put its text in 'content'"
                )
        refuse_misspelled(message, _NEEDED_KEYS, _OTHER_KEYS)
        fields = {name: value for name, value in message.items() if value is not None}
        if fields.get("role") == "function":
            fields["role"] = "tool"
        if (call := fields.pop("function_call", None)) and not fields.get("tool_calls"):
            fields["tool_calls"] = [call]
        content = _checked_content(fields.get("content", ""), fields.get("role") == "tool")
        # These keys hold content too. `images` is Ollama's.
        more = [{"type": "refusal", "refusal": refusal}] if (refusal := fields.pop("refusal", None)) else []
        more += [
            {"type": kind} for key, kind in (("audio", "audio"), ("images", "image")) if fields.pop(key, None)
        ]
        return fields | {"content": [*parts_of(content), *more] if more else content}

    def for_template(self, read: Callable[[Any], str]) -> Json:
        """The message as chat templates expect it, with `read` turning content into text. Empty keys are left out."""
        parts, thoughts = [], []
        for part in parts_of(self.content):
            if self.role == "assistant" and isinstance(part, dict) and part.get("type") in _THOUGHT_TYPES:
                thoughts.append(read(part.get(part["type"]) or part.get("text")))
            else:
                parts.append(part)
        extra = self.model_extra or {}
        message = {**extra, "role": self.role, "content": read(parts)}
        if reasoning := self.reasoning_content or self.reasoning or joined(thoughts) or extra.get("thinking"):
            message |= dict.fromkeys(REASONING_KEYS, str(reasoning))
        if self.tool_calls:
            message["tool_calls"] = [
                template_call(call.id or "", call.function.name, call.function.parsed())
                for call in self.tool_calls
            ]
        if self.role == "tool":
            message["tool_call_id"] = self.tool_call_id or ""
        return message

    @model_validator(mode="after")
    def _only_the_assistant_calls(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only a message of the assistant can have tool_calls")
        return self


def template_call(id: str, name: str, arguments: Json) -> Json:
    """A tool call as chat templates expect it."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parts_of(content: str | list[Any]) -> list[Any]:
    return content if isinstance(content, list) else [text_part(content)]


def _checked_content(content: Any, is_result: bool) -> str | list[Any]:
    """Validates a message's content. A tool's result may also be any JSON object or list."""
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    typed = [isinstance(part, dict) and isinstance(part.get("type"), str) for part in parts]
    if is_result and isinstance(content, dict | list):
        return parts if any(typed) or not parts else json.dumps(content, ensure_ascii=False, default=str)
    if not (all(typed) and isinstance(content, list)):
        raise ValueError("content must be a string, or a list of parts that each have a type")
    if any(part["type"] in TEXT_TYPES and not isinstance(part.get("text"), str) for part in parts):
        raise ValueError("a text part needs a string as its text")
    return parts


class Tool(_ConversationModel):
    """A function that the model may call. Its fields may be flat, or under `function` as OpenAI has them."""

    name: str = Field(pattern=r"^[\w.:/@-]{1,128}$")
    description: str | None = None
    parameters: Schema | None = Field(None, validation_alias=SCHEMA_KEYS)
    strict: bool | None = None
    shown_parameters: Schema | None = None
    """What the prompt has in place of `parameters`, where those hold a pattern that is not fit to read."""
    deferred: bool = False
    """Whether it is left out of the prompt's list of tools. It can still be called."""

    @model_validator(mode="before")
    @classmethod
    def _unwrapped(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and (kind := tool.get("type", "function")) != "function":
            raise ValueError(f"{str(kind)[:40]} tools are not supported, only functions")
        return tool.get("function", tool) if isinstance(tool, dict) else tool

    @property
    def schema_of_arguments(self) -> Json:
        return self.parameters or {"type": "object", "properties": {}}

    def for_template(self) -> Json:
        function = {"name": self.name, "description": self.description or ""}
        return {
            "type": "function",
            "function": function | {"parameters": self.shown_parameters or self.schema_of_arguments},
        }


class ToolChoice(_ConversationModel):
    """Which tools may or must be called. It is read from a mode alone, or from any of OpenAI's objects."""

    mode: Literal["auto", "none", "required"]
    names: list[str] | None = None
    """The tools that may be called, if not all."""
    once: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_openai(cls, choice: Any) -> Any:
        def name_of(tool: Any) -> Any:
            inner = tool.get("function", tool) if isinstance(tool, dict) else None
            return inner.get("name") if isinstance(inner, dict) else None

        match choice:
            case str():
                return {"mode": choice}
            case {"type": "function"}:
                return {"mode": "required", "names": [name_of(choice)], "once": True}
            case {"allowed_tools": {"mode": mode, "tools": [*tools]}} | {"mode": mode, "tools": [*tools]}:
                return {"mode": mode, "names": list(filter(None, map(name_of, tools)))}
            case {"type": kind}:
                raise ValueError(f"choosing a {str(kind)[:40]} tool is not supported, only a function")
        return choice

    def allowed(self, tools: Sequence[Tool]) -> list[Tool]:
        """The tools that may be called. Of several with one name, the last counts."""
        by_name = {tool.name: tool for tool in tools if self.names is None or tool.name in self.names}
        return [] if self.mode == "none" else list(by_name.values())

    def check(self, tools: Sequence[Tool]) -> None:
        if unknown := set(self.names or ()).difference(tool.name for tool in tools):
            raise ValueError(f"tool_choice names {min(unknown)[:128]!r}, which is not among the tools")
        if self.mode == "required" and not self.allowed(tools):
            raise ValueError("tool_choice requires a call, and there are no tools")


@dataclass(frozen=True)
class CallDelta:
    """A piece of a call. The first has the id and the name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON, unless the answer was cut short."""


def fold_calls(pieces: Iterable[CallDelta]) -> list[ToolCall]:
    calls: dict[int, list[CallDelta]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return [
        ToolCall(each[0].id or "", each[0].name or "", "".join(piece.arguments for piece in each))
        for each in calls.values()
    ]
