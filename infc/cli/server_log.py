"""A server's log, on standard error. A reader that falls behind loses lines, and never holds up a request."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Full, Queue

_MAX_LINES = 10_000
_FLUSH_SECONDS = 2


class _DroppingHandler(logging.Handler):
    """A bounded queue of lines. logging's own queue handler and listener would wait for a blocked reader."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
        self.waiting: Queue[str | None] = Queue(_MAX_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.put(self.format(record) + "\n")

    def put(self, line: str | None) -> None:
        with suppress(Full):
            self.waiting.put_nowait(line)

    def write_all(self) -> None:
        for line in iter(self.waiting.get, None):
            with suppress(OSError):
                os.write(2, line.encode(errors="replace"))


@contextmanager
def server_log() -> Iterator[None]:
    logger, lines = logging.getLogger("infc"), _DroppingHandler()
    writer = threading.Thread(target=lines.write_all, name="infc-log", daemon=True)
    writer.start()
    before, logger.handlers = logger.handlers, [lines]
    logging.getLogger("infc.requests").setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers = before
        lines.put(None)
        writer.join(_FLUSH_SECONDS)
