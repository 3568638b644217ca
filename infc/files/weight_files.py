"""An artifact's weight files in memory, and the check that they still hold the bytes that its manifest names.

A file on a local disk is mapped, so that a start reads nothing and processes share its pages. Whoever writes to the
file then writes to the model, so a `WeightFileWatcher` looks at the files' stamps after every step.
A network file system tells of a write too late for that, so its files are read into the process's own memory.
"""

import ctypes
import hashlib
import json
import math
import mmap
import os
import struct
import threading
import weakref
from collections.abc import Iterable
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from infc.errors import DamagedArtifact, InfcError, WeightsChanged
from infc.files.hashes import TMPFS, FileStamp, HashCache, file_stamp, file_system_of, wait_past
from infc.files.mappings import MappedFile, faulted_files
from infc.files.records import FileDigest
from infc.formats.dtypes import numpy_type
from infc.host.processor import usable_memory, worker_threads
from infc.utils.sizes import format_size

_LOCAL_WITHOUT_DEVICE = {TMPFS, 0x9123683E, 0x858458F6, 0x794C7630, 0x2FC12FC1, 0xCA451A4E}
"""The magic numbers of tmpfs, btrfs, ramfs, overlayfs, ZFS and bcachefs."""
_AT_EMPTY_PATH, _STATX_BASIC_STATS = 0x1000, 0x7FF
_STATX = struct.Struct("40x Q 48x 32s 128x")
"""The size, and the ctime and mtime, in a `struct statx`."""
_statx = ctypes.PyDLL(None).statx
"""Unlike `os.fstat` it keeps the GIL, which would take far longer to win back for each file than the call takes."""
_copies: "weakref.WeakSet[WeightFile]" = weakref.WeakSet()
_copying = threading.Lock()


def is_local(descriptor: int) -> bool:
    """Whether every write to the file passes through this machine's kernel."""
    return bool(os.major(os.fstat(descriptor).st_dev)) or file_system_of(descriptor) in _LOCAL_WITHOUT_DEVICE


class WeightFile(MappedFile):
    """A weight file, mapped or copied. It stays open while any of its tensors lives, whatever happens to its name."""

    descriptor: int | None = None
    """None for a copy, which nobody else can change."""
    _stored: FileDigest
    _hashes: HashCache
    _lock: threading.Lock
    _checked: FileStamp | None = None
    _header: dict[str, Any]
    _data_start: int

    @classmethod
    def open(cls, path: Path, stored: FileDigest, hashes: HashCache) -> "WeightFile | None":
        """Returns None if the file does not hold the `stored` bytes."""
        with path.open("rb") as source:
            if file_stamp(source.fileno()).size != stored.bytes:
                return None
            if is_local(source.fileno()):
                file = cls.of(source.fileno(), path, length=stored.bytes)
                file.descriptor = os.dup(source.fileno())
                weakref.finalize(file, os.close, file.descriptor).atexit = False
            else:
                source.readinto(file := cls._for_copy(path, stored.bytes))
        file.path, file._stored, file._hashes, file._lock = path, stored, hashes, threading.Lock()
        if file.descriptor is None and not file._has_right_hash():
            return None
        while file.is_whole():
            file._data_start = 8 + int.from_bytes(file[:8], "little")
            header = file[8 : file._data_start]
            if file.is_unchanged():
                file._header = json.loads(header)
                return file
        return None

    @classmethod
    def _for_copy(cls, path: Path, size: int) -> "WeightFile":
        """Allocates memory for a copy, within a limit: unlike a mapped file, it cannot be paged out."""
        with _copying:
            if sum(map(len, _copies)) + size > (memory := usable_memory()) * 7 // 8:
                raise InfcError(
                    f"{path} is on a network file system, whose weights are read into memory, and they do not fit "
                    f"the {format_size(memory)} that infc may use. Copy the artifact to a local disk."
                )
            _copies.add(copy := cls(-1, size, mmap.MAP_PRIVATE))
        return copy

    def tensor(self, name: str) -> np.ndarray:
        entry = self._header[name]
        offset, count = self._data_start + entry["data_offsets"][0], math.prod(entry["shape"])
        return np.frombuffer(self, numpy_type(entry["dtype"].lower()), count, offset).reshape(entry["shape"])

    def is_unchanged(self) -> bool:
        return self.descriptor is None or (
            file_stamp(self.descriptor) == self._checked and not self.has_faulted
        )

    def is_whole(self) -> bool:
        """Whether it holds the right bytes. A `touch`, `chmod` or link changes its stamp too, so this may hash."""
        with self._lock:
            if self.descriptor is None or self.is_unchanged():
                return True
            wait_past(self.descriptor, stamp := file_stamp(self.descriptor))
            # On overlayfs a write goes to a copy of the file, and the mapping keeps the old bytes.
            is_right = self._hashes.describe(self.descriptor) == self._stored or self._has_right_hash()
            if is_right := is_right and not self.has_faulted:
                self._checked = stamp
            return is_right

    def _has_right_hash(self) -> bool:
        return hashlib.sha256(self).hexdigest() == self._stored.sha256

    def require_intact(self) -> None:
        if self.is_whole():
            return
        if self.descriptor is not None and file_stamp(self.descriptor) == self._checked:
            raise DamagedArtifact(
                f"{self.path} could not be read while the model was using it. Check its disk."
            )
        raise DamagedArtifact(
            f"{self.path} was overwritten while the model was using it. Start again when the artifact is whole. To "
            "replace one that is in use, rename a new folder into its place."
        )


class WeightFileWatcher:
    """Tells whether a step can have read anything but the checked bytes of some files. Each costs one system call."""

    def __init__(self, files: Iterable[WeightFile | None]) -> None:
        self._held = list(dict.fromkeys(filter(None, files)))
        self._files = [file for file in self._held if file.descriptor is not None]
        self._statuses = ctypes.create_string_buffer(len(self._files) * _STATX.size)
        self._calls = [
            (file.descriptor, b"", _AT_EMPTY_PATH, _STATX_BASIC_STATS, ctypes.byref(self._statuses, offset))
            for file, offset in zip(self._files, range(0, len(self._statuses), _STATX.size), strict=True)
        ]
        self.check_again()

    def check(self) -> None:
        """Raises if any file has changed. Call it after a step has ended, and before its results are used."""
        if self._files and self._state() != self._checked:
            raise WeightsChanged(
                f"A file in {self._files[0].path.parent} changed while the model was using it. Run it again."
            )

    def check_again(self) -> None:
        """Hash the files whose stamps have changed. Steps that start afterwards pass `check` again."""
        state = self._state()
        if changed := [file for file in self._files if not file.is_unchanged()]:
            with worker_threads() as pool:
                list(pool.map(WeightFile.require_intact, changed))
        self._checked = state

    def close(self) -> None:
        self._held, self._files, self._calls = [], [], []

    def _state(self) -> object:
        if any(starmap(_statx, self._calls)):
            # Some sandboxes forbid statx.
            return len(faulted_files), [file_stamp(file.descriptor or 0) for file in self._files]
        return len(faulted_files), list(_STATX.iter_unpack(self._statuses))
