"""Writes an artifact so that its folder always holds the old one or the new one, whole."""

import ctypes
import fcntl
import glob
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from infc.artifact.reader import checksum
from infc.artifact.schema.manifest import Manifest
from infc.errors import InfcError, explain_os_error
from infc.files.folders import file_names, open_descriptor
from infc.utils.paths import resolved, writing_to

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _check_replaceable(destination: Path) -> None:
    """Allow a new path, an empty folder, or an artifact that holds nothing but its own files."""
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    try:
        document = json.loads((destination / "manifest.json").read_bytes())
        own = {"manifest.json", *document["files"]} if "infc_checksum" in document else None
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, KeyError, TypeError):
        own = None
    if own is None:
        raise InfcError(
            f"{destination} exists and is not an artifact, so it will not be replaced. "
            "Choose another folder with -o, or remove this one yourself."
        )
    if foreign := sorted(set(file_names(destination)) - own):
        raise InfcError(
            f"{destination} holds {foreign[0]}, which is not part of the artifact and would be lost. "
            "Move it away, or choose another folder with -o."
        )


def check_outside(artifact: Path, folders: Mapping[str, str | os.PathLike[str] | None]) -> None:
    """Refuses folders that lie inside an artifact. Their keys are what the user calls them."""
    for called, folder in folders.items():
        if folder and resolved(folder).is_relative_to(resolved(artifact)):
            raise InfcError(
                f"{called} is inside the artifact, which is replaced whole. Give it a folder of its own."
            )


def manifest_text(document: dict[str, Any]) -> str:
    """The contents of manifest.json for a dumped `Manifest`."""
    return json.dumps(document | {"infc_checksum": checksum(document)}, indent=1) + "\n"


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / "manifest.json").write_text(manifest_text(manifest.model_dump(mode="json")))


@contextmanager
def atomic_folder(destination: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the destination's place if the block fills it and ends without an error."""
    destination = resolved(destination)
    _check_replaceable(destination)
    if Path.cwd().is_relative_to(destination):
        raise InfcError(
            "The artifact's folder is replaced whole, so it cannot be the current one. Use -o NAME."
        )
    if destination.is_mount():
        raise InfcError(
            f"{destination} is a mount point, which cannot be replaced whole. Use -o {destination / 'NAME'}."
        )
    # A file's name has at most 255 bytes.
    prefix = f".{destination.name[:56]}.infc-partial-"
    # A live build holds the lock on its folder, so any that can be locked was left by a killed one.
    for left in destination.parent.glob(glob.escape(prefix) + "*"):
        with suppress(OSError), open_descriptor(left) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(left)
    folder = destination.with_name(prefix + uuid.uuid4().hex[:8])
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise InfcError(
            f"Cannot make the artifact in {explain_os_error(error, destination.parent)}"
        ) from None
    try:
        with open_descriptor(folder) as lock, writing_to(destination):
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield folder
            if not any(folder.iterdir()):
                return
            for path in folder.rglob("*"):
                with open_descriptor(path) as descriptor:
                    os.fsync(descriptor)
            _check_replaceable(destination)
            _swap(folder, destination)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _swap(new: Path, destination: Path) -> None:
    if not destination.exists():
        new.rename(destination)
        return
    exchange = ctypes.CDLL(None).renameat2
    if exchange(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(destination), _RENAME_EXCHANGE):
        # Network file systems cannot exchange. Between these renames the old artifact is whole, but aside.
        aside = destination.rename(new.with_name(new.name.replace("-partial-", "-replaced-")))
        new.rename(destination)
        shutil.rmtree(aside)
