"""Hashes files, and remembers the hash of a large one for as long as the file system says that it is unchanged."""

import ctypes
import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from infc.files.records import FileDigest
from infc.utils.progress import Progress, silent

_MIN_CACHED_BYTES = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 4, 4096
_PIECE_BYTES = 1 << 20
_CLOCK_REALTIME_COARSE = 5
_SECOND = 10**9
TMPFS = 0x01021994


class FileStamp(NamedTuple):
    """A file's identity, size and times. A write changes them before the bytes, and ctime cannot be set back."""

    device: int
    inode: int
    size: int
    mtime: int
    ctime: int

    def differs_beyond_ctime(self, other: "FileStamp") -> bool:
        """A new link or another mode changes the ctime alone, but so does a write whose mtime was set back."""
        return self._replace(ctime=other.ctime) != other


def file_stamp(file: Path | int) -> FileStamp:
    status = os.stat(file)  # noqa: PTH116
    return FileStamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_system_of(descriptor: int) -> int:
    """The magic number of an open file's file system, as in `statfs(2)`."""
    status = (ctypes.c_long * 16)()
    ctypes.CDLL(None).fstatfs(descriptor, status)
    return status[0] & 0xFFFFFFFF


def wait_past(descriptor: int, stamp: FileStamp) -> None:
    """Wait until the file's bytes cannot change without changing this stamp."""
    # File times move in ticks of the kernel, or in whole seconds.
    end = stamp.ctime + (0 if stamp.ctime % _SECOND else 2 * _SECOND)
    # A time that is further ahead is from another machine's clock.
    while 0 <= end - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) <= 2 * _SECOND:
        time.sleep(0.001)
    # One long write sets the times only as it starts. This seek waits for the lock that it holds.
    with suppress(OSError):
        os.lseek(descriptor, 0, os.SEEK_DATA)


class HashCache:
    """A folder with the hashes of large files, by their stamps. With `rehash` they are corrected, and not trusted."""

    def __init__(self, folder: Path, rehash: bool = False) -> None:
        self.folder, self._rehash = folder, rehash

    def describe(self, descriptor: int, name: str = "", progress: Progress = silent) -> FileDigest:
        """The size and hash of an open file."""
        stamp = file_stamp(descriptor)
        if stamp.size < _MIN_CACHED_BYTES:
            return _digest(descriptor)
        if known := self.lookup(descriptor, stamp):
            return known
        progress(task := f"Hashing {name}", 0, 1)
        wait_past(descriptor, stamp)
        # A hash must not outlive, through a power cut, bytes that never reached the disk.
        with suppress(OSError):
            os.fsync(descriptor)
        self.store(descriptor, stamp, found := _digest(descriptor))
        progress(task, 1, 1)
        return found

    def lookup(self, descriptor: int, stamp: FileStamp) -> FileDigest | None:
        with suppress(OSError, ValueError):
            # On tmpfs, an editor that maps the file, as gguf's own does, leaves all its times as they were.
            if not self._rehash and file_system_of(descriptor) != TMPFS:
                return FileDigest.model_validate_json(self._record_path(descriptor, stamp).read_bytes())
        return None

    def store(self, descriptor: int, stamp: FileStamp, found: FileDigest) -> None:
        """With no writable cache, the file is hashed again next time."""
        with suppress(OSError):
            record = self._record_path(descriptor, stamp)
            if file_stamp(descriptor) == stamp:
                record.parent.mkdir(parents=True, exist_ok=True)
                record.write_text(found.model_dump_json())

    def _record_path(self, descriptor: int, stamp: FileStamp) -> Path:
        """Where a hash is kept. Samples of the data are in its name, since not every file system has a true ctime."""
        name = hashlib.sha256(repr(tuple(stamp)).encode())
        for part in range(1, _SAMPLES + 1):
            name.update(os.pread(descriptor, _SAMPLE_BYTES, stamp.size * part // (_SAMPLES + 1)))
        return self.folder / name.hexdigest()


def _digest(descriptor: int) -> FileDigest:
    digest, size, piece = hashlib.sha256(), 0, memoryview(bytearray(_PIECE_BYTES))
    while count := os.preadv(descriptor, [piece], size):
        digest.update(piece[:count])
        size += count
    return FileDigest(bytes=size, sha256=digest.hexdigest())
