"""Keeps a build's warnings in its cache entry, since they hold just as well when the entry is used again."""

import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from infc.build_cache.store import BuildCache

_FILE = "warnings.json"
_log = logging.getLogger("infc")


@contextmanager
def record_warnings(quiet: bool) -> Iterator[list[str]]:
    """Collects the warnings that this thread logs. With `quiet` they are not shown, nor seen by an outer call."""
    warnings: list[str] = []
    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        if is_own := record.thread == thread and record.levelno == logging.WARNING:
            warnings.append(record.getMessage())
        return not (is_own and quiet)

    _log.filters.insert(0, is_shown)
    try:
        yield warnings
    finally:
        _log.removeFilter(is_shown)


@contextmanager
def entry_with_warnings(
    cache: BuildCache, key: str, make: Callable[[Path], None], again: bool = False, quiet: bool = False
) -> Iterator[Path]:
    """An artifact's cache entry. A `quiet` caller is shown no warnings, but they are kept for the next."""
    shown: list[str] = []

    def make_and_record(folder: Path) -> None:
        nonlocal shown
        with record_warnings(quiet) as shown:
            make(folder)
        (folder / _FILE).write_text(json.dumps(shown))

    with cache.entry("artifacts", key, make_and_record, again) as folder:
        for warning in () if quiet or shown else json.loads((folder / _FILE).read_bytes()):
            _log.warning("%s", warning)
        yield folder
