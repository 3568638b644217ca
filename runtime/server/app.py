"""The routes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import partial
from importlib import resources
from secrets import token_hex
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from infc.errors import InfcError
from infc.runtime.async_engine import AsyncEngine
from infc.runtime.engine import Engine
from infc.runtime.requests.conversation import Json
from infc.runtime.server.accounts.keys import Account
from infc.runtime.server.api import tokenization
from infc.runtime.server.api.anthropic.messages import MessagesHandler
from infc.runtime.server.api.handler import ApiHandler
from infc.runtime.server.api.openai.chat import ChatHandler
from infc.runtime.server.api.openai.completions import CompletionsHandler
from infc.runtime.server.api.openai.responses import ResponsesHandler
from infc.runtime.server.api.request_builder import RequestBuilder, served_name
from infc.runtime.server.config import ServerConfig
from infc.runtime.server.errors import HttpError
from infc.runtime.server.fields.body import parse_json
from infc.runtime.server.http.body_limiter import MAX_BODY_BYTES, BodyLimiter
from infc.runtime.server.http.connections import ConnectionLimiter
from infc.runtime.server.http.middleware import VISIT, Middleware
from infc.runtime.server.http.response_writer import ResponseWriter
from infc.runtime.server.monitoring.health import HealthCheck
from infc.runtime.server.monitoring.metrics import key_exposition, server_exposition
from infc.runtime.timeouts import Timeout

_Read = TypeVar("_Read")
_PAGE_POLICY = (
    "default-src 'none'; script-src 'nonce-{0}'; style-src 'nonce-{0}'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def make_app(engine: AsyncEngine, settings: ServerConfig | None = None) -> web.Application:
    return Server(engine.engine, settings or ServerConfig()).app


class Server:
    def __init__(self, engine: Engine, settings: ServerConfig, is_loopback: bool = True) -> None:
        self._engine, self._settings, self._keyring = engine, settings, settings.keyring
        self.connections = ConnectionLimiter(settings, engine.client.max_open)
        self.gate, self._intake = (
            Middleware(settings, self.connections, is_loopback),
            BodyLimiter(settings.keyring),
        )
        self.health = HealthCheck(engine, settings.step_timeout)
        self._name, self._started = settings.alias or engine.model.name, int(time.time())
        if self._name in engine.model.adapters:
            raise InfcError(f"An adapter is named {self._name} too. Give the base another --alias.")
        self._page_source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
        self.open_requests = 0
        """Those for an answer, from their first byte."""
        self.is_draining = False
        self.app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self.gate.middleware])
        self.app.on_response_prepare.append(self.gate.add_headers)
        self.app.add_routes(
            [
                web.get("/", self._page),
                web.get("/health", self._healthy),
                web.get("/metrics", self._metrics),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.post("/v1/completions", self._answering(CompletionsHandler)),
                web.post("/v1/chat/completions", self._answering(ChatHandler)),
                web.post("/v1/responses", self._answering(ResponsesHandler)),
                web.post("/v1/messages", self._answering(MessagesHandler)),
                web.post("/v1/messages/count_tokens", self._computing(tokenization.count_tokens)),
                web.post("/tokenize", self._computing(tokenization.tokenize)),
                web.get("/tokenizer_info", self._tokenizer_info),
                web.post("/detokenize", self._computing(tokenization.detokenize)),
                web.post(
                    "/v1/embeddings", _refusing("Embeddings are not supported. This server only writes text.")
                ),
                web.route("*", "/v1/responses/{id:.+}", _refusing("Stored responses are not supported.")),
            ]
        )

    def _answering(self, api: type[ApiHandler]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            self._refuse_if_draining()
            self.open_requests += 1
            visit = VISIT.get()
            try:
                reply = await self._read(request, api)
                if visit.interruption:
                    raise visit.interruption
                visit.exchange = ResponseWriter(self._engine, reply, self._intake, visit.memory)
                with visit.account.admitted(reply.jobs) if visit.account else nullcontext():
                    return await visit.exchange.run(request, self._is_within_share(visit.account, reply))
            finally:
                self.open_requests -= 1

        return handle

    def _is_within_share(self, account: Account | None, reply: ApiHandler) -> bool:
        """Of the queue. A key's only request always is."""
        share = max(
            self._keyring.share_of(self._engine.client.max_open), sum(job.request.n for job in reply.jobs)
        )
        return account is not None and account.open <= share

    def _computing(self, compute: Callable[[Json, RequestBuilder], Json]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            return web.json_response(await self._read(request, compute))

        return handle

    async def _read(self, request: web.Request, read: Callable[[Json, RequestBuilder], _Read]) -> _Read:
        """Parsing, the template and the tokenizer all run off the event loop."""
        visit, setting = VISIT.get(), self._engine.processor
        visit.desk = desk = RequestBuilder(
            self._name, setting, visit.account, self._settings.reasoning_budget
        )
        visit.upload = Timeout(self._settings.upload_seconds)
        on_piece = partial(self.connections.was_read, request)
        async with self._intake.read(request, visit.account, on_piece) as body:
            visit.upload = None
            visit.memory.add(len(body))
            return await self._intake.work(
                lambda: read(parse_json(body, setting.max_context), desk), visit.account
            )

    def _refuse_if_draining(self) -> None:
        if self.is_draining:
            raise InfcError("The server is stopping. Try again soon.")

    async def _healthy(self, request: web.Request) -> web.Response:
        self._refuse_if_draining()
        try:
            await self.health.check()
        except InfcError as error:
            if (visit := VISIT.get()).account or not self._keyring.is_required:
                raise
            visit.error = type(error).__name__, str(error)
            raise InfcError(
                "The server is not healthy. Its log says why, as does this route with a key."
            ) from None
        return web.json_response({"status": "ok"})

    async def _metrics(self, request: web.Request) -> web.Response:
        if (account := VISIT.get().account) and not self._keyring.may_see_all(account):
            body = key_exposition(account.usage)
        else:
            statistics = await asyncio.wrap_future(self._engine.client.statistics())
            body = server_exposition(statistics, self.gate.responses)
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _page(self, request: web.Request) -> web.Response:
        nonce = token_hex(16)
        policy = {"Content-Security-Policy": _PAGE_POLICY.format(nonce)}
        return web.Response(
            text=self._page_source.replace("NONCE", nonce), content_type="text/html", headers=policy
        )

    async def _tokenizer_info(self, request: web.Request) -> web.Response:
        setting = self._engine.processor
        return web.json_response(
            {**setting.model.special_tokens, "chat_template": setting.codec.template_source}
        )

    async def _models(self, request: web.Request) -> web.Response:
        names = self._name, *self._engine.model.adapters
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return web.json_response({"object": "list", "data": list(map(self._description, names)), **page})

    async def _model(self, request: web.Request) -> web.Response:
        name = served_name(request.match_info["name"], self._name, self._engine.processor)
        return web.json_response(self._description(name))

    def _description(self, name: str) -> Json:
        """OpenAI's fields, then Anthropic's, then the context under each name that clients look for."""
        created_at = datetime.fromtimestamp(self._started, UTC).isoformat()
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "infc",
            **({} if name == self._name else {"parent": self._name}),
            "type": "model",
            "display_name": name,
            "created_at": created_at,
            "lifecycle": "active",
            **dict.fromkeys(
                ("max_model_len", "context_length", "max_input_tokens"), self._engine.max_context
            ),
        }


def _refusing(message: str) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        raise HttpError(404, message)

    return handle
