"""An answer as a row of blocks that open, grow and close, as Messages and Responses both have it."""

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

Kind = Literal["reasoning", "text", "call"]
_NO_TOOL = ClientTool("")


@dataclass
class ContentBlock:
    kind: Kind
    index: int
    call_id: str | None = None
    tool: ClientTool = _NO_TOOL
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pieces: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    is_cut: bool = False
    decoder: InputDecoder = field(default_factory=InputDecoder)

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON, or a custom tool's raw input."""
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json:
        """A call that was cut keeps its finished arguments, as in the SDKs' stream helpers."""
        try:
            return from_json(self.text or "{}", allow_partial=True)
        except ValueError:
            return {"arguments": self.text}


class BlocksHandler(ApiHandler):
    def __init__(self, body: Json, desk: RequestBuilder) -> None:
        super().__init__(body, desk)
        self.blocks: list[ContentBlock] = []
        self.last: Delta | None = None
        self._logprobs: list[TokenLogprob] = []
        """Of the tokens whose text is still held back."""

    @abstractmethod
    def opened(self, block: ContentBlock) -> Iterable[Json]: ...

    @abstractmethod
    def grown(self, block: ContentBlock, piece: str, logprobs: list[TokenLogprob]) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, block: ContentBlock) -> Iterable[Json]: ...

    @abstractmethod
    def so_far(self) -> Json: ...

    def events(self, prompt: int, delta: Delta) -> Iterable[Json]:
        self.last = delta
        self._logprobs += delta.logprobs or ()
        if delta.reasoning:
            yield from self._add("reasoning", delta.reasoning)
        if delta.text:
            yield from self._add("text", delta.text)
        for piece in delta.tool_calls:
            yield from self._add("call", piece.arguments, piece.id, piece.name)
        if delta.finish_reason and self.blocks:
            self.blocks[-1].is_cut = delta.finish_reason == "length"
            yield from self.closed(self.blocks[-1])

    def whole(self, deltas: Sequence[Sequence[Delta]]) -> Json:
        for delta in deltas[0]:
            deque(self.events(0, delta), maxlen=0)
        return self.so_far() | {"timings": self.timings()}

    def frame(self, event: Json) -> bytes:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()

    def _add(
        self, kind: Kind, piece: str, call_id: str | None = None, name: str | None = None
    ) -> Iterator[Json]:
        if call_id or not self.blocks or self.blocks[-1].kind != kind:
            if self.blocks:
                yield from self.closed(self.blocks[-1])
            tool = self.desk.toolbox[name] if name else _NO_TOOL
            self.blocks.append(ContentBlock(kind, len(self.blocks), call_id, tool))
            yield from self.opened(self.blocks[-1])
        block = self.blocks[-1]
        if piece := block.decoder.feed(piece) if block.tool.kind == "custom" else piece:
            logprobs, self._logprobs = self._logprobs, []
            block.pieces.append(piece)
            block.logprobs += logprobs
            yield from self.grown(block, piece, logprobs)
