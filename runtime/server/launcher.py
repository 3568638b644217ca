"""Binds the socket, and serves until a signal comes or a device fails."""

import asyncio
import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Callable

from aiohttp import web

from infc.errors import InfcError
from infc.runtime.engine import Engine
from infc.runtime.server.app import Server
from infc.runtime.server.config import ServerConfig
from infc.runtime.server.http.limits import BACKLOG
from infc.runtime.server.routes import ROUTES

_SHUTDOWN_SECONDS = 2
"""How long open requests get to send their errors."""


def bind(host: str, port: int) -> socket.socket:
    """Opens the listening socket. This comes before the model is loaded, so that a port in use shows at once."""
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
    engine: Engine, listener: socket.socket, ready: Callable[[], None], config: ServerConfig | None = None
) -> None:
    """Serves until the server stops, and closes the engine. It raises the engine's fault, if one ended it."""
    config = config or ServerConfig()
    server = Server(engine, config, ROUTES, is_loopback(listener))
    if threading.current_thread() is threading.main_thread():
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, server.drain, 0)
        loop.add_signal_handler(signal.SIGTERM, server.drain, config.drain_seconds)
    runner = web.AppRunner(server.app, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    assert runner.server
    listening = await server.connections.listen(listener, runner.server)
    try:
        ready()
        while not server.should_stop():
            await server.tick()
        fault = engine.client.health().stopped
    finally:
        await server.close_engine()
        listening.close()
        await runner.cleanup()
    if fault := server.stuck or fault:
        raise fault
