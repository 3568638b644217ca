"""What commands print beside their results: notices, progress and a server's log, on standard error."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Full, Queue
from typing import Any

import click

from infc.utils.progress import Progress

_PROGRESS_DELAY = 0.5
"""Work that ends sooner than this many seconds shows nothing."""
_MAX_LOG_LINES = 10_000
_FLUSH_SECONDS = 2


def print_status(text: object = "") -> None:
    click.echo(text, err=True)


def print_note(text: str) -> None:
    print_status(f"note: {text}")


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_note(record.getMessage())


def show_notices() -> None:
    logging.getLogger("infc").handlers = [_NoticeHandler()]


@contextmanager
def progress_bars(at_once: bool = False) -> Iterator[Progress]:
    """Bars on a terminal. In a log, one line for each task."""
    began = time.monotonic()
    tasks: dict[str, Any] = {}
    bars = None

    def report(task: str, done: int, total: int) -> None:
        nonlocal bars
        if not at_once and time.monotonic() - began < _PROGRESS_DELAY:
            return
        if not sys.stderr.isatty():
            if task not in tasks:
                tasks[task] = None
                print_status(f"{task}...")
            return
        if bars is None:
            from rich import progress
            from rich.console import Console

            name = progress.TextColumn("{task.description}", markup=False)
            columns = name, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
            bars = progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
            bars.start()
        if task not in tasks:
            tasks[task] = bars.add_task(task)
        bars.update(tasks[task], completed=done, total=total)

    try:
        yield report
    finally:
        if bars:
            bars.stop()


def print_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)


class _DroppingHandler(logging.Handler):
    """A bounded queue of lines. logging's own queue handler and listener would wait for a blocked reader."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
        self.waiting: Queue[str | None] = Queue(_MAX_LOG_LINES)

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
    """A reader of the log that falls behind loses lines, and never holds up a request."""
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
