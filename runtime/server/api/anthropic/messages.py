"""Anthropic's Messages API."""

from collections.abc import Iterable, Sequence

from infc.errors import InfcError
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.outputs import Delta, TokenLogprob
from infc.runtime.requests.request import Request
from infc.runtime.server.api.anthropic.messages_input import MessagesInput
from infc.runtime.server.api.blocks import BlocksHandler, ContentBlock
from infc.runtime.server.api.request_builder import RequestBuilder
from infc.runtime.server.errors import anthropic_error
from infc.runtime.server.fields.parser import Api

_STOP_REASONS = {None: None, "stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_SIGNATURE = "aW5mYw=="
"""Clients drop a thinking block that has no signature. Nothing checks this one."""


def messages_request(body: Json, builder: RequestBuilder) -> Request:
    input = MessagesInput(body, builder.tools)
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
