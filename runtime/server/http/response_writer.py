"""One HTTP request's time in the engine, from admission to its last byte."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

from aiohttp import web

from infc.errors import InfcError, RequestError
from infc.runtime.engine import Engine
from infc.runtime.generation.request_state import DeltaOrError
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.outputs import Delta
from infc.runtime.server.accounts.quotas import Reservation
from infc.runtime.server.api.handler import ApiHandler
from infc.runtime.server.errors import ApiError
from infc.runtime.server.http.body_limiter import BodyLimiter
from infc.runtime.server.monitoring.redaction import cause_of

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_FOLDED_AT_ONCE = 256
"""An answer of more tokens and logprobs is folded off the event loop."""
_MOST_BEHIND = 512
"""A request is paused when its reader is this many steps behind, or fewer if its tokens come with logprobs."""
_LOGPROB_BYTES = 700
"""An estimate of one logprob as an object, as a dictionary and as JSON."""


def _put(
    parcels: asyncio.Queue[tuple[int, list[DeltaOrError]]], prompt: int, items: list[DeltaOrError]
) -> None:
    parcels.put_nowait((prompt, items))


class ResponseWriter:
    def __init__(self, engine: Engine, reply: ApiHandler, intake: BodyLimiter, memory: Reservation) -> None:
        self._engine, self.reply, self._intake, self._memory = engine, reply, intake, memory
        self._unfinished = sum(job.request.n for job in reply.jobs)
        self._parcels: asyncio.Queue[tuple[int, list[DeltaOrError]]] = asyncio.Queue()
        alternatives = reply.jobs[0].request.alternatives
        self._logprobs_a_token = 0 if alternatives is None else 1 + alternatives
        self._scored = sum(
            job.request.n * len(job.prompt.tokens) for job in reply.jobs if job.request.prompt_logprobs
        )
        self._last_write, self._is_paused = time.monotonic(), False
        self.outcome = "left"
        """The finish reason, or "error". Until then, ending would mean that the client has left."""
        self.error: tuple[str, str] | None = None
        """Its kind and its cause, for the log."""

    async def run(self, request: web.Request, is_within_share: bool) -> web.StreamResponse:
        """However this ends, and above all when the client leaves, the work stops."""
        jobs = self.reply.jobs
        for number, job in enumerate(jobs):
            job.call_soon = asyncio.get_running_loop().call_soon_threadsafe
            job.on_outputs = partial(_put, self._parcels, number)
            # Logprobs are large, so they are counted as they come.
            job.streamed |= bool(self._logprobs_a_token)
        self._memory.add(self._scored * self._logprobs_a_token * _LOGPROB_BYTES)
        try:
            self._engine.client.submit(jobs, bounded=not is_within_share)
            return await (self._stream(request) if self.reply.streamed else self._whole())
        finally:
            self._tell(self._engine.client.abort)

    def tick(self, ping_seconds: float) -> None:
        behind = self._parcels.qsize() * max(1, self._logprobs_a_token)
        if behind > _MOST_BEHIND * len(self.reply.jobs) and not self._is_paused:
            self._is_paused = True
            self._tell(self._engine.client.pause)
        # No proxy or client must give up on a silent stream.
        if self.reply.streamed and not behind and time.monotonic() - self._last_write >= ping_seconds:
            _put(self._parcels, 0, [])

    def fail(self, error: InfcError) -> None:
        """The work stops at once, and the client gets no more of the answer."""
        self.outcome, self.error = "error", (type(error).__name__, str(error))
        self._tell(self._engine.client.abort)
        while not self._parcels.empty():
            self._parcels.get_nowait()
        _put(self._parcels, 0, [error])

    def _tell(self, order: Callable[..., None]) -> None:
        for job in self.reply.jobs:
            order(job)

    async def _deltas(self) -> AsyncIterator[tuple[int, list[Delta]]]:
        while self._unfinished:
            if self._is_paused and self._parcels.empty():
                self._is_paused = False
                self._tell(self._engine.client.resume)
            prompt, items = await self._parcels.get()
            deltas = [item for item in items if isinstance(item, Delta)]
            for delta in deltas:
                if delta.finish_reason:
                    self._unfinished -= 1
                    self.outcome = self.outcome if self._unfinished else delta.finish_reason
            if deltas or not items:
                yield prompt, deltas
            if items and isinstance(error := items[-1], InfcError):
                # Where the engine quotes a request, it does so after a colon.
                cause = str(error).partition(": ")[0] if isinstance(error, RequestError) else str(error)
                self.outcome, self.error = "error", self.error or (type(error).__name__, cause)
                raise error

    async def _whole(self) -> web.Response:
        gathered: list[list[Delta]] = [[] for _ in self.reply.jobs]
        async for prompt, deltas in self._deltas():
            gathered[prompt] += deltas
            self._memory.add(len(deltas) * self._logprobs_a_token * _LOGPROB_BYTES)

        def fold() -> bytes:
            return json.dumps(self.reply.whole(gathered)).encode()

        size = (sum(map(len, gathered)) + self._scored) * max(1, self._logprobs_a_token)
        body = fold() if size <= _FOLDED_AT_ONCE else await self._intake.work(fold, self.reply.desk.account)
        return web.Response(body=body, content_type="application/json", charset="utf-8")

    def _frames(self, events: Iterable[Json]) -> bytes:
        return b"".join(map(self.reply.frame, events))

    def _events(self, prompt: int, deltas: list[Delta]) -> Iterator[Json]:
        for delta in deltas:
            yield from self.reply.events(prompt, delta)

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        reply, response = self.reply, web.StreamResponse(headers=_STREAM_HEADERS)
        with suppress(ConnectionError):
            await response.prepare(request)
            try:
                await response.write(self._frames(reply.opening()))
                async for prompt, deltas in self._deltas():
                    if self._scored and any(delta.prompt_logprobs for delta in deltas):
                        encode = partial(self._frames, self._events(prompt, deltas))
                        data = await self._intake.work(encode, reply.desk.account)
                    else:
                        data = self._frames(self._events(prompt, deltas)) if deltas else reply.ping
                    if data:
                        self._last_write = time.monotonic()
                        await response.write(data)
                ending = self._frames(reply.ending())
            except ConnectionError:
                raise
            except Exception as error:
                self.outcome, self.error = "error", self.error or (type(error).__name__, cause_of(error))
                ending = reply.frame(reply.failure(ApiError.of(error)))
            await response.write_eof(ending + reply.last_frame)
        return response
