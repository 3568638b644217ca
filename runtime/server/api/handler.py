"""The interface of an API that runs the model. A new one is a subclass of `ApiHandler` and a line in routes.py."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from typing import Literal

from pydantic_core import from_json

from infc.errors import InfcError
from infc.runtime.generation.request_state import RequestState
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.outputs import Delta, TokenLogprob, Usage
from infc.runtime.requests.request import Request
from infc.runtime.server.api.request_builder import RequestBuilder
from infc.runtime.server.errors import openai_error
from infc.runtime.server.fields.parser import Api
from infc.runtime.server.tools.definitions import ClientTool, InputDecoder

BlockKind = Literal["reasoning", "text", "call"]
_NO_TOOL = ClientTool("")


class ApiHandler(ABC):
    """Translates one HTTP request for the engine, and its answer back. It is made on a worker thread."""

    api: Api
    """Whose rows of the table of fields apply to the body."""
    id_prefix = ""
    ping = b": ping\n\n"
    end_of_stream = b""

    def __init__(self, body: Json, builder: RequestBuilder) -> None:
        builder.read_fields(body, self.api)
        self.builder, self.options, self.codec = builder, builder.options, builder.processor.codec
        self.id, self.created = self.id_prefix + uuid.uuid4().hex, int(time.time())
        self._arrival_time, requests = time.monotonic(), self.parse(body)
        self.states = [RequestState(each, builder.processor, self.options.stream) for each in requests]
        self.num_choices = sum(each.n for each in requests)

    @abstractmethod
    def parse(self, body: Json) -> Sequence[Request]:
        """Makes one request for each prompt with `self.builder`, which has read the common fields already."""

    @abstractmethod
    def delta_events(self, prompt: int, delta: Delta) -> Iterable[Json]:
        """The events that stream a delta of the prompt with this index."""

    @abstractmethod
    def full_response(self, deltas: Sequence[Sequence[Delta]]) -> Json:
        """The body of a response that is not streamed, from all the deltas of each prompt."""

    def start_events(self) -> Iterable[Json]:
        return ()

    def end_events(self) -> Iterable[Json]:
        return ()

    def error_event(self, error: InfcError) -> Json:
        return openai_error(error)

    def encode_event(self, event: Json) -> bytes:
        # Only ASCII, as some clients also split lines at U+2028.
        return f"data: {json.dumps(event)}\n\n".encode()

    def usage(self) -> Usage:
        """The tokens of all prompts and their answers so far."""
        return Usage(*map(sum, zip(*(astuple(state.usage()) for state in self.states), strict=True)))

    def timings(self) -> Json:
        """The response's `timings`. The names from `cache_n` on are llama.cpp's, which chat apps show."""
        usage, now = self.usage(), time.monotonic()
        began = min((state.first_step_time for state in self.states if state.first_step_time), default=now)
        first = min((state.first_token_time for state in self.states if state.first_token_time), default=now)
        last = max(first, *(each.last_token_time for state in self.states for each in state.choices))
        computed = usage.prompt_tokens - usage.cached_tokens
        decoded = usage.completion_tokens - self.num_choices
        figures = {
            "queue_ms": 1000 * (began - self._arrival_time),
            "first_token_ms": 1000 * (first - self._arrival_time),
            "total_ms": 1000 * (now - self._arrival_time),
            "cache_n": usage.cached_tokens,
            "prompt_n": computed,
            "prompt_ms": 1000 * (first - began),
            "prompt_per_second": computed / (first - began) if first > began else 0,
            "predicted_n": usage.completion_tokens,
            "predicted_ms": 1000 * (last - first),
            "predicted_per_second": decoded / (last - first) if last > first else 0,
            "draft_n": usage.drafted_tokens,
            "draft_n_accepted": usage.accepted_tokens,
        }
        return {name: round(value, 2) for name, value in figures.items()}

    def token_label(self, token: int, text: str) -> str:
        """How logprobs name a token."""
        return f"token_id:{token}" if self.options.tokens_as_ids else text

    def logprobs(self, entries: Iterable[TokenLogprob]) -> list[Json]:
        """Logprobs in the format of Chat Completions and Responses."""

        def encode(entry: TokenLogprob) -> Json:
            label = self.token_label(entry.token_id, entry.token)
            return {
                "token": label,
                "logprob": entry.logprob,
                "bytes": [*self.codec.token_bytes(entry.token_id)],
            }

        return [encode(entry) | {"top_logprobs": list(map(encode, entry.top_logprobs))} for entry in entries]


class ChoicesHandler(ApiHandler):
    """The base of OpenAI's two APIs that answer with a list of choices."""

    end_of_stream = b"data: [DONE]\n\n"
    chunk_type: str

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        model = self.builder.model
        return {"id": self.id, "object": kind, "created": self.created, "model": model, "choices": choices}

    def token_ids(self, name: str, tokens: Iterable[int]) -> Json:
        return {name: list(tokens)} if self.options.with_token_ids else {}

    def chunk(self, choice: Json) -> Json:
        chunk = self.envelope(self.chunk_type, [choice])
        if self.options.include_usage:
            chunk["usage"] = None
        elif choice["finish_reason"]:
            chunk["timings"] = self.timings()
        return chunk

    def end_events(self) -> Iterable[Json]:
        return [self.envelope(self.chunk_type, []) | self.totals()] if self.options.include_usage else []

    def totals(self) -> Json:
        usage = self.usage()
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning_tokens,
                "accepted_prediction_tokens": usage.accepted_tokens,
                "rejected_prediction_tokens": usage.drafted_tokens - usage.accepted_tokens,
            },
        }
        return {"usage": counts, "timings": self.timings()}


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
    """The base of the APIs that answer with a list of blocks. A subclass gives a block's start, growth and end."""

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
