"""OpenAI's Responses API, with no stored state."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

from infc.errors import InfcError
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.outputs import TokenLogprob
from infc.runtime.requests.request import Request
from infc.runtime.server.api.handler import BlocksHandler, ContentBlock
from infc.runtime.server.api.responses_input import ResponsesInput, encode_summary
from infc.runtime.server.errors import status_of
from infc.runtime.server.fields.parser import Api, without_nulls
from infc.runtime.server.tools.builtin import item_fields

_ECHOED = "instructions", "max_output_tokens", "metadata", "reasoning", "text", "tool_choice"


class ResponsesHandler(BlocksHandler):
    api, id_prefix = Api.RESPONSES, "resp_"

    def parse(self, body: Json) -> Sequence[Request]:
        input = ResponsesInput(body, self.builder.tools)
        self.builder.amend(body, input.settings, self.api)
        self._is_summary = input.asks_for_summary
        choice = "none" if self._is_summary else body.get("tool_choice")
        request = self.builder.build_chat(input.messages, choice)
        self._numbers = count()
        self._echo = {
            "tools": [{"type": "function"} | each for each in input.usable_tools],
            "tool_choice": "auto",
            "parallel_tool_calls": request.parallel_tool_calls,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "store": False,
            "truncation": request.truncation,
        } | without_nulls({name: body.get(name) for name in _ECHOED})
        return [request]

    def encode_event(self, event: Json) -> bytes:
        return super().encode_event(event | {"sequence_number": next(self._numbers)})

    def start_events(self) -> Iterable[Json]:
        return [
            {"type": f"response.{name}", "response": self.snapshot()} for name in ("created", "in_progress")
        ]

    def block_started(self, block: ContentBlock) -> Iterable[Json]:
        if self._is_streamed(block):
            yield self._added(block, {} if block.kind == "call" else {"content": []})
            if block.kind != "call":
                yield _event("content_part.added", block, part=self._part(block))

    def block_grew(self, block: ContentBlock, piece: str, logprobs: list[TokenLogprob]) -> Iterable[Json]:
        if self._is_streamed(block):
            more = {"logprobs": self.logprobs(logprobs)} if block.kind == "text" else {}
            yield _content_event("delta", block, delta=piece, **more)

    def block_ended(self, block: ContentBlock) -> Iterable[Json]:
        if not self._is_streamed(block):
            yield self._added(block, {})
        elif _kind(block) == "custom":
            yield _content_event("done", block, input=block.text)
        elif block.kind == "call":
            yield _content_event("done", block, name=block.tool.name, arguments=block.text)
        else:
            part = self._part(block)
            yield _content_event(
                "done", block, **{key: part[key] for key in ("text", "logprobs") if key in part}
            )
            yield _event("content_part.done", block, part=part)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def _is_streamed(self, block: ContentBlock) -> bool:
        """Whether a block has events for its deltas. The others come whole, when they are done."""
        return _kind(block) in _CONTENT_TYPES and not (self._is_summary and block.kind == "text")

    def _added(self, block: ContentBlock, fields: Json) -> Json:
        item = self._item(block) | {"status": "in_progress"} | fields
        return {"type": "response.output_item.added", "output_index": block.index, "item": item}

    def end_events(self) -> Iterable[Json]:
        response = self.snapshot() | {"timings": self.timings()}
        return [{"type": f"response.{response['status']}", "response": response}]

    def error_event(self, error: InfcError) -> Json:
        code = "server_error" if status_of(error) >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return {"type": "response.failed", "response": self.snapshot() | failed}

    def snapshot(self) -> Json:
        reason = self.last.finish_reason if self.last else None
        return self._echo | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.builder.model,
            "status": "incomplete" if reason == "length" else "completed" if reason else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "error": None,
            "output": list(map(self._item, self.blocks)),
            "usage": self._usage() if reason else None,
        }

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _item(self, block: ContentBlock) -> Json:
        head = {"id": _item_id(block), "status": "incomplete" if block.is_truncated else "completed"}
        if block.kind == "call":
            return head | _call(block)
        if self._is_summary and block.kind == "text":
            return head | {"type": "compaction", "encrypted_content": encode_summary(block.text)}
        if block.kind == "text":
            return head | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        return head | {"type": "reasoning", "summary": [], "content": [self._part(block)]}

    def _part(self, block: ContentBlock) -> Json:
        more = {"annotations": [], "logprobs": self.logprobs(block.logprobs)} if block.kind == "text" else {}
        return {"type": _CONTENT_TYPES[block.kind], "text": block.text, **more}


_CONTENT_TYPES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}
_ID_PREFIXES = {
    "reasoning": "rs",
    "text": "msg",
    "function": "fc",
    "custom": "ctc",
    "tool_search": "tsc",
    "shell": "sh",
    "local_shell": "lsh",
    "apply_patch": "apc",
}


def _kind(block: ContentBlock) -> str:
    return block.tool.kind if block.kind == "call" else block.kind


def _item_id(block: ContentBlock) -> str:
    return f"{_ID_PREFIXES[_kind(block)]}_{block.id}"


def _call(block: ContentBlock) -> Json:
    tool, head = block.tool, {"call_id": block.call_id}
    named = head | without_nulls({"name": tool.name, "namespace": tool.namespace})
    if tool.kind == "function":
        return named | {"type": "function_call", "arguments": block.text}
    if tool.kind == "custom":
        return named | {"type": "custom_tool_call", "input": block.text}
    # This item has no status for one that was cut short.
    status = {"status": "in_progress"} if block.is_truncated and tool.kind == "apply_patch" else {}
    return head | {"type": f"{tool.kind}_call"} | item_fields(tool.kind, block.arguments) | status


def _content_event(step: str, block: ContentBlock, /, **fields: Any) -> Json:
    return _event(f"{_CONTENT_TYPES[_kind(block)]}.{step}", block, **fields)


def _event(name: str, block: ContentBlock, /, **fields: Any) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index}
    place |= {} if block.kind == "call" else {"content_index": 0}
    return {"type": f"response.{name}", **place, **fields}
