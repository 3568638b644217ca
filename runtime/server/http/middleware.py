"""Checks every HTTP request's origin, key and quotas, turns its errors into responses, and logs and counts it."""

import asyncio
import json
import logging
import re
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from infc.errors import InfcError
from infc.host.processor import usable_memory
from infc.runtime.server.accounts import Account, Quota, Reservation
from infc.runtime.server.config import ServerConfig
from infc.runtime.server.errors import HttpError, LoggedError, error_response, public_error, redact
from infc.runtime.server.http.limits import MAX_BODY_BYTES, MAX_HEADER_BYTES, ConnectionLimiter
from infc.runtime.server.http.origins import OriginPolicy
from infc.runtime.server.http.response_writer import ResponseWriter
from infc.runtime.timeouts import Timeout

_CLIENT_CLOSED_REQUEST = 499
Endpoint = Callable[..., Awaitable[web.StreamResponse]]
"""Takes the `Server` and the HTTP request."""
_MAX_MEMORY, _SMALL_BODY = 1 << 30, 64 << 10


def _printable(name: str) -> str:
    return re.sub(r"[^\w./-]", "?", name[:40], flags=re.ASCII)


@dataclass(eq=False)
class RequestContext:
    """What the middleware and the endpoint both know of a request. `CONTEXT` has that of the running task."""

    route: str
    needs_key: bool
    id: str = field(default_factory=lambda: f"req_{uuid.uuid4().hex[:16]}")
    start_time: float = field(default_factory=time.monotonic)
    account: Account | None = None
    secret: str = field(default="", repr=False)
    memory: Reservation = field(init=False)
    cancel_scope: asyncio.Timeout = field(init=False)
    """The endpoint runs within it, so that it can be interrupted wherever it waits."""
    interruption: InfcError | None = None
    upload: Timeout | None = None
    """The time limit for the body, while that is being read."""
    ignored_tools: Collection[str] = ()
    writer: ResponseWriter | None = None
    error: LoggedError | None = None

    def interrupt(self, error: InfcError) -> None:
        if self.interruption:
            return
        self.interruption = error
        if self.writer:
            self.writer.fail(error)
        # A stream has sent its status, so it ends with an error event.
        if not (self.writer and self.writer.handler.options.stream):
            self.cancel_scope.reschedule(0)

    def log_line(self, status: int) -> str:
        """The request's line in the access log, which never has a user's text."""
        fields: dict[str, object] = {"status": status, "route": self.route, "id": self.id}
        if self.account:
            fields["key"] = self.account.label
        if self.writer and (status in (200, _CLIENT_CLOSED_REQUEST) or self.writer.error):
            fields |= _generation_fields(self.writer)
        if self.ignored_tools:
            fields["ignored_tools"] = ",".join(sorted(map(_printable, self.ignored_tools))[:8])
        if error := (self.writer and self.writer.error) or self.error:
            fields["error"], fields["cause"] = error.kind, json.dumps(error.cause)
        fields["ms"] = round(1000 * (time.monotonic() - self.start_time))
        return " ".join(f"{name}={value}" for name, value in fields.items())


CONTEXT: ContextVar[RequestContext] = ContextVar("context")


def _generation_fields(writer: ResponseWriter) -> dict[str, object]:
    handler = writer.handler
    usage, timings, state = handler.usage(), handler.timings(), handler.states[0]
    fields: dict[str, object] = {"prompt": usage.prompt_tokens, "cached": usage.cached_tokens}
    if state.request.messages and usage.cached_tokens:
        tokens, ends = state.prompt.tokens, handler.codec.stop_tokens
        turn, turns = (1 + sum(map(each.count, ends)) for each in (tokens[: usage.cached_tokens], tokens))
        fields["left_cache_in_turn"] = f"{turn}/{turns}"
    fields |= {"answer": usage.completion_tokens, "end": "error" if writer.error else writer.finish_reason}
    return fields | {name: round(timings[name]) for name in ("queue_ms", "first_token_ms")}


@dataclass(frozen=True)
class ApiRoute:
    """A line of the table in routes.py. The defaults are the safe ones, and apply to unknown paths too."""

    method: str
    path: str
    endpoint: Endpoint
    needs_key: bool = True
    logs_success: bool = True
    is_listed: bool = True
    """Whether the error for an unknown path names it."""


