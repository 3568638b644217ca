"""Listens, and serves until a signal comes or a device fails."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web

from infc.errors import InfcError
from infc.runtime.async_engine import AsyncEngine
from infc.runtime.engine import Engine
from infc.runtime.server.app import make_app

_BACKLOG = 1024
_LAST_WORDS_SECONDS = 2
"""How long open requests get to send their errors."""


def bind(host: str, port: int) -> socket.socket:
    """Done before the model is loaded, so that a port in use shows at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "that is not an address"
        raise InfcError(
            f"Cannot listen on {host} port {port}: {cause}. Choose another --host or --port."
        ) from None


async def serve(engine: Engine, listener: socket.socket, ready: Callable[[], None]) -> None:
    """Closes the engine. Raises its fault, if one ended it."""
    stopping, served = asyncio.Event(), AsyncEngine(engine)
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    runner = web.AppRunner(
        make_app(served), handler_cancellation=True, access_log=None, shutdown_timeout=_LAST_WORDS_SECONDS
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        ready()
        while not (stopping.is_set() or engine.stopped):
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), 0.2)
        fault = engine.stopped
    finally:
        await served.close()
        await runner.cleanup()
    if fault:
        raise fault
