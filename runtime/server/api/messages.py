"""Anthropic's Messages API."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from infc.errors import InfcError
from infc.runtime.chat.rendering.content import ENCRYPTED_REASONING, as_json, summary_note
from infc.runtime.requests.client_text import text_part
from infc.runtime.requests.conversation import MAX_MESSAGES, Json
from infc.runtime.requests.outputs import Delta, TokenLogprob
from infc.runtime.requests.request import Request
from infc.runtime.server.api.handler import BlocksHandler, ContentBlock
from infc.runtime.server.api.request_builder import RequestBuilder
from infc.runtime.server.errors import anthropic_error
from infc.runtime.server.fields.parser import Api, BodyModel, without_nulls
from infc.runtime.server.tools.definitions import ToolList
from infc.runtime.server.tools.registry import ToolRegistry

_BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code starts its system prompt with this line, which differs in each request."""
_MAX_BLOCKS = 30_000
_ERROR = re.compile(r"\W*(tool_use_)?error", re.IGNORECASE)
_STOP_REASONS = {None: None, "stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "aW5mYw=="
"""Clients drop a thinking block that has no signature. Nothing checks this one."""


def _as_blocks(content: Any) -> Any:
    return [text_part(content)] if isinstance(content, str) else content


_Blocks = Annotated[list[Json], Field(fail_fast=True), BeforeValidator(_as_blocks)]


class _AnthropicMessage(BodyModel):
    role: Literal["user", "assistant", "system"]
    content: _Blocks
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: Json = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _may_have_only_settings(cls, turn: Any) -> Any:
        return {"content": ""} | turn if isinstance(turn, dict) and turn.get("output_config") else turn


class _AnthropicToolChoice(BodyModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_openai(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "name": self.name}
        return "required" if self.type == "any" else self.type


class _MessagesRequest(BodyModel):
    messages: list[_AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: _Blocks = Field(default_factory=list)
    tools: ToolList = Field(default_factory=list)
    tool_choice: _AnthropicToolChoice = Field(default_factory=_AnthropicToolChoice)

    @field_validator("system")
    @classmethod
    def _without_billing_header(cls, system: list[Json]) -> list[Json]:
        match system:
            case [{"type": "text", "text": str(text)}, *rest] if text.startswith(_BILLING_HEADER):
                return [text_part(text.partition("\n")[2]), *rest]
        return system

    @field_validator("messages")
    @classmethod
    def _check_block_count(cls, turns: list[_AnthropicMessage]) -> list[_AnthropicMessage]:
        if sum(len(turn.content) for turn in turns) > _MAX_BLOCKS:
            raise ValueError(f"there are over {_MAX_BLOCKS:,} blocks")
        return turns


class _ToolUseBlock(BodyModel):
    id: str
    name: str
    input: Any = None
    server_name: str | None = None
    toolset_name: str | None = None


class _ToolResultBlock(BodyModel):
    tool_use_id: str
    content: Any = ""
    is_error: bool = False
    status: str = "completed"


class _CompactionBlock(BodyModel):
    content: str = ""
    tool_changes: _Blocks = Field(default_factory=list)


class _MessagesInput:
    """The conversation of a Messages request, as `messages` in the format of Chat Completions."""

    def __init__(self, body: Json, tools: ToolRegistry) -> None:
        parsed, self._tools = _MessagesRequest.parse(body), tools
        # Any of the client's tools may be the one that finds the others, unless the provider was to do that.
        types = (str(tool.get("type")) for tool in parsed.tools)
        tools.can_defer = not any(each.startswith("tool_search_tool") for each in types)
        tools.declare(parsed.tools)
        self.choice = parsed.tool_choice
        self.settings: dict[str, Json] = {}
        """What system messages have changed in the body's `output_config`."""
        system = {"role": "system", "content": parsed.system}
        self.messages: list[Json] = [system] if _has_content(parsed.system) else []
        for turn in parsed.messages:
            if turn.output_config:
                self.settings["output_config"] = without_nulls(turn.output_config)
        turns = _since_summary(parsed.messages)
        last_user = max((number for number, turn in enumerate(turns) if turn.role == "user"), default=-1)
        for number, turn in enumerate(turns):
            is_cleared = turn.clear_at == "next_user_message" and number < last_user
            blocks = [each for each in turn.content if not (is_cleared and each.get("type") == "text")]
            self._read_turn(turn.role, blocks)
        last = self.messages[-1] if self.messages else {}
        is_begun = last.get("role") == "assistant" and not last["tool_calls"]
        self.is_continued = is_begun and any(each.get("text") for each in last["content"])
        if is_begun and not _has_content(last["content"]):
            del self.messages[-1]

    def _read_turn(self, role: str, blocks: list[Json]) -> None:
        """Adds a turn. One of the assistant makes several messages if the provider ran tools within it."""
        message: Json | None = None
        for block in blocks or [text_part("")] * (role != "system"):
            kind = str(block.get("type"))
            if kind.endswith("tool_result"):
                self.messages.append(self._result(_ToolResultBlock.parse(block)))
                message = None
            elif kind != "compaction":
                if not message:
                    self.messages.append(message := {"role": role, "content": [], "tool_calls": []})
                if kind.endswith("tool_use"):
                    message["tool_calls"].append(self._call(_ToolUseBlock.parse(block)))
                else:
                    message["content"].append(self._part(block))

    def _call(self, use: _ToolUseBlock) -> Json:
        name = self._tools.name_of(use.name, use.server_name or use.toolset_name)
        arguments = use.input if isinstance(use.input, dict | str | None) else as_json(use.input)
        return {"id": use.id, "function": {"name": name, "arguments": arguments}}

    def _result(self, result: _ToolResultBlock) -> Json:
        match result.content:
            case {"tool_references": [*parts]} | [*parts]:
                parts = list(map(self._part, parts))
            case _:
                parts = [text_part(result.content) if isinstance(result.content, str) else result.content]
        start = parts[0].get("text") if parts and isinstance(parts[0], dict) else ""
        note = "[Still running.] " * (result.status == "running")
        if (result.is_error or result.status == "failed") and not _ERROR.match(str(start)):
            note = "Error: "
        return {"role": "tool", "tool_call_id": result.tool_use_id, "content": [text_part(note), *parts]}

    def _part(self, block: Any) -> Any:
        """A block as a part of a message's content. Those that `ContentReader` knows stay as they are."""
        tools = self._tools
        match block:
            case {"type": "redacted_thinking"}:
                return {"type": "thinking", "thinking": ENCRYPTED_REASONING}
            case {"type": "tool_reference", "tool_name": name}:
                missing = f"[The tool {name} was found, but the request does not define it.]"
                text = tools.load(tools.selected({"name": name})) or missing
            case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": dict(tool)}}:
                text = tools.load(tools.declare([tool], is_late=True))
            case {"type": "tool_addition", "tool": dict(reference)}:
                text = tools.load(tools.selected(reference))
            case {"type": "tool_removal", "tool": dict(reference)}:
                text = tools.remove(tools.selected(reference))
            case {"type": "mcp_tool_listing" | "fallback"}:
                text = ""
            case _:
                return block
        return text_part(text or f"[{as_json(block)}]")


def _since_summary(turns: list[_AnthropicMessage]) -> list[_AnthropicMessage]:
    """The turns from the last compaction on, which replaces all before it. One with no content had failed."""
    for number, turn in reversed(list(enumerate(turns))):
        for place, block in reversed(list(enumerate(turn.content))):
            if block.get("type") == "compaction" and (own := _CompactionBlock.parse(block)).content:
                content = [text_part(summary_note(own.content)), *own.tool_changes]
                summary = _AnthropicMessage(role="user", content=content)
                rest = turn.model_copy(update={"content": turn.content[place + 1 :]})
                return [summary, *[rest] * bool(rest.content), *turns[number + 1 :]]
    return turns


def _has_content(blocks: list[Json]) -> bool:
    return any((block.get("type"), block.get("text")) != ("text", "") for block in blocks)


def messages_request(body: Json, builder: RequestBuilder) -> Request:
    input = _MessagesInput(body, builder.tools)
    builder.amend(body, input.settings, Api.MESSAGES)
    return builder.build_chat(
        input.messages,
        input.choice.for_openai(),
        parallel_tool_calls=not input.choice.disable_parallel_tool_use,
        reasoning=False,
        continue_final_message=input.is_continued,
    )


class MessagesHandler(BlocksHandler):
    api = Api.MESSAGES
    id_prefix, ping = "msg_", b'event: ping\ndata: {"type": "ping"}\n\n'

    def parse(self, body: Json) -> Sequence[Request]:
        return [messages_request(body, self.builder)]

    def delta_events(self, prompt: int, delta: Delta) -> Iterable[Json]:
        if self.last is None:
            # It waits for the first token, as only then is the cached share of the prompt known.
            message = self.snapshot() | {"usage": self._usage() | {"output_tokens": 0}}
            yield {"type": "message_start", "message": message}
        yield from super().delta_events(prompt, delta)

    def block_started(self, block: ContentBlock) -> Iterable[Json]:
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def block_grew(self, block: ContentBlock, piece: str, logprobs: list[TokenLogprob]) -> Iterable[Json]:
        kind, name = {
            "reasoning": ("thinking_delta", "thinking"),
            "text": ("text_delta", "text"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: piece}}

    def block_ended(self, block: ContentBlock) -> Iterable[Json]:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def end_events(self) -> Iterable[Json]:
        totals = {"usage": self._usage(), "timings": self.timings()}
        yield {"type": "message_delta", "delta": self._stop(), **totals}
        yield {"type": "message_stop"}

    def error_event(self, error: InfcError) -> Json:
        return anthropic_error(error)

    def snapshot(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.builder.model}
        return head | {"content": list(map(_content, self.blocks)), **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        reason, string = (self.last.finish_reason, self.last.stop_string) if self.last else (None, None)
        return {"stop_reason": "stop_sequence" if string else _STOP_REASONS[reason], "stop_sequence": string}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _content(block: ContentBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.tool.name, "input": block.arguments}
