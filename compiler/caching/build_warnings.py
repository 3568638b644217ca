"""Keeps a build's warnings in its cache entry, since they hold just as well when the entry is used again."""

import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from infc.build_cache.store import BuildCache

_FILE = "notices.json"
_log = logging.getLogger("infc")


@contextmanager
def entry_with_warnings(
    store: BuildCache, key: str, make: Callable[[Path], None], again: bool = False, quiet: bool = False
) -> Iterator[Path]:
    """A `quiet` caller is shown none, but they are kept for the next."""
    notices: list[str] = []
    thread = threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.thread == thread and record.levelno == logging.WARNING:
            notices.append(record.getMessage())
            return not quiet
        return True

    def make_and_record(folder: Path) -> None:
        _log.addFilter(note)
        try:
            make(folder)
        finally:
            _log.removeFilter(note)
        (folder / _FILE).write_text(json.dumps(notices))

    with store.entry("artifacts", key, make_and_record, again) as folder:
        for notice in json.loads((folder / _FILE).read_bytes()):
            if notice not in notices and not quiet:
                _log.warning("%s", notice)
        yield folder


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """For work that will be done again."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    _log.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        _log.removeFilter(is_of_another_thread)
