"""What the APIs have in common on the way out."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import astuple

from infc.runtime.generation.request_state import RequestState
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.outputs import Delta, TokenLogprob, Usage
from infc.runtime.requests.request import Request
from infc.runtime.server.api.request_builder import RequestBuilder
from infc.runtime.server.errors import ApiError
from infc.runtime.server.fields.parser import Api


class ApiHandler(ABC):
    """One HTTP request in one API's terms. It is made off the event loop, as that tokenises its prompts."""

    api: Api
    id_prefix: str
    ping = b": ping\n\n"
    last_frame = b""

    def __init__(self, body: Json, desk: RequestBuilder) -> None:
        desk.read(body, self.api)
        self.streamed, self.with_usage = desk.presentation.stream, desk.presentation.include_usage
        self.id, self.created, self.desk = self.id_prefix + uuid.uuid4().hex, int(time.time()), desk
        self.arrived = time.monotonic()
        self.jobs = [RequestState(request, desk.setting, self.streamed) for request in self.requests(body)]

    @abstractmethod
    def requests(self, body: Json) -> Sequence[Request]:
        """One for each prompt."""

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def events(self, prompt: int, delta: Delta) -> Iterable[Json]: ...

    @abstractmethod
    def ending(self) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self, deltas: Sequence[Sequence[Delta]]) -> Json:
        """From each prompt's deltas."""

    def failure(self, failure: ApiError) -> Json:
        return failure.for_openai()

    def frame(self, event: Json) -> bytes:
        # Only ASCII, as some clients also split lines at U+2028.
        return f"data: {json.dumps(event)}\n\n".encode()

    def usage(self) -> Usage:
        """So far, and of all prompts."""
        usages = [job.usage() for job in self.jobs]
        return Usage(*map(sum, zip(*map(astuple, usages), strict=True)))

    def timings(self) -> Json:
        """The names from `cache_n` on are llama.cpp's, which chat apps show."""
        usage, now = self.usage(), time.monotonic()
        began = min((job.first_step_time for job in self.jobs if job.first_step_time), default=now)
        first = min((job.first_token_time for job in self.jobs if job.first_token_time), default=now)
        last = max(first, *(each.last_token_time for job in self.jobs for each in job.choices))
        computed = usage.prompt_tokens - usage.cached_tokens
        later = usage.completion_tokens - sum(job.request.n for job in self.jobs)
        figures = {
            "queue_ms": 1000 * (began - self.arrived),
            "first_token_ms": 1000 * (first - self.arrived),
            "total_ms": 1000 * (now - self.arrived),
            "cache_n": usage.cached_tokens,
            "prompt_n": computed,
            "prompt_ms": 1000 * (first - began),
            "prompt_per_second": computed / (first - began) if first > began else 0,
            "predicted_n": usage.completion_tokens,
            "predicted_ms": 1000 * (last - first),
            "predicted_per_second": later / (last - first) if last > first else 0,
            "draft_n": usage.drafted_tokens,
            "draft_n_accepted": usage.accepted_tokens,
        }
        return {name: round(value, 2) for name, value in figures.items()}

    def spelling(self, token: int, text: str) -> str:
        """How logprobs name a token."""
        return f"token_id:{token}" if self.desk.presentation.spells_ids else text

    def logprobs(self, entries: Iterable[TokenLogprob]) -> list[Json]:
        """As Chat Completions and Responses have them."""

        def spelled(entry: TokenLogprob) -> Json:
            data = self.desk.setting.codec.token_bytes(entry.token_id)
            return {
                "token": self.spelling(entry.token_id, entry.token),
                "logprob": entry.logprob,
                "bytes": list(data),
            }

        return [
            spelled(entry) | {"top_logprobs": list(map(spelled, entry.top_logprobs))} for entry in entries
        ]


class ChoicesHandler(ApiHandler):
    """OpenAI's two APIs that answer with a list of choices."""

    last_frame = b"data: [DONE]\n\n"
    chunk_kind: str

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.desk.model,
            "choices": choices,
        }

    def token_ids(self, name: str, tokens: Iterable[int]) -> Json:
        return {name: list(tokens)} if self.desk.presentation.with_token_ids else {}

    def chunk(self, choice: Json) -> Json:
        chunk = self.envelope(self.chunk_kind, [choice])
        if self.with_usage:
            chunk["usage"] = None
        elif choice["finish_reason"]:
            chunk["timings"] = self.timings()
        return chunk

    def ending(self) -> Iterable[Json]:
        return [self.envelope(self.chunk_kind, []) | self.totals()] if self.with_usage else []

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
