"""Remembers checks that have passed, so that only an artifact's first load pays for them."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from infc.utils.paths import user_path


def cache_folder() -> Path:
    """The default folder of all that infc caches."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or user_path("~/.cache"))
    return Path(os.environ.get("INFC_CACHE") or caches / "infc")


def record_path(kind: str, facts: tuple[object, ...]) -> Path:
    """The file for what this machine has learnt about the thing that these facts identify."""
    return cache_folder() / kind / hashlib.sha256(repr(facts).encode()).hexdigest()


def _path(facts: tuple[object, ...]) -> Path:
    return record_path("passed-v1", facts)


def has_passed(*facts: object) -> bool:
    return os.access(_path(facts), os.F_OK)


def mark_passed(*facts: object) -> None:
    """Records that the check which these facts identify has passed. With no writable cache, it just runs again."""
    with suppress(OSError):
        _path(facts).parent.mkdir(parents=True, exist_ok=True)
        _path(facts).touch()
