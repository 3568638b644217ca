"""Bounds the file descriptors, memory and threads that connections and bodies take, whatever their clients do."""

import asyncio
import errno
import logging
import mmap
import os
import resource
import socket
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from aiohttp import web

from infc.errors import RequestError
from infc.runtime.server.accounts import Account, Keyring, Quota, Reservation
from infc.runtime.server.config import ServerConfig
from infc.runtime.server.errors import HttpError

BACKLOG = 1024
MAX_HEADER_BYTES = 64 << 10
_MIN_LIMIT = 4096
_SPARE_FILES = 256
"""Descriptors kept for the disk cache, the key files, and connections that were just accepted."""
_MAX_UNREAD_BYTES = 64 << 20
_WARNING_SECONDS = 60
_EXHAUSTED = errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM
MAX_BODY_BYTES = 16 << 20
_MAX_UPLOAD_BYTES = 16 * MAX_BODY_BYTES
_WORKERS = 16
_BRIEF_SECONDS, _COOLDOWN_FACTOR = 0.05, 3
"""Parsing holds the GIL, which the engine needs. So after a longer task, a key goes without that thread for a while."""
_Result = TypeVar("_Result")


class ConnectionLimiter:
    """Tracks the open connections. At the limit, a new one replaces the one that has been idle longest."""

    def __init__(self, config: ServerConfig, max_requests: int) -> None:
        free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/proc/self/fd"))  # noqa: PTH208
        self._spare = min(_SPARE_FILES, free // 2)
        self.limit = min(free - self._spare, config.max_connections or max(_MIN_LIMIT, 4 * max_requests))
        self._config = config
        self._open: set[_HttpConnection] = set()
        self._idle: dict[_HttpConnection, None] = {}
        self._next_warning = 0.0

    async def listen(self, listener: socket.socket, server: web.Server) -> asyncio.Server:
        loop, config = asyncio.get_running_loop(), self._config
        loop.set_exception_handler(self._on_error)
        # Accepted sockets inherit it. The kernel then drops a client that takes no data.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * config.unread_seconds))
        # What aiohttp logs of malformed HTTP can quote a user's text.
        silent = logging.Logger("aiohttp", logging.CRITICAL)
        options = {"keepalive_timeout": config.idle_seconds, "access_log": None, "logger": silent}
        # asyncio accepts `backlog` connections in each turn, and takes some turns to close others for them.
        listening = await loop.create_server(
            lambda: _HttpConnection(self, server, loop=loop, **options),
            sock=listener,
            backlog=max(1, self._spare // 8),
        )
        listener.listen(BACKLOG)
        return listening

    def begin_request(self, request: web.Request) -> None:
        self._idle.pop(request.protocol, None)  # type: ignore[call-overload]
        self.mark_read(request)

    def mark_read(self, request: web.Request) -> None:
        if isinstance(connection := request.protocol, _HttpConnection) and not connection.is_pipelining:
            connection.unread = connection.unread_at_last_tick = 0

    def end_request(self, request: web.Request) -> None:
        if isinstance(connection := request.protocol, _HttpConnection) and connection in self._open:
            self._idle[connection] = None

    def tick(self) -> None:
        """Closes the connections that hold the most unread bytes. One whose request has only just come is safe."""
        stale = [each for each in self._open if each.unread_at_last_tick > MAX_HEADER_BYTES]
        for connection in self._open:
            connection.unread_at_last_tick = connection.unread
        total = sum(each.unread for each in stale)
        for connection in sorted(stale, key=lambda each: -each.unread):
            if total > _MAX_UNREAD_BYTES:
                total -= connection.unread
                self._close(connection)

    def opened(self, connection: "_HttpConnection") -> None:
        self._open.add(connection)
        self._idle[connection] = None
        if len(self._open) > self.limit:
            self._warn(f"The limit of {self.limit:,} connections is reached, so idle ones are closed.")
            self._close(next(iter(self._idle)))

    def closed(self, connection: "_HttpConnection") -> None:
        self._open.discard(connection)
        self._idle.pop(connection, None)

    def _close(self, connection: "_HttpConnection") -> None:
        self.closed(connection)
        connection.socket_transport.abort()

    def _on_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if isinstance(error, OSError) and error.errno in _EXHAUSTED:
            self._warn(f"New connections must wait: {error.strerror}.")
        else:
            loop.default_exception_handler(context)

    def _warn(self, message: str) -> None:
        if (now := asyncio.get_running_loop().time()) >= self._next_warning:
            self._next_warning = now + _WARNING_SECONDS
            logging.getLogger("infc").warning(message)


class _HttpConnection(web.RequestHandler):
    unread = unread_at_last_tick = 0
    """Bytes that no endpoint has taken: unfinished headers, pipelined requests and the bodies of refused ones."""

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
        self.unread += len(data)
        super().data_received(data)

    def connection_lost(self, error: BaseException | None) -> None:
        self._connections.closed(self)
        super().connection_lost(error)


class BodyLimiter:
    """Reads request bodies into bounded memory, and shares the threads that parse them fairly among keys."""

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        description = f"{_MAX_UPLOAD_BYTES >> 20} MB of bodies being read"
        self._uploads = Quota(description, _MAX_UPLOAD_BYTES, keyring, MAX_BODY_BYTES)
        self._threads = ThreadPoolExecutor(_WORKERS, "infc-parser")
        self._workers_without_keys = asyncio.Semaphore(_WORKERS)

    async def run_in_thread(self, task: Callable[[], _Result], account: Account | None) -> _Result:
        loop, seconds = asyncio.get_running_loop(), 0.0
        workers = account.workers if account else self._workers_without_keys

        def timed() -> _Result:
            nonlocal seconds
            began = time.thread_time()
            try:
                return task()
            finally:
                seconds = time.thread_time() - began

        def release(done: asyncio.Future[_Result]) -> None:
            if seconds > _BRIEF_SECONDS and len(self._keyring) > 1:
                loop.call_later(_COOLDOWN_FACTOR * seconds, workers.release)
            else:
                workers.release()
            done.exception()

        await workers.acquire()
        running = loop.run_in_executor(self._threads, timed)
        # A thread goes on after its client has left, and is that key's until it ends.
        running.add_done_callback(release)
        return await asyncio.shield(running)

    @asynccontextmanager
    async def read(
        self, request: web.Request, account: Account | None, on_chunk: Callable[[], None]
    ) -> AsyncIterator[bytes]:
        """Gives the body, and counts it against the key meanwhile. A compressed one counts by its unpacked size."""
        _check_size(request.content_length or 0)
        capacity = ("Content-Encoding" not in request.headers and request.content_length) or MAX_BODY_BYTES
        with Reservation(self._uploads, account) as reservation:
            # The allocator would keep the memory of uploads that were given up. A mapping returns it.
            with mmap.mmap(-1, capacity) as received:
                try:
                    async for chunk in request.content.iter_any():
                        _check_size(reservation.amount + len(chunk))
                        reservation.add(len(chunk))
                        received.write(chunk)
                        on_chunk()
                except web.RequestPayloadError:
                    raise RequestError(
                        "The body does not match its headers. Check Content-Encoding."
                    ) from None
                body = received[: reservation.amount]
            yield body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HttpError(413, f"The body is over {MAX_BODY_BYTES >> 20} MB. Shorten it.")
