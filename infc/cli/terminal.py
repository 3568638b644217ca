"""Notices and progress, on standard error."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from infc.utils.progress import Progress

_PROGRESS_DELAY = 0.5
"""Work that ends sooner than this many seconds shows nothing."""


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(f"note: {record.getMessage()}", err=True)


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
                click.echo(f"{task}...", err=True)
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


def print_table(header: list[str], rows: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200).print(table)
