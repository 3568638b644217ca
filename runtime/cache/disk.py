"""The disk tier: a folder of page files under a cap. Whatever goes wrong with it costs only a miss.

The index belongs to the engine's thread. One thread makes every change to the folder, in order, so that the cap
holds at every moment, and others read. A file appears by a rename, and nothing is synced: after a power cut,
a file that is not whole fails its check.
"""

import fcntl
import hashlib
import logging
import os
import re
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from infc.errors import InfcError
from infc.formats.weights import round_up
from infc.runtime.cache.base import PageCopier, PageName
from infc.runtime.cache.keys import KEY_BYTES, digest
from infc.utils.paths import user_path
from infc.utils.sizes import format_size

VERSION = 1
_MAGIC = b"infc-kv" + bytes([VERSION])
_NONCE_BYTES = 12
_BLOCK_BYTES = 4096
_NAME = re.compile(f"[0-9a-f]{{{2 * KEY_BYTES}}}")
_PARTIAL = "partial"
_READERS = 2
_SECONDS_BETWEEN_WARNINGS = 600


class PageCodec(Protocol):
    """Turns a page into a file, checksummed or encrypted, and back."""

    overhead: int
    secret: bytes
    """Goes into every key, so that file names say nothing to someone who guesses a prompt."""

    def encode(self, key: bytes, page: np.ndarray) -> list[bytes | memoryview]:
        """The pieces of a file."""

    def decode(self, key: bytes, file: memoryview) -> bytes | memoryview | None:
        """The page, or None if the file is not exactly what was written for this key."""


class ChecksumCodec:
    """Its files hold the magic, a CRC-32 of the key and the page, and the page."""

    overhead, secret = len(_MAGIC) + 4, b""

    def _header(self, key: bytes, page: memoryview) -> bytes:
        return _MAGIC + zlib.crc32(page, zlib.crc32(key)).to_bytes(4, "little")

    def encode(self, key: bytes, page: np.ndarray) -> list[bytes | memoryview]:
        return [self._header(key, page.data), page.data]

    def decode(self, key: bytes, file: memoryview) -> memoryview | None:
        page = file[self.overhead :]
        return page if file[: self.overhead] == self._header(key, page) else None


