"""What every HTTP request passes through: CORS, its key, its errors and its log line."""

import asyncio
import logging
import traceback
from collections import Counter
from contextvars import ContextVar

from aiohttp import web
from aiohttp.typedefs import Handler

from infc.runtime.server.failures import Failure, Refusal
from infc.runtime.server.keys import Account
from infc.runtime.server.settings import Settings
from infc.runtime.server.visits import Visit, printable

VISIT: ContextVar[Visit] = ContextVar("visit")
_OPEN_ROUTES = "/", "/health"
_POLLED_ROUTES = "/health", "/metrics"
"""They are logged only when they fail."""
_CLIENT_LEFT = 499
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


class Gate:
    def __init__(self, settings: Settings) -> None:
        self._keyring = settings.keyring
        self._origins = {each.rstrip("/").lower() for each in settings.cors_origins}
        self.responses: Counter[tuple[str, ...]] = Counter()
        """By route and status."""

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        VISIT.set(visit := Visit(resource.canonical if resource else "other"))
        status = _CLIENT_LEFT
        try:
            response = await self._respond(request, visit, handler)
            status = response.status
            return response
        finally:
            self.responses[visit.route, str(status)] += 1
            if status != 200 or visit.route not in _POLLED_ROUTES:
                logging.getLogger("infc.requests").info(visit.line(status))

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if visit := VISIT.get(None):
            response.headers.update({"x-request-id": visit.id, "request-id": visit.id})
        response.headers["X-Content-Type-Options"] = "nosniff"
        if self._origins:
            response.headers["Vary"] = "Origin"
        if origin := self._allowed_origin(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, x-request-id, request-id"

    async def _respond(self, request: web.Request, visit: Visit, handler: Handler) -> web.StreamResponse:
        if request.method == "OPTIONS" and self._allowed_origin(request):
            wanted = request.headers.get("Access-Control-Request-Headers", "")
            headers = {"Methods": "GET, POST", "Headers": wanted if wanted.isascii() else ""}
            allowed = {f"Access-Control-Allow-{name}": value for name, value in headers.items()}
            return web.Response(status=204, headers=allowed | {"Access-Control-Max-Age": "600"})
        try:
            if self._keyring.is_required and visit.route not in _OPEN_ROUTES:
                visit.account = self._account(request)
            elif request.method == "POST" and self._is_from_a_strange_site(request):
                raise Refusal(
                    403, "Pages of other sites may not use this server. Name the site with --cors-origin."
                )
            return await handler(request)
        except web.HTTPError as error:
            visit.error = f"no_route:{printable(request.method)}:{printable(request.path)}"
            refusal = Refusal(error.status, _no_route(request) if error.status == 404 else f"{error.reason}.")
            response = Failure.of(refusal).response(request)
            if allow := error.headers.get("Allow"):
                response.headers["Allow"] = allow
            return response
        except ConnectionError:
            raise asyncio.CancelledError from None
        except Exception as error:
            visit.error = type(error).__name__
            response = Failure.of(error).response(request)
            # Its frames hold the body, often in a cycle.
            traceback.clear_frames(error.__traceback__)
            return response

    def _account(self, request: web.Request) -> Account:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offered = bearer.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        for secret in filter(None, offered):
            if account := self._keyring.find(secret):
                return account
        wrong = "This API key is not known." if any(offered) else "This server needs an API key."
        raise Refusal(401, f"{wrong} Send one as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.")

    def _is_from_a_strange_site(self, request: web.Request) -> bool:
        """A browser sends such a POST without asking first. Desktop apps have origins of other schemes."""
        is_web = request.headers.get("Origin", "").startswith("http")
        return (
            is_web
            and request.headers.get("Sec-Fetch-Site") == "cross-site"
            and not self._allowed_origin(request)
        )

    def _allowed_origin(self, request: web.Request) -> str | None:
        origin = request.headers.get("Origin")
        return "*" if origin and "*" in self._origins else origin if origin in self._origins else None
