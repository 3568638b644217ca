"""Paths that users give, and the errors of writing to them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from infc.errors import NO_SPACE_ERRNOS


def expand_user(given: str | os.PathLike[str]) -> str:
    """Expands `~` as a shell does, which leaves an unknown `~name` alone. `Path.expanduser` would raise an error."""
    return os.path.expanduser(given)  # noqa: PTH111


def user_path(given: str | os.PathLike[str]) -> Path:
    return Path(expand_user(given))


def resolved(path: str | os.PathLike[str]) -> Path:
    """The absolute path with no links, which need not exist. A loop of links is an OSError, and not a RuntimeError."""
    try:
        return Path(os.path.realpath(path, strict=True))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return Path(os.path.realpath(path))


@contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """Adds `place` to the error of a full disk, which otherwise names no path."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_SPACE_ERRNOS and not error.filename:
            error.filename = os.fspath(place)
        raise
