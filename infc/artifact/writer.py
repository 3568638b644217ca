"""Writes an artifact so that its folder always holds the old one or the new one, whole."""

import ctypes
import fcntl
import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from infc.artifact.manifest import SINCE_VERSION_2, Manifest, StoredFile
from infc.artifact.reader import checksum, file_hash
from infc.errors import InfcError

_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def check_replaceable(destination: Path) -> None:
    """Allow a new path, an empty folder, or an artifact that holds nothing but its own files."""
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    try:
        document = json.loads((destination / "manifest.json").read_bytes())
        own = {"manifest.json", *document["files"]} if "infc_checksum" in document else None
    except (OSError, ValueError, KeyError, TypeError):
        own = None
    if own is None:
        raise InfcError(
            f"{destination} exists and is not an artifact, so it will not be replaced. "
            "Choose another folder with -o, or remove this one yourself."
        )
    if foreign := sorted(set(_files(destination)) - own):
        raise InfcError(
            f"{destination} holds {foreign[0]}, which is not part of the artifact and would be lost. "
            "Move it away, or choose another folder with -o."
        )


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def list_files(folder: Path) -> dict[str, StoredFile]:
    return {
        name: StoredFile(bytes=(folder / name).stat().st_size, sha256=file_hash(folder / name))
        for name in _files(folder)
    }


def write_manifest(folder: Path, manifest: Manifest) -> None:
    document = manifest.model_dump(mode="json")
    if not any(document[name] for name in SINCE_VERSION_2):
        document = {name: value for name, value in document.items() if name not in SINCE_VERSION_2}
        document["format_version"] = 1
    document["infc_checksum"] = checksum(document)
    (folder / "manifest.json").write_text(json.dumps(document, indent=1) + "\n")


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the destination's place if the block ends without an error."""
    destination = destination.resolve()
    check_replaceable(destination)
    if Path.cwd().is_relative_to(destination):
        raise InfcError(
            "The artifact's folder is replaced whole, so it cannot be the current one. Use -o NAME."
        )
    prefix = f".{destination.name}.infc-partial-"
    # A live build holds the lock on its folder, so any that can be locked was left by a killed one.
    for left in destination.parent.glob(glob.escape(prefix) + "*"):
        with suppress(OSError), _opened(left) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(left)
    folder = destination.with_name(prefix + uuid.uuid4().hex[:8])
    folder.mkdir(parents=True)
    try:
        with _opened(folder) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield folder
            for path in folder.rglob("*"):
                with _opened(path) as descriptor:
                    os.fsync(descriptor)
            check_replaceable(destination)
            _swap(folder, destination)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _swap(new: Path, destination: Path) -> None:
    if not destination.exists():
        new.rename(destination)
        return
    exchange = ctypes.CDLL(None).renameat2
    if exchange(_CURRENT_FOLDER, bytes(new), _CURRENT_FOLDER, bytes(destination), _RENAME_EXCHANGE):
        # Network file systems cannot exchange. Between these renames the old artifact is whole, but aside.
        aside = destination.rename(new.with_name(new.name.replace("-partial-", "-replaced-")))
        new.rename(destination)
        shutil.rmtree(aside)
