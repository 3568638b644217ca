"""The aiohttp application, with the state that its endpoints share."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from aiohttp import web

from infc.errors import InfcError, StuckError
from infc.runtime.engine import Engine
from infc.runtime.requests.conversation import Json
from infc.runtime.server.api.request_builder import RequestBuilder
from infc.runtime.server.config import ServerConfig
from infc.runtime.server.fields.parser import parse_json
from infc.runtime.server.http.limits import MAX_BODY_BYTES, BodyLimiter, ConnectionLimiter
from infc.runtime.server.http.middleware import CONTEXT, ApiRoute, Middleware
from infc.runtime.server.monitoring import HealthCheck
from infc.runtime.timeouts import POLLS, Timeout

_Parsed = TypeVar("_Parsed")
_TICK_SECONDS = 0.1
_STOPPING = "The server is stopping. Try again soon."


class Server:
    """One engine behind a table of routes, from the first request until it has drained."""

    def __init__(
        self, engine: Engine, config: ServerConfig, routes: Sequence[ApiRoute] = (), is_loopback: bool = True
    ) -> None:
        self.engine, self.config = engine, config
        self.model_name, self.start_time = config.alias or engine.model.name, int(time.time())
        if self.model_name in engine.model.adapters:
            raise InfcError(f"An adapter is named {self.model_name} too. Give the base another --alias.")
        self.connections = ConnectionLimiter(config, engine.client.max_open)
        self.body_limiter = BodyLimiter(config.keyring)
        self.health = HealthCheck(engine.client, config.step_timeout)
        self.stuck: StuckError | None = None
        self._open_requests = 0
        self._drain_timeout: Timeout | None = None
        by_handler = {partial(route.endpoint, self): route for route in routes}
        self.middleware = Middleware(config, self.connections, by_handler, is_loopback)
        self.app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self.middleware.handle])
        self.app.on_response_prepare.append(self.middleware.add_headers)
        self.app.add_routes(web.route(each.method, each.path, call) for call, each in by_handler.items())

    async def parse_body(
        self, request: web.Request, parse: Callable[[Json, RequestBuilder], _Parsed]
    ) -> _Parsed:
        """Reads a JSON body within the limits, and parses and tokenises it off the event loop."""
        context, processor = CONTEXT.get(), self.engine.processor
        builder = RequestBuilder(self.model_name, processor, context.account, self.config.reasoning_budget)
        context.ignored_tools, context.upload = builder.tools.ignored, Timeout(self.config.upload_seconds)
        on_chunk = partial(self.connections.mark_read, request)
        async with self.body_limiter.read(request, context.account, on_chunk) as body:
            context.upload = None
            context.memory.add(len(body))
            return await self.body_limiter.run_in_thread(
                lambda: parse(parse_json(body, processor.max_context), builder), context.account
            )

    def refuse_if_draining(self) -> None:
        if self._drain_timeout:
            raise InfcError(_STOPPING)

    @contextmanager
    def open_request(self) -> Iterator[None]:
        """Marks a request that a draining server waits for."""
        self.refuse_if_draining()
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1

    def drain(self, seconds: float) -> None:
        """Takes no new requests, and gives the open ones this long to finish."""
        if self._open_requests and seconds and not self._drain_timeout:
            logging.getLogger("infc").warning(
                "Stopping when %d open requests end, or in %g seconds.", self._open_requests, seconds
            )
        if not self._drain_timeout or seconds < self._drain_timeout.limit:
            self._drain_timeout = Timeout(seconds)

    def should_stop(self) -> bool:
        is_drained = self._drain_timeout and (not self._open_requests or self._drain_timeout.has_passed())
        return bool(self.engine.client.health().stopped or is_drained)

    async def tick(self) -> None:
        """Sleeps briefly, and then does the periodic work: timeouts, pings and the check for a stuck step."""
        await asyncio.sleep(min(_TICK_SECONDS, self.config.ping_seconds, self.config.step_timeout / POLLS))
        self.middleware.tick()
        self.connections.tick()
        if (seconds := self.health.stalled_seconds()) > self.config.step_timeout:
            self.stuck = StuckError(
                f"A step has not finished in {seconds:.0f} seconds, so the server has stopped. Check the devices, "
                "or raise --step-timeout."
            )
            self.engine.abandon(self.stuck)
            for context in self.middleware.running:
                context.interrupt(StuckError(str(self.stuck)))

    async def close_engine(self) -> None:
        """Fails what is still open and writes the disk cache. It does not wait for a step that gets stuck."""
        self.drain(0)
        self.engine.client.stop_accepting(InfcError(_STOPPING))
        closing = threading.Thread(target=self.engine.close, name="infc-closer", daemon=True)
        closing.start()
        while closing.is_alive() and not self.stuck:
            await self.tick()
