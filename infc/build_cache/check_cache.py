"""Remembers checks that have passed, so that only an artifact's first load pays for them."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    return Path(os.environ.get("INFC_CACHE") or caches / "infc")


def _path(facts: tuple[object, ...]) -> Path:
    return cache_folder() / "passed-v1" / hashlib.sha256(repr(facts).encode()).hexdigest()


def has_passed(*facts: object) -> bool:
    return os.access(_path(facts), os.F_OK)


def mark_passed(*facts: object) -> None:
    """With no writable cache, the check just runs again next time."""
    with suppress(OSError):
        _path(facts).parent.mkdir(parents=True, exist_ok=True)
        _path(facts).touch()
