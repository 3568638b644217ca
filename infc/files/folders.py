"""The files in a folder, and their hashes."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from infc.files.records import FileDigest


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_file(path: Path) -> FileDigest:
    return FileDigest(bytes=path.stat().st_size, sha256=file_hash(path))


def file_names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def list_files(folder: Path, describe: Callable[[Path], FileDigest] = describe_file) -> dict[str, FileDigest]:
    return {name: describe(folder / name) for name in file_names(folder)}


@contextmanager
def open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
