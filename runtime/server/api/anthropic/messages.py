"""Anthropic's Messages API."""

from collections.abc import Iterable, Sequence

from infc.runtime.requests.conversation import Json
from infc.runtime.requests.outputs import Delta, TokenLogprob
from infc.runtime.requests.request import Request
from infc.runtime.server.api.anthropic.messages_input import MessagesInput
from infc.runtime.server.api.blocks import BlocksHandler, ContentBlock
from infc.runtime.server.api.request_builder import RequestBuilder
from infc.runtime.server.errors import ApiError
from infc.runtime.server.fields.parser import Api

_SIGNATURE = "aW5mYw=="
"""Clients drop thinking that has none. Nothing checks it."""


def messages_request(body: Json, desk: RequestBuilder) -> Request:
    input = MessagesInput(body, desk.toolbox)
    desk.amend(body, input.settings, Api.MESSAGES)
    return desk.request(
        **desk.toolbox.fields(input.messages, input.choice.for_openai()),
        parallel_tool_calls=not input.choice.disable_parallel_tool_use,
        reasoning=False,
        continue_final_message=input.is_continued,
    )


class MessagesHandler(BlocksHandler):
    api = Api.MESSAGES
    id_prefix, ping = "msg_", b'event: ping\ndata: {"type": "ping"}\n\n'

    def requests(self, body: Json) -> Sequence[Request]:
        return [messages_request(body, self.desk)]

    def events(self, prompt: int, delta: Delta) -> Iterable[Json]:
        if self.last is None:
            # It waits for the first token, as only then is the cached share of the prompt known.
            yield {
                "type": "message_start",
                "message": self.so_far() | {"usage": self._usage() | {"output_tokens": 0}},
            }
        yield from super().events(prompt, delta)

    def opened(self, block: ContentBlock) -> Iterable[Json]:
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grown(self, block: ContentBlock, piece: str, logprobs: list[TokenLogprob]) -> Iterable[Json]:
        kind, name = {
            "reasoning": ("thinking_delta", "thinking"),
            "text": ("text_delta", "text"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: piece}}

    def closed(self, block: ContentBlock) -> Iterable[Json]:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def ending(self) -> Iterable[Json]:
        yield {
            "type": "message_delta",
            "delta": self._stop(),
            "usage": self._usage(),
            "timings": self.timings(),
        }
        yield {"type": "message_stop"}

    def failure(self, failure: ApiError) -> Json:
        return failure.for_anthropic()

    def so_far(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.desk.model}
        return head | {"content": list(map(_content, self.blocks)), **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        if not (self.last and self.last.finish_reason):
            return {"stop_reason": None, "stop_sequence": None}
        reason = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}[
            self.last.finish_reason
        ]
        string = self.last.stop_string
        return {"stop_reason": "stop_sequence" if string else reason, "stop_sequence": string}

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
