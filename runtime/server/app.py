"""The routes."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime
from importlib import resources
from secrets import token_hex
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from infc.errors import InfcError
from infc.runtime.async_engine import AsyncEngine
from infc.runtime.chat.conversation import Json
from infc.runtime.engine import Engine
from infc.runtime.server import tokens
from infc.runtime.server.bodies import LARGEST_BODY, Intake, parse_json
from infc.runtime.server.chat import Chat
from infc.runtime.server.completions import Completions
from infc.runtime.server.desk import Desk
from infc.runtime.server.exchange import Exchange
from infc.runtime.server.failures import Refusal
from infc.runtime.server.gate import VISIT, Gate
from infc.runtime.server.health import Health
from infc.runtime.server.messages import Messages
from infc.runtime.server.metrics import exposition
from infc.runtime.server.reply import Reply
from infc.runtime.server.responses import Responses
from infc.runtime.server.settings import Settings

_Read = TypeVar("_Read")
_PAGE_POLICY = (
    "default-src 'none'; script-src 'nonce-{0}'; style-src 'nonce-{0}'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def make_app(engine: AsyncEngine, settings: Settings | None = None) -> web.Application:
    return Server(engine.engine, settings or Settings()).app


class Server:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._gate, self._intake = Gate(settings), Intake()
        self._health = Health(self._engine, settings.step_timeout / 4)
        self._name, self._started = settings.alias or engine.model.name, int(time.time())
        if self._name in engine.model.adapters:
            raise InfcError(f"An adapter is named {self._name} too. Give the base another --alias.")
        self._page_source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
        self.exchanges: set[Exchange] = set()
        self.open_requests = 0
        """Those for an answer, from their first byte."""
        self.is_draining = False
        self.app = web.Application(client_max_size=LARGEST_BODY, middlewares=[self._gate.middleware])
        self.app.on_response_prepare.append(self._gate.add_headers)
        self.app.add_routes(
            [
                web.get("/", self._page),
                web.get("/health", self._healthy),
                web.get("/metrics", self._metrics),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.post("/v1/completions", self._answering(Completions)),
                web.post("/v1/chat/completions", self._answering(Chat)),
                web.post("/v1/responses", self._answering(Responses)),
                web.post("/v1/messages", self._answering(Messages)),
                web.post("/v1/messages/count_tokens", self._computing(tokens.count_tokens)),
                web.post("/tokenize", self._computing(tokens.tokenize)),
                web.get("/tokenizer_info", self._tokenizer_info),
                web.post("/detokenize", self._computing(tokens.detokenize)),
                web.post(
                    "/v1/embeddings", _refusing("Embeddings are not supported. This server only writes text.")
                ),
                web.route("*", "/v1/responses/{id:.+}", _refusing("Stored responses are not supported.")),
            ]
        )

    def _answering(self, api: type[Reply]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            self._refuse_if_draining()
            self.open_requests += 1
            visit = VISIT.get()
            try:
                visit.exchange = Exchange(self._engine, await self._read(request, api))
                self.exchanges.add(visit.exchange)
                return await visit.exchange.run(request)
            finally:
                self.open_requests -= 1
                self.exchanges.discard(visit.exchange)

        return handle

    def _computing(self, compute: Callable[[Json, Desk], Json]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            return web.json_response(await self._read(request, compute))

        return handle

    async def _read(self, request: web.Request, read: Callable[[Json, Desk], _Read]) -> _Read:
        """Parsing, the template and the tokenizer all run off the event loop."""
        visit, setting = VISIT.get(), self._engine.setting
        visit.desk = desk = Desk(self._name, setting, visit.account, self._settings.reasoning_budget)
        async with self._intake.read(request) as body:
            return await self._intake.work(
                lambda: read(parse_json(body, setting.max_context), desk), visit.account
            )

    def _refuse_if_draining(self) -> None:
        if self.is_draining:
            raise InfcError("The server is stopping. Try again soon.")

    async def _healthy(self, request: web.Request) -> web.Response:
        self._refuse_if_draining()
        await self._health.check()
        return web.json_response({"status": "ok"})

    async def _metrics(self, request: web.Request) -> web.Response:
        statistics = await asyncio.wrap_future(self._engine.statistics_soon())
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=exposition(statistics, self._gate.responses), headers=kind)

    async def _page(self, request: web.Request) -> web.Response:
        nonce = token_hex(16)
        policy = {"Content-Security-Policy": _PAGE_POLICY.format(nonce)}
        return web.Response(
            text=self._page_source.replace("NONCE", nonce), content_type="text/html", headers=policy
        )

    async def _tokenizer_info(self, request: web.Request) -> web.Response:
        setting = self._engine.setting
        return web.json_response(
            {**setting.model.special_tokens, "chat_template": setting.codec.template_source}
        )

    async def _models(self, request: web.Request) -> web.Response:
        names = self._name, *self._engine.model.adapters
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return web.json_response({"object": "list", "data": list(map(self._description, names)), **page})

    async def _model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        return web.json_response(
            self._description(name if name in self._engine.model.adapters else self._name)
        )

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
        raise Refusal(404, message)

    return handle