class EncryptedCodec:
    """Its files hold the magic, a nonce, and the page under AES-256-GCM, which also covers the magic and the key."""

    overhead = len(_MAGIC) + _NONCE_BYTES + 16

    def __init__(self, passphrase: bytes, salt: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        derived = hashlib.scrypt(passphrase, salt=salt, n=2**14, r=8, p=1, dklen=64)
        self._cipher, self.secret = AESGCM(derived[:32]), derived[32:]

    def encode(self, key: bytes, page: np.ndarray) -> list[bytes | memoryview]:
        nonce = os.urandom(_NONCE_BYTES)
        return [_MAGIC + nonce, self._cipher.encrypt(nonce, page.data, _MAGIC + key)]

    def decode(self, key: bytes, file: memoryview) -> bytes | None:
        from cryptography.exceptions import InvalidTag

        start = len(_MAGIC) + _NONCE_BYTES
        try:
            return self._cipher.decrypt(
                file[len(_MAGIC) : start], file[start:], bytes(file[: len(_MAGIC)]) + key
            )
        except InvalidTag:
            return None


class DiskFolder:
    """The folder of page files, which one process locks at a time. It is opened before a model is loaded."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.path = user_path(root).absolute() / f"pages-v{VERSION}"
        try:
            self._lock = self._locked()
        except BlockingIOError:
            raise InfcError(
                f"Another engine is using the disk cache {root}. Stop it, or give --disk-cache another folder."
            ) from None
        except OSError as error:
            raise InfcError(
                f"{root} cannot be the disk cache: {error.strerror}. Give --disk-cache a folder that you can write."
            ) from None

    def _locked(self) -> int:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def restore(self) -> None:
        """Make the folder again if it was deleted. `BlockingIOError` says that another engine now has it."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self.path.stat(), os.fstat(self._lock)):
                return
        deleted, self._lock = self._lock, self._locked()
        os.close(deleted)

    def file(self, key: bytes) -> Path:
        return self.path / key.hex()

    def sizes(self) -> OrderedDict[bytes, int]:
        """The room that each file takes, the longest unused first."""
        found = []
        for entry in os.scandir(self.path):
            with suppress(OSError):
                if _NAME.fullmatch(entry.name) and entry.is_file():
                    found.append((entry.stat().st_mtime_ns, bytes.fromhex(entry.name), entry.stat().st_size))
        return OrderedDict((key, round_up(size, _BLOCK_BYTES)) for _, key, size in sorted(found))

    def close(self) -> None:
        os.close(self._lock)


class DiskTier:
    """The index of the files, and the threads that read and write them. All pools share its cap."""

    def __init__(self, folder: DiskFolder, cap: int, codec: PageCodec, largest: int) -> None:
        self._folder, self._cap, self._codec = folder, cap, codec
        if cap < (min_cap := round_up(largest + codec.overhead, _BLOCK_BYTES)):
            raise InfcError(
                f"--disk-cache-size is less than one page, which takes {format_size(min_cap)}. Raise it."
            )
        self._sizes = folder.sizes()
        self.used, self.evictions = sum(self._sizes.values()), 0
        self._writer = ThreadPoolExecutor(1, "infc-disk-writer")
        self._readers = ThreadPoolExecutor(_READERS, "infc-disk-reader")
        self._warned_at = -float("inf")
        self._writer.submit(_unlink, folder.path / _PARTIAL)
        self._make_room(0)

    def __contains__(self, name: PageName) -> bool:
        return _file_key(name) in self._sizes

    def read(self, name: PageName, ram: PageCopier, slot: int) -> Future[bool]:
        return self._readers.submit(self._read, _file_key(name), ram, slot)

    def write(self, name: PageName, ram: PageCopier, slot: int) -> Future[bool]:
        self._remove(key := _file_key(name))
        self._make_room(size := round_up(ram.slot_bytes + self._codec.overhead, _BLOCK_BYTES))
        self._sizes[key] = size
        self.used += size
        return self._writer.submit(self._write, key, ram, slot)

    def touch(self, name: PageName, on_missing: Callable[[], None]) -> None:
        self._sizes.move_to_end(key := _file_key(name))
        self._writer.submit(self._touch, key, on_missing)

    def remove(self, name: PageName) -> None:
        self._remove(_file_key(name))

    def close(self) -> None:
        self._readers.shutdown()
        self._writer.shutdown()

    def _remove(self, key: bytes) -> None:
        if key in self._sizes:
            self.used -= self._sizes.pop(key)
            self._writer.submit(_unlink, self._folder.file(key))

    def _make_room(self, size: int) -> None:
        while self.used + size > self._cap:
            self._remove(next(iter(self._sizes)))
            self.evictions += 1

    def _touch(self, key: bytes, on_missing: Callable[[], None]) -> None:
        _set_file_time(file := self._folder.file(key))
        if not file.exists():
            on_missing()

    def _read(self, key: bytes, ram: PageCopier, slot: int) -> bool:
        size = ram.slot_bytes + self._codec.overhead
        try:
            with self._folder.file(key).open("rb") as file:
                data = file.read(size + 1)
        except OSError:
            return False
        page = self._codec.decode(key, memoryview(data)) if len(data) == size else None
        if page is None:
            self._warn("A file of the disk cache was damaged, so its tokens are computed again.")
            return False
        ram.store(slot, np.frombuffer(page, np.uint8))
        return True

    def _write(self, key: bytes, ram: PageCopier, slot: int) -> bool:
        partial = self._folder.path / _PARTIAL
        try:
            self._folder.restore()
            with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.writelines(self._codec.encode(key, ram.load(slot)))
            _set_file_time(partial)
            partial.replace(self._folder.file(key))
        except BlockingIOError:
            self._warn(
                "The disk cache was deleted, and another engine now uses its folder, so new prompts are not kept."
            )
            return False
        except OSError as error:
            _unlink(partial)
            self._warn(
                f"The disk cache cannot be written ({error.strerror}), so new prompts are not kept there."
            )
            return False
        return True

    def _warn(self, text: str) -> None:
        if time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            logging.getLogger("infc").warning("%s", text)


def _file_key(name: PageName) -> bytes:
    """Pools have the same keys, so all but the pages' are hashed again."""
    kind, key = name
    return key if kind == "pages" else digest(kind.encode() + key)


def _set_file_time(file: Path) -> None:
    """File times keep the order of use across restarts, and the kernel's own are too coarse for that."""
    with suppress(OSError):
        os.utime(file, ns=(time.time_ns(),) * 2)


def _unlink(file: Path) -> None:
    with suppress(OSError):
        file.unlink()
