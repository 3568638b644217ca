"""The base of the APIs that give an answer as a list of content blocks: Anthropic's Messages and OpenAI's Responses."""

import json
import uuid
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from infc.runtime.requests.conversation import Json
from infc.runtime.requests.outputs import Delta, TokenLogprob
from infc.runtime.server.api.handler import ApiHandler
from infc.runtime.server.api.request_builder import RequestBuilder
from infc.runtime.server.tools.custom import InputDecoder
from infc.runtime.server.tools.definitions import ClientTool

BlockKind = Literal["reasoning", "text", "call"]
_NO_TOOL = ClientTool("")


@dataclass
class ContentBlock:
    """A run of reasoning, a run of text, or one tool call."""

    kind: BlockKind
    index: int
    call_id: str | None = None
    tool: ClientTool = _NO_TOOL
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pieces: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    is_truncated: bool = False
    decoder: InputDecoder = field(default_factory=InputDecoder)

    @property
    def text(self) -> str:
        """The content so far. For a call it is the arguments as JSON, or a custom tool's raw input."""
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json:
        """A call's arguments. One that was truncated keeps its finished ones, as in the SDKs' stream helpers."""
        try:
            return from_json(self.text or "{}", allow_partial=True)
        except ValueError:
            return {"arguments": self.text}


class BlocksHandler(ApiHandler):
    """Groups deltas into blocks. A subclass gives the events for a block's start, growth and end."""

    def __init__(self, body: Json, builder: RequestBuilder) -> None:
        super().__init__(body, builder)
        self.blocks: list[ContentBlock] = []
        self.last: Delta | None = None
        self._logprobs: list[TokenLogprob] = []
        """The logprobs of the tokens whose text is still held back."""

    @abstractmethod
    def block_started(self, block: ContentBlock) -> Iterable[Json]: ...

    @abstractmethod
    def block_grew(self, block: ContentBlock, piece: str, logprobs: list[TokenLogprob]) -> Iterable[Json]: ...

    @abstractmethod
    def block_ended(self, block: ContentBlock) -> Iterable[Json]: ...

    @abstractmethod
    def snapshot(self) -> Json:
        """The response as it stands."""

    def delta_events(self, prompt: int, delta: Delta) -> Iterable[Json]:
        self.last = delta
        self._logprobs += delta.logprobs or ()
        if delta.reasoning:
            yield from self._append("reasoning", delta.reasoning)
        if delta.text:
            yield from self._append("text", delta.text)
        for piece in delta.tool_calls:
            yield from self._append("call", piece.arguments, piece.id, piece.name)
        if delta.finish_reason and self.blocks:
            self.blocks[-1].is_truncated = delta.finish_reason == "length"
            yield from self.block_ended(self.blocks[-1])

    def full_response(self, deltas: Sequence[Sequence[Delta]]) -> Json:
        for delta in deltas[0]:
            deque(self.delta_events(0, delta), maxlen=0)
        return self.snapshot() | {"timings": self.timings()}

    def encode_event(self, event: Json) -> bytes:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()

    def _append(
        self, kind: BlockKind, piece: str, call_id: str | None = None, name: str | None = None
    ) -> Iterator[Json]:
        if call_id or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from self.block_ended(self.blocks[-1])
            tool = self.builder.tools[name] if name else _NO_TOOL
            self.blocks.append(ContentBlock(kind, len(self.blocks), call_id, tool))
            yield from self.block_started(self.blocks[-1])
        block = self.blocks[-1]
        if piece := block.decoder.feed(piece) if block.tool.kind == "custom" else piece:
            logprobs, self._logprobs = self._logprobs, []
            block.pieces.append(piece)
            block.logprobs += logprobs
            yield from self.block_grew(block, piece, logprobs)
