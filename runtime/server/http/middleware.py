"""What every HTTP request passes through: its origin, its key, its key's shares, its errors and its log line."""

import asyncio
import logging
import traceback
from collections import Counter
from contextvars import ContextVar

from aiohttp import web
from aiohttp.typedefs import Handler

from infc.host.processor import usable_memory
from infc.runtime.server.accounts.quotas import Quota, Reservation
from infc.runtime.server.config import ServerConfig
from infc.runtime.server.errors import ApiError, HttpError
from infc.runtime.server.http.body_limiter import MAX_BODY_BYTES
from infc.runtime.server.http.connections import LARGEST_HEADERS, ConnectionLimiter
from infc.runtime.server.http.context import RequestContext, printable
from infc.runtime.server.http.origins import OriginPolicy
from infc.runtime.server.monitoring.redaction import cause_of

VISIT: ContextVar[RequestContext] = ContextVar("visit")
_OPEN_ROUTES = "/", "/health"
_POLLED_ROUTES = "/health", "/metrics"
"""They are logged only when they fail."""
_CLIENT_LEFT = 499
_MOST_MEMORY, _SMALL_BODY = 1 << 30, 64 << 10
_NO_ROUTE = (
    "There is no such route. This server has /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, "
    "/v1/models, /tokenize, /detokenize, /metrics and /health."
)


def _no_route(request: web.Request) -> str:
    """OpenAI's clients want /v1 in their base URL, and Anthropic's add it themselves."""
    if request.path.startswith("/v1/v1/"):
        return "There is no such route. This client adds /v1 itself, so leave that out of its base URL."
    if request.path in ("/chat/completions", "/completions", "/responses", "/messages", "/models"):
        return f"There is no such route. For /v1{request.path}, end the client's base URL with /v1."
    return _NO_ROUTE


