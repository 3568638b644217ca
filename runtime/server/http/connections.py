"""Bounds the descriptors and the memory of connections, whatever their clients do."""

import asyncio
import errno
import logging
import os
import resource
import socket
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from infc.runtime.server.config import ServerConfig

BACKLOG = 1024
LARGEST_HEADERS = 64 << 10
_LEAST_LIMIT = 4096
_SPARE_FILES = 256
"""For the disk cache, the key files, and connections that were just accepted."""
_MOST_UNREAD = 64 << 20
_NOTICE_SECONDS = 60
_EXHAUSTED = errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM


@dataclass(slots=True)
class _Unread:
    """Bytes that no handler has taken: unfinished headers, pipelined requests and the bodies of refused ones."""

    now: int = 0
    at_last_tick: int = 0


class ConnectionLimiter:
    """At the limit, a new connection replaces the one that has gone longest without a request."""

    def __init__(self, settings: ServerConfig, most_requests: int) -> None:
        free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/proc/self/fd"))  # noqa: PTH208
        self._spare = min(_SPARE_FILES, free // 2)
        self.limit = min(free - self._spare, settings.max_connections or max(_LEAST_LIMIT, 4 * most_requests))
        self._settings = settings
        self._open: dict[_Connection, _Unread] = {}
        self._idle: dict[_Connection, None] = {}
        self._next_notice = 0.0

    async def listen(self, listener: socket.socket, server: web.Server) -> asyncio.Server:
        loop, settings = asyncio.get_running_loop(), self._settings
        loop.set_exception_handler(self._on_error)
        # Accepted sockets inherit it. The kernel then drops a client that takes no data.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * settings.unread_seconds))
        # What aiohttp logs of malformed HTTP can quote a user's text.
        silent = logging.Logger("aiohttp", logging.CRITICAL)
        options = {"keepalive_timeout": settings.idle_seconds, "access_log": None, "logger": silent}
        # asyncio accepts `backlog` connections in each turn, and takes some turns to close others for them.
        listening = await loop.create_server(
            lambda: _Connection(self, server, loop=loop, **options),
            sock=listener,
            backlog=max(1, self._spare // 8),
        )
        listener.listen(BACKLOG)
        return listening

    def begin_request(self, request: web.Request) -> None:
        self._idle.pop(request.protocol, None)  # type: ignore[call-overload]
        self.was_read(request)

    def was_read(self, request: web.Request) -> None:
        connection = request.protocol
        if isinstance(connection, _Connection) and connection in self._open and not connection.is_pipelining:
            self._open[connection] = _Unread()

    def end_request(self, request: web.Request) -> None:
        if isinstance(connection := request.protocol, _Connection) and connection in self._open:
            self._idle[connection] = None

    def tick(self) -> None:
        """Only bytes that lay unread at the last tick too count, so a request that has just come is safe."""
        stale = {}
        for connection, unread in self._open.items():
            if unread.at_last_tick > LARGEST_HEADERS:
                stale[connection] = unread.now
            unread.at_last_tick = unread.now
        total = sum(stale.values())
        for connection in sorted(stale, key=stale.__getitem__, reverse=True):
            if total > _MOST_UNREAD:
                total -= stale[connection]
                self._close(connection)

    def opened(self, connection: "_Connection") -> None:
        self._open[connection], self._idle[connection] = _Unread(), None
        if len(self._open) > self.limit:
            self._notice(f"The limit of {self.limit:,} connections is reached, so idle ones are closed.")
            self._close(next(iter(self._idle)))

    def received(self, connection: "_Connection", count: int) -> None:
        if unread := self._open.get(connection):
            unread.now += count

    def closed(self, connection: "_Connection") -> None:
        self._open.pop(connection, None)
        self._idle.pop(connection, None)

    def _close(self, connection: "_Connection") -> None:
        self.closed(connection)
        connection.socket_transport.abort()

    def _on_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if isinstance(error, OSError) and error.errno in _EXHAUSTED:
            self._notice(f"New connections must wait: {error.strerror}.")
        else:
            loop.default_exception_handler(context)

    def _notice(self, message: str) -> None:
        if (now := asyncio.get_running_loop().time()) >= self._next_notice:
            self._next_notice = now + _NOTICE_SECONDS
            logging.getLogger("infc").warning(message)


class _Connection(web.RequestHandler):
    def __init__(self, connections: ConnectionLimiter, server: web.Server, **options: Any) -> None:
        super().__init__(server, **options)
        self._connections = connections

    @property
    def is_pipelining(self) -> bool:
        return bool(self._messages)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.socket_transport: asyncio.Transport = transport
        """aiohttp forgets its own when it begins to close, which waits for the client to take what was sent."""
        self._connections.opened(self)

    def data_received(self, data: bytes) -> None:
        self._connections.received(self, len(data))
        super().data_received(data)

    def connection_lost(self, error: BaseException | None) -> None:
        self._connections.closed(self)
        super().connection_lost(error)
