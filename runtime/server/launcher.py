"""Listens, and serves until a signal comes or a device fails."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable

from aiohttp import web

from infc.errors import InfcError, StuckError
from infc.runtime.engine import Engine
from infc.runtime.server.app import Server
from infc.runtime.server.config import ServerConfig
from infc.runtime.server.http.connections import BACKLOG
from infc.runtime.timeouts import POLLS, Timeout

_log = logging.getLogger("infc")
_TICK_SECONDS = 0.1
_LAST_WORDS_SECONDS = 2
"""How long open requests get to send their errors."""


def bind(host: str, port: int) -> socket.socket:
    """Done before the model is loaded, so that a port in use shows at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "that is not an address"
        raise InfcError(
            f"Cannot listen on {host} port {port}: {cause}. Choose another --host or --port."
        ) from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


async def serve(
    engine: Engine, listener: socket.socket, ready: Callable[[], None], settings: ServerConfig | None = None
) -> None:
    """Closes the engine. Raises its fault, if one ended it."""
    settings = settings or ServerConfig()
    server = Server(engine, settings, is_loopback(listener))
    lifetime = _Lifetime(engine, server, settings)
    if threading.current_thread() is threading.main_thread():
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, lifetime.stop_within, 0)
        loop.add_signal_handler(signal.SIGTERM, lifetime.stop_within, settings.drain_seconds)
    runner = web.AppRunner(server.app, handler_cancellation=True, shutdown_timeout=_LAST_WORDS_SECONDS)
    await runner.setup()
    assert runner.server
    listening = await server.connections.listen(listener, runner.server)
    try:
        ready()
        while not lifetime.is_over():
            await lifetime.tick()
        fault = engine.client.health().stopped
    finally:
        await lifetime.close_engine()
        listening.close()
        await runner.cleanup()
    if fault := lifetime.stuck or fault:
        raise fault


class _Lifetime:
    def __init__(self, engine: Engine, server: Server, settings: ServerConfig) -> None:
        self._engine, self._server, self._settings = engine, server, settings
        self._drain: Timeout | None = None
        self._tick_seconds = min(_TICK_SECONDS, settings.ping_seconds, settings.step_timeout / POLLS)
        self.stuck: StuckError | None = None

    def stop_within(self, seconds: float) -> None:
        if self._server.open_requests and seconds and not self._server.is_draining:
            _log.warning(
                "Stopping when %d open requests end, or in %g seconds.", self._server.open_requests, seconds
            )
        self._server.is_draining = True
        if not self._drain or seconds < self._drain.limit:
            self._drain = Timeout(seconds)

    def is_over(self) -> bool:
        is_drained = self._server.is_draining and not self._server.open_requests
        return (
            bool(self._engine.client.health().stopped)
            or is_drained
            or bool(self._drain and self._drain.has_passed())
        )

    async def tick(self) -> None:
        await asyncio.sleep(self._tick_seconds)
        self._server.gate.tick()
        self._server.connections.tick()
        if (seconds := self._server.health.stalled_seconds()) > self._settings.step_timeout:
            self.stuck = StuckError(
                f"A step has not finished in {seconds:.0f} seconds, so the server has stopped. Check the devices, "
                "or raise --step-timeout."
            )
            self._engine.abandon(self.stuck)
            for visit in self._server.gate.visits:
                visit.interrupt(StuckError(str(self.stuck)))

    async def close_engine(self) -> None:
        """It fails what is still open and writes the disk cache. A step that sticks meanwhile is not waited for."""
        self._server.is_draining = True
        self._engine.client.stop_accepting(InfcError("The server is stopping. Try again soon."))
        closing = threading.Thread(target=self._engine.close, name="infc-closer", daemon=True)
        closing.start()
        while closing.is_alive() and not self.stuck:
            await self.tick()
