"""Bounds the memory and the threads that each key's requests take before and after their time in the engine."""

import asyncio
import mmap
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from aiohttp import web

from infc.errors import RequestError
from infc.runtime.server.accounts.keys import Account, Keyring
from infc.runtime.server.accounts.quotas import Quota, Reservation
from infc.runtime.server.errors import HttpError

MAX_BODY_BYTES = 16 << 20
_MAX_UPLOAD_BYTES = 16 * MAX_BODY_BYTES
_WORKERS = 16
_BRIEF_SECONDS, _COOLDOWN_FACTOR = 0.05, 3
"""Parsing holds the GIL, which the engine needs. So after a longer task, a key goes without that thread for a while."""
_Result = TypeVar("_Result")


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
