"""Paths as users give them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from infc.errors import NO_SPACE_ERRNOS


def user_path(given: str | os.PathLike[str]) -> Path:
    """As in a shell, `~name` stays as it is if there is no such user. `Path.expanduser` raises a RuntimeError."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def resolved(path: str | os.PathLike[str]) -> Path:
    """It need not exist. A loop of links is an OSError, for which `Path.resolve` raises a RuntimeError."""
    try:
        return Path(os.path.realpath(path, strict=True))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return Path(os.path.realpath(path))


@contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """A write that finds no room has no path in its error, so this adds the place that it was for."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_SPACE_ERRNOS and not error.filename:
            error.filename = os.fspath(place)
        raise