class Middleware:
    """Wraps every request, whether or not it has a route."""

    def __init__(
        self,
        config: ServerConfig,
        connections: ConnectionLimiter,
        routes: Mapping[Any, ApiRoute],
        is_loopback: bool,
    ) -> None:
        """`routes` has each route by the handler that aiohttp knows it by."""
        self._routes = routes
        self._config, self._keyring, self._connections = config, config.keyring, connections
        self._origins = OriginPolicy(config, is_loopback)
        # Even at twice its size, some connections are idle, and can make room for new ones.
        limit = max(1, connections.limit * 9 // 20)
        self._requests = Quota(f"{limit:,} open HTTP requests", limit, self._keyring)
        size = config.request_memory or min(_MAX_MEMORY, usable_memory() // 8)
        self._memory = Quota(
            f"{size >> 20} MB of open requests and answers", size, self._keyring, MAX_BODY_BYTES
        )
        self.running: set[RequestContext] = set()
        """The requests whose endpoints are running."""
        self.responses: Counter[tuple[str, ...]] = Counter()
        """How many responses there have been, by route and status."""

    @web.middleware
    async def handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource, route = request.match_info.route.resource, self._routes.get(request.match_info.handler)
        context = RequestContext(resource.canonical if resource else "other", not route or route.needs_key)
        CONTEXT.set(context)
        self._connections.begin_request(request)
        status = _CLIENT_CLOSED_REQUEST
        try:
            response = await self._respond(request, context, handler)
            status = response.status
            return response
        finally:
            self._connections.end_request(request)
            self.responses[context.route, str(status)] += 1
            if context.account:
                context.account.usage.responses[context.route, str(status)] += 1
            if status != 200 or not route or route.logs_success:
                logging.getLogger("infc.requests").info(context.log_line(status))
            # An idle connection's callbacks can keep this context.
            context.writer, context.ignored_tools = None, ()

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if context := CONTEXT.get(None):
            response.headers.update({"x-request-id": context.id, "request-id": context.id})
        response.headers["X-Content-Type-Options"] = "nosniff"
        # A cache in front of the server knows nothing of `x-api-key`.
        response.headers.setdefault("Cache-Control", "no-store")
        if self._origins.cors:
            response.headers["Vary"] = "Origin"
        if origin := self._origins.allowed_origin(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, x-request-id, request-id"

    def tick(self) -> None:
        self._reload_keys_if_stale()
        for context in self.running:
            if context.writer:
                context.writer.tick(self._config.ping_seconds)
            elif context.upload and context.upload.has_passed():
                context.interrupt(
                    HttpError(408, f"The body did not arrive within {context.upload.limit:g} seconds.")
                )

    def _reload_keys_if_stale(self) -> None:
        keyring = self._keyring
        if not keyring.is_stale:
            return
        try:
            keyring.reload()
        except Exception as error:
            logging.getLogger("infc").warning("The keys stay as they were. %s", error)
            return
        logging.getLogger("infc").warning("Read the keys again. There are %d.", len(keyring))
        for context in self.running:
            if context.needs_key and keyring.is_required and not keyring.find(context.secret):
                context.interrupt(
                    HttpError(401, "The server's keys have changed, and this request has none of them.")
                )

    async def _respond(
        self, request: web.Request, context: RequestContext, handler: Handler
    ) -> web.StreamResponse:
        if request.method == "OPTIONS" and self._origins.allowed_origin(request):
            wanted = request.headers.get("Access-Control-Request-Headers", "")
            headers = {
                "Access-Control-Allow-Methods": "GET, POST",
                "Access-Control-Allow-Headers": wanted if wanted.isascii() else "",
                "Access-Control-Max-Age": "600",
            }
            return web.Response(status=204, headers=headers)
        try:
            self._authenticate(request, context)
            with (
                Reservation(self._requests, context.account) as slot,
                Reservation(self._memory, context.account) as memory,
            ):
                slot.add(1)
                context.memory = memory
                response = await self._run_endpoint(request, context, handler)
                size = response.content_length or 0
                if isinstance(response, web.Response) and size > _SMALL_BODY:
                    # It counts against its key for as long as its client leaves it unread.
                    memory.add(max(0, size - memory.amount))
                    await response.prepare(request)
                    await response.write_eof()
                    # aiohttp keeps a connection's last response.
                    response.body = None
                return response
        except web.HTTPError as error:
            kind = f"no_route:{_printable(request.method)}:{_printable(request.path)}"
            context.error = LoggedError(kind, error.reason)
            message = self._no_route(request.path) if error.status == 404 else f"{error.reason}."
            response = error_response(request, HttpError(error.status, message))
            if allow := error.headers.get("Allow"):
                response.headers["Allow"] = allow
            return response
        except ConnectionError:
            raise asyncio.CancelledError from None
        except Exception as error:
            context.error = context.error or redact(error)
            response = error_response(request, public_error(error))
            # Its frames hold the body, often in a cycle.
            traceback.clear_frames(error.__traceback__)
            return response

    async def _run_endpoint(
        self, request: web.Request, context: RequestContext, handler: Handler
    ) -> web.StreamResponse:
        self.running.add(context)
        try:
            async with asyncio.timeout(None) as context.cancel_scope:
                return await handler(request)
        except TimeoutError:
            if not context.interruption:
                raise
            raise context.interruption from None
        finally:
            self.running.remove(context)
            # Both lead back to the request's context, through a traceback and through the task.
            context.interruption = None
            del context.cancel_scope

    def _no_route(self, path: str) -> str:
        """Explains a 404. OpenAI's clients want /v1 in their base URL, and Anthropic's add it themselves."""
        *paths, last = (route.path for route in self._routes.values() if route.is_listed)
        if path.startswith("/v1/v1/"):
            return "There is no such route. This client adds /v1 itself, so leave that out of its base URL."
        if f"/v1{path}" in (*paths, last):
            return f"There is no such route. For /v1{path}, end the client's base URL with /v1."
        return f"There is no such route. This server has {', '.join(paths)} and {last}."

    def _authenticate(self, request: web.Request, context: RequestContext) -> None:
        self._reload_keys_if_stale()
        if sum(len(name) + len(value) for name, value in request.raw_headers) > MAX_HEADER_BYTES:
            raise HttpError(431, f"The headers are over {MAX_HEADER_BYTES >> 10} KB. Shorten them.")
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offered = bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        for secret in filter(None, offered):
            if account := self._keyring.find(secret):
                context.account, context.secret = account, secret
                return
        if context.needs_key and self._keyring.is_required:
            wrong = "This API key is not known." if any(offered) else "This server needs an API key."
            raise HttpError(401, f"{wrong} Send one as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.")
        if not self._keyring.is_required:
            self._origins.check_host(request)
        if request.method != "OPTIONS":
            self._origins.check_origin(request)
