"""The routes, and the one place where errors become responses."""

import asyncio
import json
import time
from contextlib import ExitStack
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from infc.errors import InfcError, QueueFull, RequestError
from infc.runtime.async_engine import Answer, AsyncEngine
from infc.runtime.requests import Delta
from infc.runtime.server.completions import CompletionRequest, Json, Transcript

LARGEST_BODY = 16 << 20
_PARSED_AT_ONCE = 1 << 16
"""A larger body is parsed off the event loop."""


def make_app(engine: AsyncEngine) -> web.Application:
    routes = _Routes(engine)
    app = web.Application(client_max_size=LARGEST_BODY, middlewares=[_errors_as_json])
    app.add_routes(
        [
            web.get("/health", routes.health),
            web.get("/v1/models", routes.models),
            web.get("/v1/models/{name:.+}", routes.model),
            web.post("/v1/completions", routes.completions),
        ]
    )
    return app


def _describe(error: InfcError | web.HTTPError) -> tuple[int, Json]:
    if isinstance(error, web.HTTPError):
        status = error.status
        message = {
            404: "There is no such route. This server has /v1/completions, /v1/models and /health.",
            413: f"The body is over {LARGEST_BODY >> 20} MB. Shorten it.",
        }.get(status, f"{error.reason}.")
    else:
        status = 429 if isinstance(error, QueueFull) else 400 if isinstance(error, RequestError) else 503
        message = str(error)
    kind = (
        "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    )
    return status, {"error": {"message": message, "type": kind, "param": None, "code": None}}


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (InfcError, web.HTTPError) as error:
        status, body = _describe(error)
        return web.json_response(body, status=status, headers={"Retry-After": "1"} if status == 429 else None)


def _event(payload: Any) -> bytes:
    return f"data: {json.dumps(payload)}\n\n".encode()


class _Routes:
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine
        self._model = {
            "id": engine.model.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "infc",
            "max_model_len": engine.max_context,
        }

    async def health(self, request: web.Request) -> web.Response:
        if stopped := self._engine.engine.stopped:
            raise InfcError(str(stopped))
        return web.json_response({"status": "ok"})

    async def models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model]})

    async def model(self, request: web.Request) -> web.Response:
        return web.json_response(self._model)

    async def completions(self, request: web.Request) -> web.StreamResponse:
        if (request.content_length or 0) > LARGEST_BODY:
            raise web.HTTPRequestEntityTooLarge(LARGEST_BODY, request.content_length or 0)
        try:
            body = await request.read()
        except web.RequestPayloadError:
            raise RequestError("The body does not match its headers. Check Content-Encoding.") from None
        parse = CompletionRequest.parse
        asked, requests = parse(body) if len(body) < _PARSED_AT_ONCE else await asyncio.to_thread(parse, body)
        transcript = Transcript(self._engine.model.name, requests)
        # However this ends, and above all when the client leaves, the work stops.
        with ExitStack() as started:
            answers = await self._engine.start_all(requests, {}, streamed=bool(asked.stream))
            for answer in answers:
                started.callback(answer.close)
            if asked.stream:
                with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
                return await _stream(request, answers, transcript, with_usage)
            deltas: list[tuple[int, Delta]] = []
            for number, answer in enumerate(answers):
                async for parcel in answer.parcels():
                    deltas += [(number, delta) for delta in parcel]
            return web.json_response(transcript.chunk(deltas) | {"usage": transcript.usage()})


async def _stream(
    request: web.Request, answers: list[Answer], transcript: Transcript, with_usage: bool
) -> web.StreamResponse:
    """One event for each token. Prompts run together, and are sent one after another."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    no_usage_yet = {"usage": None} if with_usage else {}
    try:
        await response.prepare(request)
        try:
            for number, answer in enumerate(answers):
                async for parcel in answer.parcels():
                    chunks = (transcript.chunk([(number, delta)]) | no_usage_yet for delta in parcel)
                    await response.write(b"".join(map(_event, chunks)))
            ending = _event(transcript.chunk([]) | {"usage": transcript.usage()}) if with_usage else b""
        except InfcError as error:
            ending = _event(_describe(error)[1])
        await response.write_eof(ending + b"data: [DONE]\n\n")
    except ConnectionError:
        pass
    return response
