"""Submits one HTTP request's prompts to the engine, and writes the answer as a stream or as one JSON body."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from functools import partial

from aiohttp import web

from infc.errors import InfcError
from infc.runtime.core.client import EngineClient
from infc.runtime.generation.request_state import DeltaOrError
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.outputs import Delta
from infc.runtime.server.accounts import Reservation
from infc.runtime.server.api.handler import ApiHandler
from infc.runtime.server.errors import LoggedError, public_error, redact
from infc.runtime.server.http.limits import BodyLimiter

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_MAX_INLINE_ENTRIES = 256
"""A response of more tokens and logprobs is encoded off the event loop."""
_MAX_STEPS_BEHIND = 512
"""A request is paused when its client is this many steps behind, or fewer if its tokens come with logprobs."""
_LOGPROB_BYTES = 700
"""An estimate of one logprob as an object, as a dictionary and as JSON."""
_OutputQueue = asyncio.Queue[tuple[int, list[DeltaOrError]]]
"""Each step's outputs, with the index of their prompt. An empty list asks for a ping."""


def _put(outputs: _OutputQueue, prompt: int, items: list[DeltaOrError]) -> None:
    outputs.put_nowait((prompt, items))


class ResponseWriter:
    """Runs the requests of an `ApiHandler`, at the pace at which its client reads."""

    def __init__(
        self, engine: EngineClient, handler: ApiHandler, limiter: BodyLimiter, memory: Reservation
    ) -> None:
        self._engine, self.handler, self._memory = engine, handler, memory
        self._run_in_thread = partial(limiter.run_in_thread, account=memory.account)
        self._outputs = _OutputQueue()
        alternatives = handler.states[0].request.alternatives
        self._logprobs_per_token = 0 if alternatives is None else 1 + alternatives
        self._scored_tokens = sum(
            each.request.n * len(each.prompt.tokens)
            for each in handler.states
            if each.request.prompt_logprobs
        )
        self._last_write, self._is_paused = time.monotonic(), False
        self.finish_reason = "left"
        """For the log. If the request ends before its last choice does, the client has left."""
        self.error: LoggedError | None = None

    async def run(self, request: web.Request, is_within_share: bool) -> web.StreamResponse:
        """Writes the response. However this ends, and above all when the client leaves, the engine's work stops."""
        for prompt, state in enumerate(self.handler.states):
            state.call_soon = asyncio.get_running_loop().call_soon_threadsafe
            state.on_outputs = partial(_put, self._outputs, prompt)
            # Logprobs are large, so they are counted as they come.
            state.streamed |= bool(self._logprobs_per_token)
        self._memory.add(self._scored_tokens * self._logprobs_per_token * _LOGPROB_BYTES)
        try:
            self._engine.submit(self.handler.states, bounded=not is_within_share)
            return await (self._stream(request) if self.handler.options.stream else self._full_response())
        finally:
            self._for_each_state(self._engine.abort)

    def tick(self, ping_seconds: float) -> None:
        behind = self._outputs.qsize() * max(1, self._logprobs_per_token)
        if behind > _MAX_STEPS_BEHIND * len(self.handler.states) and not self._is_paused:
            self._is_paused = True
            self._for_each_state(self._engine.pause)
        # No proxy or client must give up on a silent stream.
        if self.handler.options.stream and not behind and time.monotonic() - self._last_write >= ping_seconds:
            _put(self._outputs, 0, [])

    def fail(self, error: InfcError) -> None:
        """Stops the work at once. The client gets no more of the answer."""
        self.error = redact(error)
        self._for_each_state(self._engine.abort)
        while not self._outputs.empty():
            self._outputs.get_nowait()
        _put(self._outputs, 0, [error])

    def _for_each_state(self, action: Callable[..., None]) -> None:
        for state in self.handler.states:
            action(state)

    async def _deltas(self) -> AsyncIterator[tuple[int, list[Delta]]]:
        unfinished = self.handler.num_choices
        while unfinished:
            if self._is_paused and self._outputs.empty():
                self._is_paused = False
                self._for_each_state(self._engine.resume)
            prompt, items = await self._outputs.get()
            deltas = [item for item in items if isinstance(item, Delta)]
            for delta in deltas:
                if delta.finish_reason and not (unfinished := unfinished - 1):
                    self.finish_reason = delta.finish_reason
            if deltas or not items:
                yield prompt, deltas
            if items and isinstance(error := items[-1], InfcError):
                self.error = self.error or redact(error)
                raise error

    async def _full_response(self) -> web.Response:
        by_prompt: list[list[Delta]] = [[] for _ in self.handler.states]
        async for prompt, deltas in self._deltas():
            by_prompt[prompt] += deltas
            self._memory.add(len(deltas) * self._logprobs_per_token * _LOGPROB_BYTES)

        def encode() -> bytes:
            return json.dumps(self.handler.full_response(by_prompt)).encode()

        entries = (sum(map(len, by_prompt)) + self._scored_tokens) * max(1, self._logprobs_per_token)
        body = encode() if entries <= _MAX_INLINE_ENTRIES else await self._run_in_thread(encode)
        return web.Response(body=body, content_type="application/json", charset="utf-8")

    def _encode(self, events: Iterable[Json]) -> bytes:
        return b"".join(map(self.handler.encode_event, events))

    def _encode_deltas(self, prompt: int, deltas: list[Delta]) -> bytes:
        return self._encode(event for delta in deltas for event in self.handler.delta_events(prompt, delta))

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        handler, response = self.handler, web.StreamResponse(headers=_STREAM_HEADERS)
        with suppress(ConnectionError):
            await response.prepare(request)
            try:
                await response.write(self._encode(handler.start_events()))
                async for prompt, deltas in self._deltas():
                    if self._scored_tokens and any(delta.prompt_logprobs for delta in deltas):
                        data = await self._run_in_thread(partial(self._encode_deltas, prompt, deltas))
                    else:
                        data = self._encode_deltas(prompt, deltas) if deltas else handler.ping
                    if data:
                        self._last_write = time.monotonic()
                        await response.write(data)
                ending = self._encode(handler.end_events())
            except ConnectionError:
                raise
            except Exception as error:
                self.error = self.error or redact(error)
                ending = handler.encode_event(handler.error_event(public_error(error)))
            await response.write_eof(ending + handler.end_of_stream)
        return response