class Middleware:
    def __init__(self, settings: ServerConfig, connections: ConnectionLimiter, is_loopback: bool) -> None:
        self._settings, self._keyring, self._connections = settings, settings.keyring, connections
        self._origins = OriginPolicy(settings, is_loopback)
        # Even at twice its size, some connections are idle, and can make room for new ones.
        most = max(1, connections.limit * 9 // 20)
        self._requests = Quota(f"{most:,} open HTTP requests", most, self._keyring)
        size = settings.request_memory or min(_MOST_MEMORY, usable_memory() // 8)
        self._memory = Quota(
            f"{size >> 20} MB of open requests and answers", size, self._keyring, MAX_BODY_BYTES
        )
        self.visits: set[RequestContext] = set()
        """Those whose handlers are running."""
        self.responses: Counter[tuple[str, ...]] = Counter()
        """By route and status."""

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        VISIT.set(visit := RequestContext(resource.canonical if resource else "other"))
        self._connections.begin_request(request)
        status = _CLIENT_LEFT
        try:
            response = await self._respond(request, visit, handler)
            status = response.status
            return response
        finally:
            self._connections.end_request(request)
            self.responses[visit.route, str(status)] += 1
            if visit.account:
                visit.account.usage.responses[visit.route, str(status)] += 1
            if status != 200 or visit.route not in _POLLED_ROUTES:
                logging.getLogger("infc.requests").info(visit.line(status))
            # An idle connection's callbacks can keep this context.
            visit.desk = visit.exchange = None

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if visit := VISIT.get(None):
            response.headers.update({"x-request-id": visit.id, "request-id": visit.id})
        response.headers["X-Content-Type-Options"] = "nosniff"
        # A cache in front of the server knows nothing of `x-api-key`.
        response.headers.setdefault("Cache-Control", "no-store")
        if self._origins.cors:
            response.headers["Vary"] = "Origin"
        if origin := self._origins.allowed_origin(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, x-request-id, request-id"

    def tick(self) -> None:
        self._reload_if_asked()
        for visit in self.visits:
            if visit.exchange:
                visit.exchange.tick(self._settings.ping_seconds)
            elif visit.upload and visit.upload.has_passed():
                visit.interrupt(
                    HttpError(408, f"The body did not arrive within {visit.upload.limit:g} seconds.")
                )

    def _reload_if_asked(self) -> None:
        keyring = self._keyring
        if not keyring.is_stale:
            return
        try:
            keyring.reload()
        except Exception as error:
            logging.getLogger("infc").warning("The keys stay as they were. %s", error)
            return
        logging.getLogger("infc").warning("Read the keys again. There are %d.", len(keyring))
        for visit in self.visits:
            if self._needs_key(visit) and not keyring.find(visit.secret):
                visit.interrupt(
                    HttpError(401, "The server's keys have changed, and this request has none of them.")
                )

    async def _respond(
        self, request: web.Request, visit: RequestContext, handler: Handler
    ) -> web.StreamResponse:
        if request.method == "OPTIONS" and self._origins.allowed_origin(request):
            wanted = request.headers.get("Access-Control-Request-Headers", "")
            headers = {"Methods": "GET, POST", "Headers": wanted if wanted.isascii() else ""}
            allowed = {f"Access-Control-Allow-{name}": value for name, value in headers.items()}
            return web.Response(status=204, headers=allowed | {"Access-Control-Max-Age": "600"})
        try:
            self._check(request, visit)
            with (
                Reservation(self._requests, visit.account) as place,
                Reservation(self._memory, visit.account) as memory,
            ):
                place.add(1)
                visit.memory = memory
                response = await self._handle(request, visit, handler)
                if (
                    isinstance(response, web.Response)
                    and (size := response.content_length or 0) > _SMALL_BODY
                ):
                    # It counts against its key for as long as its client leaves it unread.
                    memory.add(max(0, size - memory.amount))
                    await response.prepare(request)
                    await response.write_eof()
                    # aiohttp keeps a connection's last response.
                    response.body = None
                return response
        except web.HTTPError as error:
            visit.error = f"no_route:{printable(request.method)}:{printable(request.path)}", error.reason
            refusal = HttpError(
                error.status, _no_route(request) if error.status == 404 else f"{error.reason}."
            )
            response = ApiError.of(refusal).response(request)
            if allow := error.headers.get("Allow"):
                response.headers["Allow"] = allow
            return response
        except ConnectionError:
            raise asyncio.CancelledError from None
        except Exception as error:
            visit.error = visit.error or (type(error).__name__, cause_of(error))
            response = ApiError.of(error).response(request)
            # Its frames hold the body, often in a cycle.
            traceback.clear_frames(error.__traceback__)
            return response

    async def _handle(
        self, request: web.Request, visit: RequestContext, handler: Handler
    ) -> web.StreamResponse:
        self.visits.add(visit)
        try:
            async with asyncio.timeout(None) as visit.scope:
                return await handler(request)
        except TimeoutError:
            if not visit.interruption:
                raise
            visit.error = type(visit.interruption).__name__, str(visit.interruption)
            raise visit.interruption from None
        finally:
            self.visits.remove(visit)
            # Both lead back to the visit, through a traceback and through the task's context.
            visit.interruption = None
            del visit.scope

    def _needs_key(self, visit: RequestContext) -> bool:
        return self._keyring.is_required and visit.route not in _OPEN_ROUTES

    def _check(self, request: web.Request, visit: RequestContext) -> None:
        self._reload_if_asked()
        if sum(len(name) + len(value) for name, value in request.raw_headers) > LARGEST_HEADERS:
            raise HttpError(431, f"The headers are over {LARGEST_HEADERS >> 10} KB. Shorten them.")
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offered = bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        for secret in filter(None, offered):
            if account := self._keyring.find(secret):
                visit.account, visit.secret = account, secret
                return
        if self._needs_key(visit):
            wrong = "This API key is not known." if any(offered) else "This server needs an API key."
            raise HttpError(401, f"{wrong} Send one as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.")
        if not self._keyring.is_required:
            self._origins.check_host(request)
        if request.method != "OPTIONS":
            self._origins.check_origin(request)
